"""The default schedule of a block without a reduction: vectorised and parallel."""

from collections import defaultdict

from tilewright import arith
from tilewright.kernels.access import mergeable_run, moving, stride
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.rewrite import walk
from tilewright.loop.stmt import Block
from tilewright.schedule import Schedule
from tilewright.target import Target

_VECTORS_PER_TASK = 64
_SMALLEST_PARTITIONED = 1024
_TRANSPOSE_TILE = 16


def schedule_elementwise(schedule: Schedule, name: str, target: Target) -> None:
    cuts = _cuts(schedule.block(name))
    for part in schedule.partition(name, *cuts) if cuts else [name]:
        _vectorize(schedule, part, target)


def _cuts(block: Block) -> tuple[int, list[int]] | None:
    """The axis, and the places on it, at which the block switches between its sources."""
    points: dict[int, set[int]] = defaultdict(set)
    for node in walk(*[read.guard for read in block.reads]):
        for position, axis in enumerate(block.axes) if isinstance(node, ex.NonNegative) else ():
            assert isinstance(node, ex.NonNegative)
            for cut in (axis - node.index, axis + node.index + 1):
                if isinstance(cut, int) and cut > 0 and ex.below(cut, axis.extent) is ex.TRUE:
                    points[position].add(cut)
    if not points or arith.estimate(block.buffer.size) < _SMALLEST_PARTITIONED:
        return None
    return max(points), sorted(points[max(points)])


def _vectorize(schedule: Schedule, name: str, target: Target) -> None:
    block, loops = schedule.block(name), schedule.get_loops(name)
    axes = moving(block.axes)
    if not axes:
        return
    merged = axes[-mergeable_run(axes, [block.value], [block.buffer.offset(block.indices)]) :]
    first = block.axes.index(merged[0])
    outer, row = loops[:first], schedule.fuse(*loops[first:])
    length = arith.product(axis.extent for axis in merged)
    lanes = target.lanes(max(4, primitives.itemsize(block.buffer.dtype)))
    lanes = int(min(lanes, arith.bounds(length)[1]))
    vectors, lane = schedule.split(row, [None, max(lanes, 1)])
    schedule.vectorize(lane)
    across = _transposed_axis(block, merged[-1], first)
    if across is not None:
        # Square tiles use all of each cache line that a strided vector touches.
        outer[across], within = schedule.split(outer[across], [None, _TRANSPOSE_TILE])
        schedule.reorder(*outer, vectors, within)
        outer.append(vectors)
    elif arith.estimate(length) > 2 * lanes * _VECTORS_PER_TASK or not moving(block.axes[:first]):
        count = int(min(_VECTORS_PER_TASK, arith.bounds(arith.ceildiv(length, max(lanes, 1)))[1]))
        outer.append(schedule.split(vectors, [None, max(count, 1)])[0])
    schedule.parallel(schedule.fuse(*outer))


def _transposed_axis(block: Block, last: arith.Var, outer_count: int) -> int | None:
    """An outer axis along which a read is contiguous, though it is not along `last`."""
    for read in block.reads:
        for position, axis in enumerate(block.axes[:outer_count]):
            is_long = arith.estimate(axis.extent) >= _TRANSPOSE_TILE
            if is_long and stride(read.offset, axis) == 1 and stride(read.offset, last) != 0:
                return position
    return None
