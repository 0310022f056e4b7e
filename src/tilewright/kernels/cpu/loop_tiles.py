"""A register tile for any sum, made of plain primitives, for computations that have no template."""

from collections.abc import Sequence

from tilewright.arith import Index, Var
from tilewright.kernels.cpu.elementwise import schedule_elementwise
from tilewright.loop.expr import Buffer
from tilewright.loop.stmt import Block
from tilewright.schedule import Schedule
from tilewright.target import Target

# Stands for this in a layer, where a template's name would be.
LOOPS = "(loops)"


def packable(block: Block, column: Var, row: Var) -> dict[Buffer, int]:
    """The operands that the rows of a tile share, each with the axis on which its columns lie."""
    buffers = [read.buffer for read in block.reads]
    return {
        read.buffer: read.indices.index(column.index)
        for read in block.reads
        if column.index in read.indices and row not in read.leaves
        if buffers.count(read.buffer) == 1 and isinstance(read.buffer.size, int)
    }


def tile_loops(
    schedule: Schedule,
    names: Sequence[str],
    target: Target,
    *,
    row_axis: int,
    column_axis: int,
    rows: int,
    vectors: int,
    unroll: int,
    packs: bool,
    columns_outer: bool,
) -> None:
    """`names` are the reduction and perhaps its epilogue. The axes are those of its result."""
    name, lanes = names[0], target.lanes()
    block, width = schedule.block(name), lanes * vectors
    shared = packable(block, block.axes[column_axis], block.axes[row_axis]) if packs else {}
    copies = []
    for buffer, axis in shared.items():

        def in_panels(*at: Index, axis: int = axis) -> tuple[Index, ...]:
            return at[axis] // width, *at[:axis], *at[axis + 1 :], at[axis] % width

        copies.append(schedule.cache_read(name, buffer.name, "global"))
        schedule.transform_layout(name, copies[-1], in_panels)
    result = names[1] if names[1:] else schedule.cache_write(name, 0, "local")
    if column_axis != len(block.axes) - 1:
        # The tile stays in registers only if its vectors are contiguous.
        schedule.transform_layout(
            name,
            ("write", 0),
            lambda *at: (*at[:column_axis], *at[column_axis + 1 :], at[column_axis]),
        )
    loops = schedule.get_loops(name)
    outer, reduced = loops[: len(block.axes)], loops[len(block.axes) :]
    outer[row_axis], row = schedule.split(outer[row_axis], [None, rows])
    outer[column_axis], column = schedule.split(outer[column_axis], [None, width])
    panels = outer.pop(column_axis)
    outer.insert(0 if columns_outer else len(outer), panels)
    reduced[-1], step = schedule.split(reduced[-1], [None, unroll])
    schedule.reorder(*outer, *reduced, step, row, column)
    schedule.reverse_compute_at(result, outer[-1])
    schedule.parallel(schedule.fuse(*outer))
    own = schedule.get_loops(result)[-len(block.axes) :]
    schedule.reorder(own[row_axis], own[column_axis])
    for down, across in ((row, column), (own[row_axis], own[column_axis])):
        vector, lane = schedule.split(across, [None, lanes])
        schedule.unroll(down)
        schedule.unroll(vector)
        schedule.vectorize(lane)
    schedule.unroll(step)
    schedule.decompose_reduction(name, reduced[0])
    for copy in copies:
        schedule_elementwise(schedule, copy, target)
