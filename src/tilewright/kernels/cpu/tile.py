"""The register tile: sums of outer products, for every template and instruction set."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright import arith
from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.tensor import combine

LINE_BYTES = 64
_NEAR_BYTES = 8192

# Gives a left operand by its row, or a right one by its column.
Operand = Callable[[Index], Expr]


class RegisterTile:
    """`height` rows from `first`, by `vectors` vectors of columns from 0."""

    def __init__(
        self, b: Builder, first: Index, height: int, vectors: int, lanes: int, dtype: str
    ) -> None:
        self._b, self._lanes, self._dtype = b, lanes, dtype
        self._rows = [first + row for row in range(height)]
        self._offsets = [vector * lanes for vector in range(vectors)]
        cells = itertools.product(self._rows, self._offsets)
        self._totals = {cell: b.register("total", lanes, dtype) for cell in cells}

    def fill(self, value: Callable[[Index, Index], Expr] | None = None) -> None:
        """With `value(row, column)`, or else with zeros."""
        with self._b.lanes(self._lanes) as lane:
            for (row, offset), total in self._totals.items():
                start = value(row, offset + lane) if value else ex.const(0, self._dtype)
                self._b.store(total, [lane], start)

    def update(self, value: Callable[[Index, Index, Expr], Expr]) -> None:
        """Replaces each sum by `value(row, column, sum)`."""
        with self._b.lanes(self._lanes) as lane:
            for (row, offset), total in self._totals.items():
                self._b.store(total, [lane], value(row, offset + lane, total[lane]))

    def converted(self, dtype: str) -> "RegisterTile":
        if dtype == self._dtype:
            return self
        shape = len(self._rows), len(self._offsets), self._lanes
        other = RegisterTile(self._b, self._rows[0], *shape, dtype)
        with self._b.lanes(self._lanes) as lane:
            for cell, total in self._totals.items():
                self._b.store(other._totals[cell], [lane], ex.cast(total[lane], dtype))
        return other

    def has_lane_where_all(self, condition: Callable[[Expr], Expr]) -> Expr:
        """Whether, in each vector's place, some column meets `condition` in every row."""

        def column(offset: int, lane: Index) -> Expr:
            return ex.all_of(condition(self._totals[row, offset][lane]) for row in self._rows)

        found = [self._b.any_lane(self._lanes, partial(column, x)) for x in self._offsets]
        return ex.all_of(found)

    def _loaded(self, right: Operand, lane: Index) -> dict[int, Expr]:
        """Each in a register, so that it is read once."""
        return {offset: self._held(right(offset + lane), lane) for offset in self._offsets}

    def _held(self, value: Expr, lane: Index) -> Expr:
        register = self._b.register("operand", self._lanes, self._dtype)
        self._b.store(register, [lane], value)
        return register[lane]

    def _add(self, cell: tuple[Index, int], lane: Index, x: Expr, y: Expr, op: str = "") -> None:
        total = self._totals[cell]
        value = ex.apply(op, x, y, total[lane]) if op else combine("add", total[lane], x * y)
        self._b.store(total, [lane], value)

    def add_product(
        self, left: Operand, right: Operand, op: str = "", rows: Sequence[int] | None = None
    ) -> None:
        """Adds `left(row) * right(column)`, or else applies `op` to them and the total.

        `rows` limits it to some, counted from the first.
        """
        with self._b.lanes(self._lanes) as lane:
            vectors = self._loaded(right, lane)
            for row in self._rows if rows is None else [self._rows[k] for k in rows]:
                factor = self._held(left(row), lane)
                for offset, vector in vectors.items():
                    self._add((row, offset), lane, factor, vector, op)

    def add_pair(self, first: tuple[Operand, Operand], second: tuple[Operand, Operand]) -> None:
        """For two steps' left and right operands (x0, y0) and (x1, y1), adds (x0 + y1)(x1 + y0)."""
        with self._b.lanes(self._lanes) as lane:
            y0, y1 = self._loaded(first[1], lane), self._loaded(second[1], lane)
            for row in self._rows:
                x0, x1 = self._held(first[0](row), lane), self._held(second[0](row), lane)
                for offset in self._offsets:
                    self._add((row, offset), lane, x0 + y1[offset], x1 + y0[offset])

    def results(self, columns: Index | None = None) -> Iterator[tuple[Index, Index, Expr]]:
        """Yields each row, column and sum, inside vector loops, for the first `columns` columns."""
        b = self._b
        for offset in self._offsets:
            with b.lanes(self._lanes) as lane:
                with b.when(ex.TRUE if columns is None else ex.below(offset + lane, columns)):
                    for row in self._rows:
                        yield row, offset + lane, self._totals[row, offset][lane]


def piece(total: Index, size: int, number: Index) -> Index:
    """The length of one of the pieces that `total` is cut into."""
    return size if total % size == 0 and total != 0 else arith.minimum(size, total - number * size)


def row_tiles(
    b: Builder, count: Index, height: int, all_rows: Index
) -> Iterator[tuple[Index, Index, int]]:
    """Yields the number, first row and height of each tile of `count` rows, inside its loop.

    Whole tiles come first, then exactly the rows that are left, so none is wasted: one tile if that
    number is known, or else its powers of two. Only the last block of `all_rows` may have any left.
    """
    whole, left = count // height, count % height
    if arith.bounds(all_rows)[1] >= height:
        with b.loop("tile", whole) as tile:
            yield tile, tile * height, height
    if isinstance(rest := all_rows % height, int):
        with b.when(ex.below(0, left)):
            yield from [(whole, whole * height, rest)] * (rest > 0)
        return
    for part in (1 << bit for bit in reversed(range((height - 1).bit_length()))):
        with b.when(ex.at_most(part, left % (2 * part))):
            yield whole, whole * height + left // (2 * part) * 2 * part, part


def prefetch_start(weights: Buffer, block: Sequence[Index], tiles: Index) -> Index:
    """Where to begin fetching while `tiles` tiles use the block at these leading indices."""
    inner = weights.shape[len(block) :]
    size = arith.product(inner)
    # A lone tile uses the weights as fast as they come, so it looks only a little ahead.
    near = _NEAR_BYTES // primitives.itemsize(weights.dtype)
    ahead = arith.minimum(size, near + (tiles - 1) * size)
    return weights.offset((*block, *[0] * len(inner))) + ahead


def prefetch_share(
    b: Builder, weights: Buffer, start: Index, turn: Index, elements: int, tiles: Index
) -> None:
    """Spreads the fetching of the next weights evenly over the turns of all `tiles` tiles.

    A turn of one tile uses `elements` of the present weights. Turns are counted across the tiles.
    """
    line = LINE_BYTES // primitives.itemsize(weights.dtype)
    advance = arith.ceildiv(elements, arith.maximum(tiles, 1))
    count = -(-(advance if isinstance(advance, int) else elements) // line)
    for part in range(count):
        b.prefetch(weights, start + turn * advance + advance * part // count)
