"""The schedule that a CPU kernel gets when nobody has chosen one."""

from collections.abc import Sequence
from dataclasses import asdict

from tilewright import arith
from tilewright.kernels.cpu import rows
from tilewright.kernels.cpu.access import is_contiguous, moving
from tilewright.kernels.cpu.attention import choose_blocks
from tilewright.kernels.cpu.chain import data_of
from tilewright.kernels.cpu.elementwise import schedule_elementwise
from tilewright.kernels.cpu.inlining import has_small_groups, inline_producers, is_tiled, readers
from tilewright.kernels.cpu.lines import Layer, with_chains
from tilewright.kernels.cpu.loop_tiles import LOOPS, tile_loops
from tilewright.kernels.cpu.product import has_bytes, product_for
from tilewright.kernels.cpu.reductions import spans_groups, unrolled_axis
from tilewright.kernels.cpu.tiling import TEMPLATES, choose_plan
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.cost import arithmetic_cost
from tilewright.loop.expr import Buffer
from tilewright.loop.stmt import Block, Function
from tilewright.loop.tensor import stages
from tilewright.ops.attention import Attention
from tilewright.ops.matmul import MatrixProduct
from tilewright.ops.window import Convolution, Pooling
from tilewright.schedule import Schedule
from tilewright.schedule.template import Hooks, Site, is_epilogue
from tilewright.target import Target

_TASKS_PER_THREAD = 8
_SMALLEST_SHARED_REDUCTION = 1 << 15
# Recomputing an operand for each task that needs it must cost less than a pass of its own.
_MOST_LOAD_HOOK_COST = 4


def default_schedule(function: Function, target: Target) -> Schedule:
    schedule, layers = draft(function, target)
    return finish(schedule, with_chains(schedule, layers, target), target)


def draft(function: Function, target: Target) -> tuple[Schedule, list[Layer]]:
    """The schedule up to its templates, and the layer that each sum would get."""
    schedule = Schedule(function)
    tags = [block.tag for block in schedule.blocks if isinstance(block.tag, Attention)]
    in_attention = [x for tag in tags for x in tag.inside]
    inline_producers(schedule, in_attention + _handed_on(schedule))
    _schedule_rows(schedule, target)
    # Choose every epilogue first: templates hide their reads from later steps.
    taken = {block.name for block in schedule.blocks if block.buffer in in_attention}
    plans = []
    for block in schedule.blocks:
        if block.reduction and block.name not in taken:
            epilogue = [name for name in _epilogue(schedule, block) if name not in taken]
            taken.update(epilogue)
            plans.append((block, epilogue))
    operands = {block.name: _load_hooks(schedule, block, taken) for block, _ in plans}
    layers = []
    for block, epilogue in plans:
        if isinstance(tag := block.tag, Attention):
            names = [
                x.name for x in schedule.blocks if x.buffer in tag.inside or x.name == block.name
            ]
            layers.append(Layer("attention", names + epilogue, asdict(choose_blocks(tag, target))))
        elif is_tiled(block):
            names = [*operands[block.name], block.name, *epilogue]
            layers.append(_contraction(schedule, names, target))
        else:
            layers += _reduction(schedule, block, epilogue, target)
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


def _handed_on(schedule: Schedule) -> list[Buffer]:
    """The results of layers that are the data of other layers."""
    data = [data_of(block) for block in schedule.blocks]
    return [x for x in data if x is not None and any(stage.reduction for stage in stages(x))]


def _lanes(block: Block, target: Target) -> int:
    is_byte_pool = isinstance(block.tag, Pooling) and block.buffer.dtype == "uint8"
    return target.lanes(max(1 if is_byte_pool else 4, primitives.itemsize(block.buffer.dtype)))


def _epilogue(schedule: Schedule, anchor: Block) -> list[str]:
    users = readers(schedule, anchor)
    is_fusable = len(users) == 1 and anchor.buffer not in schedule.function.outputs
    return [users[0].name] if is_fusable and is_epilogue(users[0], anchor) else []


def _load_hooks(schedule: Schedule, anchor: Block, taken: set[str]) -> list[str]:
    """The blocks that are better computed as `anchor` loads its operands."""
    candidates = [
        block
        for block in schedule.blocks
        if is_tiled(anchor)
        and not block.reduction
        and block.name not in taken
        and block.buffer not in schedule.function.outputs
        and readers(schedule, block) == [anchor]
        and (arithmetic_cost(block.value) <= _MOST_LOAD_HOOK_COST or _is_stem_input(block, anchor))
        and all(read.guard is ex.TRUE for read in block.reads)
        and not _is_scattered_left(block, anchor)
    ]
    return [block.name for block in candidates]


def _is_stem_input(block: Block, anchor: Block) -> bool:
    """An image is best quantised as its few planes are gathered into words."""
    is_thin = isinstance(anchor.tag, Convolution) and arith.estimate(block.buffer.shape[-1]) <= 4
    return is_thin and has_bytes(anchor)


def _is_scattered_left(block: Block, anchor: Block) -> bool:
    """Many tasks read each row of a matrix, so one that is slow to gather is gathered only once."""
    is_left = isinstance(anchor.tag, MatrixProduct) and anchor.tag.left is block.buffer
    return is_left and not is_contiguous(block.value, block.axes[-1])


def _contraction(schedule: Schedule, names: list[str], target: Target) -> Layer:
    site = Site(schedule.function, [schedule.block(name) for name in names])
    plan = choose_plan(site, product_for(Hooks(site.blocks), target), target)
    return Layer(TEMPLATES[type(plan)], names, asdict(plan))


def _schedule_rows(schedule: Schedule, target: Target) -> None:
    """Fuses the passes of a softmax or norm, with what follows them, where they run along rows."""
    blocks = schedule.blocks
    first = next((block for block in blocks if block.reduction), None)
    if first is None or first is blocks[-1] or is_tiled(first) or not _runs_along_lanes(first):
        return
    depth = max((k + 1 for k, axis in enumerate(first.axes) if axis.extent != 1), default=0)
    # Blocks before the first reduction join in only if they too work row by row.
    for start in (0, blocks.index(first)):
        chosen = blocks[start:]
        is_inside = all(block.buffer not in schedule.function.outputs for block in chosen[:-1])
        is_single_pass = len(chosen) == 2 and _epilogue(schedule, first)
        if is_inside and not is_single_pass and rows.shares_rows(chosen, depth):
            names = [block.name for block in chosen]
            schedule.apply_template("rows", names, depth=depth, lanes=_lanes(first, target))
            return


def _runs_along_lanes(block: Block) -> bool:
    """Whether vectors should run along the reduced data, rather than across the results."""
    assert block.reduction is not None
    results, reduced = moving(block.axes), moving(block.reduction.axes)
    if not results or not reduced:
        return not results
    if is_contiguous(block.value, results[-1]):
        return False
    if has_small_groups(block) and block.buffer.shape[-1] != getattr(block.tag, "groups", 0):
        return False
    return is_contiguous(block.value, reduced[-1]) and arith.estimate(reduced[-1].extent) >= 4


def _reduction(
    schedule: Schedule, block: Block, epilogue: list[str], target: Target
) -> list[Layer]:
    assert block.reduction is not None
    parts = [[block.name, *epilogue]]
    reduced = moving(block.reduction.axes)
    results = arith.estimate(block.buffer.size)
    terms = arith.estimate(arith.product(axis.extent for axis in reduced))
    tasks = results if _runs_along_lanes(block) else results // (8 * _lanes(block, target))
    # The cut does not depend on the thread count, so neither does the rounding.
    if tasks < 16 and reduced and terms >= 256 and results * terms >= _SMALLEST_SHARED_REDUCTION:
        outer = arith.estimate(reduced[0].extent)
        length = -(-outer // min(outer, 64, terms // 128, results * terms // 8192))
        loop = schedule.get_loops(block.name)[block.all_axes.index(reduced[0])]
        partial = schedule.rfactor(schedule.split(loop, [None, length])[0], factor_axis=0)
        parts.insert(0, [partial])
    return [_tiled_reduction(schedule, names, target) for names in parts]


def _rows_share_loads(block: Block) -> bool:
    """As the rows of a product share its right operand."""
    row, column = moving(block.axes)[-2:]
    return any(column in read.leaves and row not in read.leaves for read in block.reads)


def _tiled_reduction(schedule: Schedule, names: list[str], target: Target) -> Layer:
    block = schedule.block(names[0])
    lanes = _lanes(block, target)
    if _runs_along_lanes(block):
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
