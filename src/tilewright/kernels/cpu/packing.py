"""Constant weights in the order that a register tile reads them, padded with zeros."""

from collections.abc import Sequence

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.cpu.product import Product
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, apply
from tilewright.loop.tensor import Reduce, compute, reduce_axes
from tilewright.ops.matmul import MatrixProduct, Spacing
from tilewright.schedule.template import Site

# A batch, a panel of columns and a chunk of the depth.
Block = tuple[Index, Index, Index]


class Packed:
    """`buffer` is (batch, panel, chunk, *taps, step, column). A step has `per_step` elements."""

    # If so, tiles that share a chunk have it decoded once.
    is_slow_to_read = False

    def __init__(self, site: Site, product: Product, width: int, chunk: int) -> None:
        self.site, self.product, self.width, self.chunk = site, product, width, chunk
        self.panels = arith.ceildiv(product.columns, width)
        chunks = arith.maximum(arith.ceildiv(product.depth, chunk), 1)
        self.outer = [product.batches, self.panels, chunks, *product.taps]
        self.per_step = width
        self.buffer = self._pack()

    def _pack(self) -> Buffer:
        def element(*i: Index) -> Expr:
            return self._weight(i[:-2], i[2] * self.chunk + i[-2], i[-1])

        return self.site.pack(compute("packed", [*self.outer, self.chunk, self.width], element))

    def _weight(self, outer: Sequence[Index], k: Index, column: Index) -> Expr:
        p, (batch, panel, _, *taps) = self.product, outer
        column += panel * self.width
        return p.right(
            batch, taps, k, column, ex.below(k, p.elements) & ex.below(column, p.columns)
        )

    def read(self, block: Block, taps: Sequence[Index], k: Index, column: Index) -> Expr:
        return self.buffer[(*block, *taps, k, column)]

    def first_sum(self, block: Block, column: Index) -> Expr:
        return ex.const(0, self.product.dtype)


class _Words(Packed):
    """The bytes of a word are on a further axis."""

    def _pack(self) -> Buffer:
        p, terms = self.product, self.product.dot.terms
        self.per_step *= terms

        def element(*i: Index) -> Expr:
            return self._weight(i[:-3], (i[2] * self.chunk + i[-3]) * terms + i[-1], i[-2])

        words = compute("packed", [*self.outer, self.chunk, self.width, terms], element)
        *depth, part = reduce_axes([*self.outer[2:], self.chunk, terms])

        def owed(batch: Index, panel: Index, column: Index) -> Reduce:
            weight = words[(batch, panel, *(x.index for x in depth), column, part.index)]
            return Reduce("add", (*depth, part), ex.cast(weight, "int32") * p.dot.offset)

        buffer = self.site.pack(words)
        if p.dot.offset:
            self._owed = self.site.pack(compute("owed", [*self.outer[:2], self.width], owed))
        return buffer

    def read(self, block: Block, taps: Sequence[Index], k: Index, column: Index) -> Expr:
        dot = self.product.dot
        return dot.word(lambda part, _: self.buffer[(*block, *taps, k, column, part)], 0, dot.terms)

    def first_sum(self, block: Block, column: Index) -> Expr:
        if self.product.dot.offset:
            return self._owed[(*block[:2], column)]
        return super().first_sum(block, column)


class _Levels(Packed):
    """Weights that stay narrow until they are in a register. Two of four bits share a byte."""

    is_slow_to_read = True

    def __init__(self, site: Site, product: Product, width: int, chunk: int, spacing: Spacing):
        self._spacing, self._is_half = spacing, spacing.bits == 4
        super().__init__(site, product, width, chunk)
        self._steps, self._lows = map(self._in_panels, (spacing.steps, spacing.lows))

    def _in_panels(self, values: Buffer) -> Buffer:
        def element(panel: Index, block: Index, lane: Index) -> Expr:
            column = panel * self.width + lane
            return ex.load(values, (block, column), ex.below(column, self.product.columns))

        return self.site.pack(
            compute("packed", [self.panels, values.shape[0], self.width], element)
        )

    def _pack(self) -> Buffer:
        if not self._is_half:
            return super()._pack()
        self.per_step //= 2

        def pair(*i: Index) -> Expr:
            k = i[2] * self.chunk + 2 * i[3]
            low, high = (self._weight(i[:3], k + x, i[4]) for x in (0, 1))
            return low | apply("shl", high, 4)

        return self.site.pack(
            compute("packed", [*self.outer, -(-self.chunk // 2), self.width], pair)
        )

    def read(self, block: Block, taps: Sequence[Index], k: Index, column: Index) -> Expr:
        level = ex.cast(super().read(block, taps, k // 2 if self._is_half else k, column), "int32")
        if self._is_half:
            is_low = ex.same(k % 2, 0)
            level = ex.select(is_low, level & 15, apply("shr", level, 4))
        is_one = self._steps.shape[1] == 1
        at = block[1], 0 if is_one else (block[2] * self.chunk + k) // self._spacing.block, column
        return apply("fma", ex.cast(level, "float32"), self._steps[at], self._lows[at])


def pack(site: Site, product: Product, width: int, chunk: int) -> Packed:
    tag = product.hooks.anchor.tag
    if isinstance(tag, MatrixProduct) and tag.spacing:
        return _Levels(site, product, width, chunk, tag.spacing)
    return (_Words if product.dot.terms > 1 else Packed)(site, product, width, chunk)
