"""The matrix product."""

from dataclasses import dataclass

from tilewright.arith import Index, Var
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer
from tilewright.loop.tensor import Reduce, Tensor, compute
from tilewright.ops.operator import (
    Kind,
    broadcast_indices,
    broadcast_shape,
    operator,
    product_dtype,
    require,
)


@dataclass(frozen=True)
class Spacing:
    """A level stands for `level * step + low`. Both are given for each `block` rows of a column."""

    steps: Buffer
    lows: Buffer
    block: int
    bits: int  # 8, or 4 if every level is from 0 to 15


@dataclass(frozen=True)
class MatrixProduct:
    """Tags a matrix product for templates."""

    left: Buffer
    right: Buffer
    transposed: bool
    spacing: Spacing | None = None

    @property
    def right_shape(self) -> tuple[Index, Index]:
        """Its depth and its columns."""
        first, second = self.right.shape[-2:]
        return (second, first) if self.transposed else (first, second)

    def left_at(self, batch: tuple[Index, ...], row: Index, k: Index) -> list[Index]:
        return [*broadcast_indices((*batch, 0, 0), self.left)[:-2], row, k]

    def right_at(self, batch: tuple[Index, ...], k: Index, column: Index) -> list[Index]:
        inner = (column, k) if self.transposed else (k, column)
        return [*broadcast_indices((*batch, 0, 0), self.right)[:-2], *inner]


@operator(Kind.ANCHOR)
def matmul(left: Buffer, right: Buffer, *, transposed: bool = False) -> Tensor:
    """Multiplies the last two axes, those of `right` perhaps `transposed`. The others broadcast."""
    return _product(MatrixProduct(left, right, transposed), product_dtype(left, right))


@operator(Kind.ANCHOR)
def matmul_levels(
    left: Buffer, levels: Buffer, steps: Buffer, lows: Buffer, *, block: int, bits: int
) -> Tensor:
    """Multiplies floats by a matrix of narrow integers, which have a `Spacing`."""
    return _product(
        MatrixProduct(left, levels, False, Spacing(steps, lows, block, bits)), left.dtype
    )


def _product(tag: MatrixProduct, dtype: str) -> Tensor:
    left, right, spacing = tag.left, tag.right, tag.spacing
    message = f"cannot multiply matrices of shapes {list(left.shape)} and {list(right.shape)}"
    require(len(left.shape) >= 2 and len(right.shape) >= 2 and left.dtype != "bool", message)
    depth, columns = tag.right_shape
    require(ex.same(left.shape[-1], depth), message)
    k = Var("k", depth)

    def element(*i: Index) -> Reduce:
        first = left[tag.left_at(i[:-2], i[-2], k.index)]
        second = ex.cast(right[tag.right_at(i[:-2], k.index, i[-1])], dtype)
        if spacing:
            at = k.index // spacing.block, i[-1]
            second = ex.apply("fma", second, spacing.steps[at], spacing.lows[at])
        return Reduce("add", (k,), ex.cast(first, dtype) * second)

    shape = (*broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], columns)
    return compute("T_matmul_NT" if tag.transposed else "T_matmul_NN", shape, element, tag)
