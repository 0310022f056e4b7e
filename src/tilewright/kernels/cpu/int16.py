"""Products in block-scaled int16, two terms to an instruction, for `precision="fast"`.

A row's length is scaled to under 2**15 and a column's to under 2**16. By the Cauchy-Schwarz
inequality no sum can then leave int32, whatever the data, so nothing is calibrated.
"""

import math
from collections.abc import Callable
from functools import partial

from tilewright.arith import Index
from tilewright.kernels.cpu.multiplier import Panel, Rows
from tilewright.kernels.cpu.scaling import ScaledMultiplier, per_column
from tilewright.kernels.cpu.tile import Operand, RegisterTile
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, apply, select
from tilewright.loop.rewrite import only_if
from tilewright.loop.tensor import Tensor, compute

# A little under 2**15, which leaves room for the rounding of a length.
_LARGEST = 32700


def _word(low: Expr, high: Expr) -> Expr:
    """Two numbers, each rounded to int16, in one int32."""
    low, high = (ex.bitcast(x + ex.ROUNDER, "int32") for x in (low, high))
    return (low & 0xFFFF) | apply("shl", high, 16)


def _as_word(left: Operand, row: Index) -> Expr:
    """Words replace the floats that they were made from, in the same buffer."""
    return ex.bitcast(left(row), "int32")


class Int16Multiplier(ScaledMultiplier):
    sum_dtype = "int32"

    @property
    def _words(self) -> int:
        """Step `k` shares a word with step `k + words`."""
        return -(-self.depth // 2)

    @property
    def _longest(self) -> float:
        """Rounding may add half a unit to each element."""
        return _LARGEST - math.sqrt(self.depth) / 2

    def _packed(self, value: Callable[[Index], Expr], k: Index) -> Expr:
        high = k + self._words
        return _word(value(k), only_if(ex.below(high, self.depth), value(high), 0))

    def _column_units(self, balanced: Tensor, lengths: Tensor) -> Tensor:
        peaks = per_column(
            "peaks", balanced, "max", self.depth, lambda *i: apply("abs", balanced[i])
        )
        return compute(
            "units",
            lengths.shape,
            lambda *i: apply("max", lengths[i] / 2, peaks[i]) / self._longest,
        )

    def _stored(self, scaled: Tensor) -> Tensor:
        def word(*i: Index) -> Expr:
            return self._packed(lambda k: scaled[(*i[:3], k, i[4])], i[3])

        return compute("words", (*scaled.shape[:3], self._words, self.width), word)

    def _weight(self, panel: Panel, k: Index, column: Index) -> Expr:
        word = self.operands(panel, k % self._words)[1](column)
        raised = select(ex.below(k, self._words), apply("shl", word, 16), word)
        return ex.cast(apply("shr", raised, 16), "float32")

    def allocate(self, slots: int, rows: Index) -> Buffer:
        self._are_all_scaled = self.b.allocate("are_all_scaled", [slots], "bool", "thread")
        return super().allocate(slots, rows)

    def prepare(self, batch: Index, slot: Index, count: Index, source: Rows | None = None) -> None:
        self.b.store(self._are_all_scaled, [self.held(slot)], ex.TRUE)
        super().prepare(batch, slot, count, source)

    def _is_sound(self, slot: Index, row: Index, total: Callable[[Index], Expr]) -> Expr:
        return self.is_scaled(slot, row)

    def _is_tile_sound(self, slot: Index, tile: RegisterTile) -> Expr:
        return self._are_all_scaled[slot]

    def _row_unit(self, length: Expr) -> Expr:
        return length * (1 / self._longest)

    def _store_row(self, slot: Index, row: Index, value: Callable[[Index], Expr]) -> None:
        b, is_scaled = self.b, self.is_scaled(slot, row)
        with b.when(is_scaled):
            for k, _ in b.vectors("k", self._words, self.lanes):
                b.store(self.left, (slot, row, k), ex.bitcast(self._packed(value, k), "float32"))
        with b.when(~is_scaled):
            b.store(self._are_all_scaled, [slot], ex.FALSE)
            for k, _ in b.vectors("k", self.depth, self.lanes):
                b.store(self.left, (slot, row, k), value(k))

    def _accumulate(self, tile: RegisterTile, panel: Panel, number: Index) -> None:
        tile.fill()
        for k in self.turns(panel, number, self._words):
            left, right = self.operands(panel, k)
            tile.add_product(partial(_as_word, left), right, "dot2")
