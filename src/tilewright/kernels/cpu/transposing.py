"""Copies matrices by whole vectors, whichever way they lie in memory."""

import itertools
from collections.abc import Callable, Iterator

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.kernels.access import is_contiguous
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr

# Gives the element at a row and a column where a guard holds, and otherwise zero.
Matrix = Callable[[Index, Index, Expr], Expr]


def square_by_rows(
    b: Builder, lanes: int, element: Callable[[Index, Index], Expr]
) -> Iterator[tuple[int, Index, Expr]]:
    """Reads `element(row, column)` a column at a time, and yields each row in a vector loop."""
    size = lanes * lanes
    rounds = [b.register("square", size, element(0, 0).dtype) for _ in range(lanes.bit_length())]
    with b.lanes(lanes) as lane:
        for column in range(lanes):
            b.store(rounds[0], [column * lanes + lane], element(lane, column))
    # Parting even elements from odd ones rotates the bits of their positions by one.
    for old, new in itertools.pairwise(rounds):
        with b.lanes(lanes) as lane:
            for start in range(0, size, lanes):
                parity, within = divmod(2 * start, size)
                b.store(new, [start + lane], old[within + 2 * lane + parity])
    with b.lanes(lanes) as lane:
        for row in range(lanes):
            yield row, lane, rounds[-1][row * lanes + lane]


def copy_matrix(
    b: Builder, target: Buffer, rows: Index, columns: Index, element: Matrix, lanes: int
) -> None:
    """Pads the rows with zeros to whole vectors. `target` needs room for that on both axes."""
    down, across = Var("row", rows), Var("column", columns)
    sample, vectors = element(down.index, across.index, ex.TRUE), arith.ceildiv(columns, lanes)
    if is_contiguous(sample, across) or not is_contiguous(sample, down):
        with b.loop("row", rows) as row, b.short_loop("vector", vectors) as at:
            with b.lanes(lanes) as lane:
                column = at * lanes + lane
                value = element(row, column, is_real(column, columns, lanes))
                b.store(target, (row, column), value)
        return
    with b.loops("square", [vectors, arith.ceildiv(rows, lanes)]) as (right, lower):
        top, left = lower * lanes, right * lanes

        def padded(row: Index, column: Index) -> Expr:
            guard = is_real(left + column, columns, lanes) & is_real(top + row, rows, lanes)
            return element(top + row, left + column, guard)

        for step, lane, value in square_by_rows(b, lanes, padded):
            b.store(target, (top + step, left + lane), value)


def is_real(index: Index, extent: Index, lanes: int) -> Expr:
    """For an index that runs on to the end of the last vector."""
    return ex.TRUE if extent % lanes == 0 else ex.below(index, extent)
