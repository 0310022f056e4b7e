"""The schedule that a CPU kernel gets when nobody has chosen one."""

from collections.abc import Sequence
from dataclasses import asdict

from tilewright import arith
from tilewright.kernels.access import moving
from tilewright.kernels.cpu import rows as rows  # registers its template
from tilewright.kernels.cpu.attention import choose_blocks
from tilewright.kernels.cpu.elementwise import schedule_elementwise
from tilewright.kernels.cpu.lines import with_chains
from tilewright.kernels.cpu.loop_tiles import LOOPS, tile_loops
from tilewright.kernels.cpu.product import product_for
from tilewright.kernels.cpu.reductions import spans_groups, unrolled_axis
from tilewright.kernels.cpu.tiling import TEMPLATES, choose_plan
from tilewright.kernels.inlining import inline_producers, is_tiled
from tilewright.kernels.layers import (
    Layer,
    cut_reduction,
    handed_on,
    row_passes,
    runs_along_lanes,
    sums_of,
)
from tilewright.loop import primitives
from tilewright.loop.stmt import Block, Function
from tilewright.ops.attention import Attention
from tilewright.ops.window import Pooling
from tilewright.schedule import Schedule
from tilewright.schedule.template import Hooks, Site
from tilewright.target import Target

_TASKS_PER_THREAD = 8
_SMALLEST_SHARED_REDUCTION = 1 << 15


def default_schedule(function: Function, target: Target) -> Schedule:
    schedule, layers = draft(function, target)
    return finish(schedule, with_chains(schedule, layers, target), target)


def draft(function: Function, target: Target) -> tuple[Schedule, list[Layer]]:
    """The schedule up to its templates, and the layer that each sum would get."""
    schedule = Schedule(function)
    tags = [block.tag for block in schedule.blocks if isinstance(block.tag, Attention)]
    in_attention = [x for tag in tags for x in tag.inside]
    inline_producers(schedule, in_attention + handed_on(schedule))
    if passes := row_passes(schedule):
        chosen, depth = passes
        lanes = _lanes(next(block for block in chosen if block.reduction), target)
        schedule.apply_template("rows", [block.name for block in chosen], depth=depth, lanes=lanes)
    layers = []
    for block, names in sums_of(schedule, in_attention):
        if isinstance(block.tag, Attention):
            layers.append(Layer("attention", names, asdict(choose_blocks(block.tag, target))))
        elif is_tiled(block):
            layers.append(_contraction(schedule, names, target))
        else:
            layers += _reduction(schedule, block, names, target)
    return schedule, layers


def finish(schedule: Schedule, layers: Sequence[Layer], target: Target) -> Schedule:
    taken = {name for layer in layers for name in layer.blocks}
    others = [block.name for block in schedule.blocks if block.name not in taken]
    for layer in layers:
        if layer.template == LOOPS:
            tile_loops(schedule, layer.blocks, target, **layer.parameters)
        else:
            schedule.apply_template(layer.template, layer.blocks, **layer.parameters)
    for name in others:
        schedule_elementwise(schedule, name, target)
    return schedule


def _lanes(block: Block, target: Target) -> int:
    is_byte_pool = isinstance(block.tag, Pooling) and block.buffer.dtype == "uint8"
    return target.lanes(max(1 if is_byte_pool else 4, primitives.itemsize(block.buffer.dtype)))


def _contraction(schedule: Schedule, names: list[str], target: Target) -> Layer:
    site = Site(schedule.function, [schedule.block(name) for name in names])
    plan = choose_plan(site, product_for(Hooks(site.blocks), target), target)
    return Layer(TEMPLATES[type(plan)], names, asdict(plan))


def _reduction(schedule: Schedule, block: Block, names: list[str], target: Target) -> list[Layer]:
    assert block.reduction is not None
    parts = [names]
    reduced = moving(block.reduction.axes)
    results = arith.estimate(block.buffer.size)
    terms = arith.estimate(arith.product(axis.extent for axis in reduced))
    tasks = results if runs_along_lanes(block) else results // (8 * _lanes(block, target))
    # The cut does not depend on the thread count, so neither does the rounding.
    if tasks < 16 and reduced and terms >= 256 and results * terms >= _SMALLEST_SHARED_REDUCTION:
        count = min(64, terms // 128, results * terms // 8192)
        parts.insert(0, [cut_reduction(schedule, block, count)])
    return [_tiled_reduction(schedule, part, target) for part in parts]


def _rows_share_loads(block: Block) -> bool:
    """As the rows of a product share its right operand."""
    row, column = moving(block.axes)[-2:]
    return any(column in read.leaves and row not in read.leaves for read in block.reads)


def _tiled_reduction(schedule: Schedule, names: list[str], target: Target) -> Layer:
    block = schedule.block(names[0])
    lanes = _lanes(block, target)
    if runs_along_lanes(block):
        return Layer("reduce_along_lanes", names, {"lanes": lanes})
    assert block.reduction is not None
    *outer, columns = (max(arith.estimate(axis.extent), 1) for axis in moving(block.axes))
    while lanes // 2 >= arith.bounds(moving(block.axes)[-1].extent)[1] and lanes > 1:
        lanes //= 2
    tap = unrolled_axis(block)
    height, vectors = 1, min(-(-columns // lanes), 8)
    if tap and outer and outer[-1] >= 4:
        taps = arith.estimate(tap.extent)
        room = target.isa.registers - taps - 3
        # A wide window overhangs the tile further, which more rows make up for.
        most = min(room // 2, 8) if spans_groups(block, lanes) else min(room, 14 if taps > 4 else 8)
        # A whole line needs no tile for its edges, and shuffles each input once.
        most = outer[-1] if spans_groups(block, lanes) and outer[-1] <= room - 6 else most
        height, vectors = -(-outer[-1] // -(-outer[-1] // most)), 1
    elif outer and outer[-1] >= 4 and _rows_share_loads(block):
        vectors = min(vectors, target.isa.registers // 8)
        height = min(outer[-1], 6)
    tasks = -(-arith.estimate(arith.product(outer)) // height)
    wanted = -(-_TASKS_PER_THREAD * target.threads // tasks)
    column_blocks = max(min(wanted, columns // (lanes * vectors)), 1)
    sizes = {"lanes": lanes, "rows": height, "vectors": vectors, "column_blocks": column_blocks}
    return Layer("reduce_tiles", names, sizes)
