"""The frame for methods of multiplying that need both operands brought to a known size.

Each step of depth is first balanced: its weights are divided by their typical size, and its inputs
multiplied by it. Then each row of inputs and each column of weights is scaled by its own length.
No row affects another. A row that cannot be scaled, as with NaN or infinity, is multiplied plainly.
"""

import math
from collections.abc import Callable, Iterator

from tilewright.arith import Index
from tilewright.kernels.cpu.multiplier import Multiplier, Panel, Rows
from tilewright.kernels.cpu.reductions import join_lanes
from tilewright.kernels.cpu.tile import RegisterTile, row_tiles
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, apply, select
from tilewright.loop.tensor import Combiner, Reduce, Tensor, combine, compute, reduce_axes

# Between these, a sum of squares has neither overflowed nor lost terms that matter.
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-90, 2.0**120
_EXTREME_UNIT = 2.0**40
_LEAST_COLUMN, _LEAST_BALANCE = 2.0**-70, 2.0**-30


def power_of_two(x: Expr) -> Expr:
    """The greatest one that is at most `x`. Scaling by it is exact."""
    return ex.bitcast(ex.bitcast(x, "int32") & 0x7F800000, "float32")


def per_column(
    name: str, weights: Buffer, combiner: Combiner, count: Index, term: Callable[..., Expr]
) -> Tensor:
    """Reduces `term(batch, panel, slot, k, column)` over `count` steps of depth."""
    (k,) = reduce_axes([count])
    shape = (*weights.shape[:3], weights.shape[4])
    return compute(name, shape, lambda *i: Reduce(combiner, (k,), term(*i[:3], k.index, i[3])))


class ScaledMultiplier(Multiplier):
    sum_dtype = "float32"

    def _sign(self, k: Index) -> Expr:
        """Both operands are multiplied by it."""
        return ex.const(1, "float32")

    def _column_units(self, balanced: Tensor, lengths: Tensor) -> Tensor:
        """What a stored weight of 1 stands for, in each column."""
        raise NotImplementedError

    def _stored(self, scaled: Tensor) -> Tensor:
        raise NotImplementedError

    def _weight(self, panel: Panel, k: Index, column: Index) -> Expr:
        """The inverse of `_stored`."""
        raise NotImplementedError

    def _row_unit(self, length: Expr) -> Expr:
        raise NotImplementedError

    def _measure(self, slot: Index, row: Index, value: Callable[[Index], Expr]) -> None:
        """Notes whatever else the method needs of a row, before it is scaled."""

    def _store_row(self, slot: Index, row: Index, value: Callable[[Index], Expr]) -> None:
        raise NotImplementedError

    def _accumulate(self, tile: RegisterTile, panel: Panel, number: Index) -> None:
        raise NotImplementedError

    def _is_sound(self, slot: Index, row: Index, total: Callable[[Index], Expr]) -> Expr:
        """Whether a vector of sums, given by lane, can be trusted."""
        raise NotImplementedError

    def _is_tile_sound(self, slot: Index, tile: RegisterTile) -> Expr:
        """A quick test, which passes only if `_is_sound` would for every vector."""
        raise NotImplementedError

    def _encode(self, weights: Tensor) -> Tensor:
        batches, panels, slots, depth, width = weights.shape
        sizes = per_column("sizes", weights, "add", depth, lambda *i: apply("abs", weights[i]))
        inverse = compute("inverse", sizes.shape, lambda *i: 1 / (sizes[i] + _LEAST_COLUMN))
        panel, column, step = reduce_axes([panels, width, depth])

        def share(batch: Index, slot: Index, k: Index) -> Reduce:
            at = batch, panel.index, slot
            size = apply("abs", weights[(*at, k, column.index)])
            return Reduce("add", (panel, column), size * inverse[(*at, column.index)])

        totals = compute("totals", (batches, slots, depth), share)
        whole = compute(
            "whole", (batches, slots), lambda *i: Reduce("add", (step,), totals[(*i, step.index)])
        )
        mean = compute("mean", whole.shape, lambda *i: self.depth / (whole[i] + _LEAST_BALANCE))
        balance = compute(
            "balance",
            totals.shape,
            lambda *i: power_of_two(totals[i] * mean[i[:2]] + _LEAST_BALANCE) * self._sign(i[2]),
        )
        balanced = compute(
            "balanced", weights.shape, lambda *i: weights[i] * (1 / balance[i[0], i[2], i[3]])
        )

        def square(*i: Index) -> Expr:
            moderate = balanced[i] * inverse[(*i[:3], i[4])]
            return moderate * moderate

        squares = per_column("squares", weights, "add", depth, square)
        lengths = compute(
            "lengths",
            sizes.shape,
            lambda *i: apply("sqrt", squares[i] + _LEAST_BALANCE) / inverse[i],
        )
        units = self._column_units(balanced, lengths)
        self._balance, self._units = self.site.pack(balance), self.site.pack(units)
        return self._stored(
            compute("scaled", weights.shape, lambda *i: balanced[i] * (1 / units[(*i[:3], i[4])]))
        )

    def allocate(self, slots: int, rows: Index) -> Buffer:
        b, self.note_shape = self.b, [slots, rows]
        self.squares = b.allocate("squares", self.note_shape, "float32", "thread")
        self.row_units = b.allocate("units", self.note_shape, "float32", "thread")
        return super().allocate(slots, rows)

    def is_scaled(self, slot: Index, row: Index) -> Expr:
        return self.squares[slot, row] >= 0

    def prepare(self, batch: Index, slot: Index, count: Index, source: Rows | None = None) -> None:
        b, held = self.b, self.held(slot)

        def balanced(row: Index, k: Index) -> Expr:
            value = source(row, k) if source else self.left[held, row, k]
            return value * self._balance[batch, slot, k]

        with b.loop("row", count) as row:
            b.store(self.squares, (held, row), self._sum_of_squares(lambda k: balanced(row, k)))
            self._measure(held, row, lambda k: balanced(row, k))
        factors = b.allocate("factors", self.note_shape[1:], "float32", "thread")
        for at, _ in b.vectors("row", count, self.lanes):
            squares = self.squares[held, at]
            is_usual = (squares >= _LEAST_SQUARES) & (squares <= _MOST_SQUARES)
            is_zero = apply("eq", squares, 0)
            extreme = select(squares < 1, 1 / _EXTREME_UNIT, ex.const(_EXTREME_UNIT, "float32"))
            unit = select(is_usual, self._row_unit(apply("sqrt", squares)), extreme)
            b.store(factors, [at], 1 / unit)
            b.store(self.row_units, (held, at), select(is_zero, 0, unit))
            b.store(self.squares, (held, at), select(is_usual | is_zero, squares, math.nan))
            self._note_scale(held, at, factors[at])
        with b.loop("row", count) as row:
            factor = b.variable("factor", factors[row])
            self._store_row(held, row, lambda k: balanced(row, k) * factor)

    def _note_scale(self, slot: Index, row: Index, factor: Expr) -> None:
        """Brings what `_measure` noted to the scale of the row."""

    def zeros(self, name: str, dtype: str = "float32") -> Buffer:
        register = self.b.register(name, self.lanes, dtype)
        with self.b.lanes(self.lanes) as lane:
            self.b.store(register, [lane], ex.const(0, dtype))
        return register

    def _sum_of_squares(self, value: Callable[[Index], Expr]) -> Expr:
        """It is zero only if every value is, even where their squares underflow."""
        b, total, bits = self.b, self.zeros("total"), self.zeros("bits", "int32")
        x = b.register("x", self.lanes, "float32")
        for k, lane in b.vectors("k", self.depth, self.lanes):
            b.store(x, [lane], value(k))
            b.store(total, [lane], apply("fma", x[lane], x[lane], total[lane]))
            b.store(bits, [lane], bits[lane] | ex.bitcast(x[lane], "int32"))
        with b.lanes(self.lanes) as lane:
            is_zero = apply("eq", bits[lane] & 0x7FFFFFFF, 0)
            b.store(total, [lane], select(is_zero, total[lane], total[lane] + 2.0**-126))
        return join_lanes(b, "add", total)

    def products(self, panel: Panel, count: Index, all_rows: Index) -> Iterator[RegisterTile]:
        b, slot = self.b, self.held(panel.slot)

        def unscaled(row: Index, column: Index, total: Expr) -> Expr:
            unit = self._units[panel.batch, panel.number, panel.slot, column]
            return total * unit * self.row_units[slot, row]

        for number, first, height in row_tiles(b, count, self.height, all_rows):
            tile = RegisterTile(b, first, height, self.vectors(panel), self.lanes, self.sum_dtype)
            self._accumulate(tile, panel, number)
            tile = tile.converted("float32")
            with b.when(~self._is_tile_sound(slot, tile)):
                self._mend(tile, panel, first, height)
            tile.update(unscaled)
            yield tile

    def _mend(self, tile: RegisterTile, panel: Panel, first: Index, height: int) -> None:
        """Computes each vector of sums that is not sound again, by the definition."""
        b, slot = self.b, self.held(panel.slot)
        sums = b.allocate("sums", [height, self.vectors(panel) * self.lanes], "float32", "thread")
        for row, column, total in tile.results():
            b.store(sums, (row - first, column), total)
        with b.loops("mend", [height, self.vectors(panel)]) as (step, vector):
            row, start = first + step, vector * self.lanes
            is_sound = self._is_sound(slot, row, lambda lane: sums[step, start + lane])
            with b.when(~is_sound):
                again = self.zeros("again")
                with b.lanes(self.lanes) as lane:
                    with b.loop("k", self.depth) as k:
                        term = self.left[slot, row, k] * self._weight(panel, k, start + lane)
                        b.store(again, [lane], combine("add", again[lane], term))
                    b.store(sums, (step, start + lane), again[lane])
        tile.fill(lambda row, column: sums[row - first, column])
