"""The schedule that a CPU kernel gets when nobody has chosen one."""

from dataclasses import asdict

from tilewright import arith
from tilewright.kernels.cpu import rows
from tilewright.kernels.cpu.access import is_contiguous, moving
from tilewright.kernels.cpu.attention import choose_blocks
from tilewright.kernels.cpu.elementwise import schedule_elementwise
from tilewright.kernels.cpu.inlining import inline_producers, is_tiled, readers
from tilewright.kernels.cpu.product import product_of
from tilewright.kernels.cpu.reductions import MOST_UNROLLED_TAPS
from tilewright.kernels.cpu.tiling import TEMPLATES, choose_plan
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.cost import arithmetic_cost
from tilewright.loop.stmt import Block, Function
from tilewright.ops.attention import Attention
from tilewright.ops.matmul import MatrixProduct
from tilewright.schedule import Schedule
from tilewright.schedule.template import Hooks, Site, is_epilogue
from tilewright.target import Target

_TASKS_PER_THREAD = 8
_SMALLEST_SHARED_REDUCTION = 1 << 15
# Recomputing an operand for each task that needs it must cost less than a pass of its own.
_MOST_LOAD_HOOK_COST = 4


def default_schedule(function: Function, target: Target) -> Schedule:
    schedule = Schedule(function)
    attentions = {x.name: x.tag for x in schedule.blocks if isinstance(x.tag, Attention)}
    inline_producers(schedule, [x for tag in attentions.values() for x in tag.inside])
    for name, tag in attentions.items():
        inside = [block.name for block in schedule.blocks if block.buffer in tag.inside]
        names = [*inside, name, *_epilogue(schedule, schedule.block(name))]
        schedule.apply_template("attention", names, **asdict(choose_blocks(tag, target)))
    _schedule_rows(schedule, target)
    # Choose every epilogue first: templates hide their reads from later steps.
    taken: set[str] = set()
    plans = []
    for block in schedule.blocks:
        if block.reduction:
            epilogue = [name for name in _epilogue(schedule, block) if name not in taken]
            taken.update(epilogue)
            plans.append((block, epilogue))
    operands = {block.name: _load_hooks(schedule, block, taken) for block, _ in plans}
    for block, epilogue in plans:
        if is_tiled(block):
            _schedule_contraction(schedule, [*operands[block.name], block.name, *epilogue], target)
        else:
            _schedule_reduction(schedule, block, epilogue, target)
    for block in schedule.blocks:
        schedule_elementwise(schedule, block.name, target)
    return schedule


def _lanes(block: Block, target: Target) -> int:
    return target.lanes(max(4, primitives.itemsize(block.buffer.dtype)))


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
        and arithmetic_cost(block.value) <= _MOST_LOAD_HOOK_COST
        and all(read.guard is ex.TRUE for read in block.reads)
        and not _is_scattered_left(block, anchor)
    ]
    return [block.name for block in candidates]


def _is_scattered_left(block: Block, anchor: Block) -> bool:
    """Many tasks read each row of a matrix, so one that is slow to gather is gathered only once."""
    is_left = isinstance(anchor.tag, MatrixProduct) and anchor.tag.left is block.buffer
    return is_left and not is_contiguous(block.value, block.axes[-1])


def _schedule_contraction(schedule: Schedule, names: list[str], target: Target) -> None:
    site = Site(schedule.function, [schedule.block(name) for name in names])
    plan = choose_plan(site, product_of(Hooks(site.blocks)), target)
    schedule.apply_template(TEMPLATES[type(plan)], names, **asdict(plan))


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
    return is_contiguous(block.value, reduced[-1]) and arith.estimate(reduced[-1].extent) >= 4


def _schedule_reduction(
    schedule: Schedule, block: Block, epilogue: list[str], target: Target
) -> None:
    assert block.reduction is not None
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
        _tile_reduction(schedule, [partial], target)
    _tile_reduction(schedule, [block.name, *epilogue], target)


def _rows_share_loads(block: Block) -> bool:
    """As the rows of a product share its right operand."""
    row, column = moving(block.axes)[-2:]
    return any(column in read.leaves and row not in read.leaves for read in block.reads)


def _tile_reduction(schedule: Schedule, names: list[str], target: Target) -> None:
    block = schedule.block(names[0])
    lanes = _lanes(block, target)
    if _runs_along_lanes(block):
        schedule.apply_template("reduce_along_lanes", names, lanes=lanes)
        return
    assert block.reduction is not None
    *outer, columns = (max(arith.estimate(axis.extent), 1) for axis in moving(block.axes))
    while lanes // 2 >= arith.bounds(moving(block.axes)[-1].extent)[1] and lanes > 1:
        lanes //= 2
    taps = [axis.extent for axis in moving(block.reduction.axes)][-1:]
    is_window = outer and taps and isinstance(taps[0], int) and taps[0] <= MOST_UNROLLED_TAPS
    height, vectors = 1, min(-(-columns // lanes), 8)
    if is_window and outer[-1] >= 4:
        most = min(8, target.isa.registers - arith.estimate(taps[0]) - 3)
        height, vectors = -(-outer[-1] // -(-outer[-1] // most)), 1
    elif outer and outer[-1] >= 4 and _rows_share_loads(block):
        vectors = min(vectors, target.isa.registers // 8)
        height = min(outer[-1], 6)
    tasks = -(-arith.estimate(arith.product(outer)) // height)
    wanted = -(-_TASKS_PER_THREAD * target.threads // tasks)
    column_blocks = max(min(wanted, columns // (lanes * vectors)), 1)
    schedule.apply_template(
        "reduce_tiles",
        names,
        lanes=lanes,
        rows=height,
        vectors=vectors,
        column_blocks=column_blocks,
    )
