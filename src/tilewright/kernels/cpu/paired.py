"""Products with a third fewer multiplies, for cores whose adders would otherwise stand idle.

Two terms x0 y0 + x1 y1 equal (x0 + y1)(x1 + y0) - x0 x1 - y0 y1, after Winograd (1968). The last
two parts belong to a row or a column alone, so they cost almost nothing. Two thirds of the depth
are paired and one third is not, which keeps adders and multipliers equally busy.

Rounding errors follow the lengths of the row and column, not the size of the result. A vector of
results that is small beside those lengths is therefore computed again.
"""

import math
from collections.abc import Callable

from tilewright.arith import Index
from tilewright.kernels.cpu.multiplier import Panel
from tilewright.kernels.cpu.reductions import join_lanes
from tilewright.kernels.cpu.scaling import ScaledMultiplier, per_column, power_of_two
from tilewright.kernels.cpu.tile import RegisterTile
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, apply, select
from tilewright.loop.tensor import Tensor, combine, compute

# Of a sum whose operands have lengths from 1 to 2. Its rounding error is about 1e-7.
_LEAST_SOUND = 2.0**-8


def _is_large(total: Expr) -> Expr:
    return apply("abs", total) >= _LEAST_SOUND


class PairedMultiplier(ScaledMultiplier):
    rows_per_turn = 3

    @property
    def _pairs(self) -> int:
        """Step `k` is paired with step `k + pairs`."""
        return self.depth // 3

    def _sign(self, k: Index) -> Expr:
        # Otherwise the x0 x1 of positive inputs would pile up, and swamp the sum.
        return select(ex.below(k, self._pairs) & ex.same(k % 2, 1), -1, ex.const(1, "float32"))

    def _column_units(self, balanced: Tensor, lengths: Tensor) -> Tensor:
        return compute("units", lengths.shape, lambda *i: power_of_two(lengths[i]))

    def _stored(self, scaled: Tensor) -> Tensor:
        def term(*i: Index) -> Expr:
            return scaled[i] * scaled[(*i[:3], i[3] + self._pairs, i[4])]

        self._column_parts = self.site.pack(per_column("parts", scaled, "add", self._pairs, term))
        return scaled

    def _weight(self, panel: Panel, k: Index, column: Index) -> Expr:
        return self.operands(panel, k)[1](column)

    def allocate(self, slots: int, rows: Index) -> Buffer:
        self._row_parts = self.b.allocate("parts", [slots, rows], "float32", "thread")
        return super().allocate(slots, rows)

    def _row_unit(self, length: Expr) -> Expr:
        return power_of_two(length)

    def _measure(self, slot: Index, row: Index, value: Callable[[Index], Expr]) -> None:
        b, total = self.b, self.zeros("part")
        for k, lane in b.vectors("k", self._pairs, self.lanes):
            b.store(total, [lane], combine("add", total[lane], value(k) * value(k + self._pairs)))
        b.store(self._row_parts, (slot, row), join_lanes(b, "add", total))

    def _note_scale(self, slot: Index, row: Index, factor: Expr) -> None:
        part = self._row_parts[slot, row] * factor * -factor
        # NaN makes every sum of the row unsound.
        self.b.store(
            self._row_parts, (slot, row), select(self.is_scaled(slot, row), part, math.nan)
        )

    def _store_row(self, slot: Index, row: Index, value: Callable[[Index], Expr]) -> None:
        for k, _ in self.b.vectors("k", self.depth, self.lanes):
            self.b.store(self.left, (slot, row, k), value(k))

    def _accumulate(self, tile: RegisterTile, panel: Panel, number: Index) -> None:
        pairs, slot = self._pairs, self.held(panel.slot)
        block = panel.batch, panel.number, panel.slot
        tile.fill(lambda row, at: self._row_parts[slot, row] - self._column_parts[(*block, at)])
        for k in self.turns(panel, number, pairs):
            tile.add_pair(self.operands(panel, k), self.operands(panel, k + pairs))
            tile.add_product(*self.operands(panel, k + 2 * pairs))
        with self.b.loop("k", self.depth % 3) as k:
            tile.add_product(*self.operands(panel, k + 3 * pairs))

    def _is_sound(self, slot: Index, row: Index, total: Callable[[Index], Expr]) -> Expr:
        is_zero = apply("eq", self.squares[slot, row], 0)
        return self.b.any_lane(self.lanes, lambda lane: _is_large(total(lane))) | is_zero

    def _is_tile_sound(self, slot: Index, tile: RegisterTile) -> Expr:
        return tile.has_lane_where_all(_is_large)
