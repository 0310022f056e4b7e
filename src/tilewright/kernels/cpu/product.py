"""How a CPU template reads the operands of a product.

Depth counts words, each of which holds several `elements` if they are bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.kernels.access import is_contiguous
from tilewright.kernels.cpu.strip import Strip
from tilewright.kernels.cpu.words import Dot, best_dot, dot_named
from tilewright.kernels.geometry import Geometry, Matrices, Pixels
from tilewright.kernels.layers import has_bytes
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Expr
from tilewright.ops.matmul import MatrixProduct
from tilewright.ops.window import Convolution, Slide
from tilewright.schedule.template import Hooks
from tilewright.schedule.tree import ScheduleError, need
from tilewright.target import Target

# Passing over the padding at the sides takes a loop for each tap across.
MOST_SKIPPING_TAPS = 3

# Gives the left operand at a tap, a depth and a row of a block.
LeftReader = Callable[[Sequence[Index], Index, Index], Expr]
# A place in the window, and the rows of a tile for which it counts.
Taps = tuple[Sequence[Index], Sequence[int]]


class Product(Geometry):
    hooks: Hooks
    dot: Dot

    @property
    def dtype(self) -> str:
        return self.hooks.anchor.buffer.dtype

    @property
    def depth(self) -> Index:
        return arith.ceildiv(self.elements, self.dot.terms)

    def left(self, batch: Index, row: Index, k: Index) -> Expr:
        """A word of the left operand, if there is no window."""
        return self.dot.left_word(partial(self.left_at_tap, batch, row, None), k, self.elements)

    def left_at_tap(
        self, batch: Index, row: Index, taps: Sequence[Index] | None, k: Index, guard: Expr
    ) -> Expr:
        at, is_real = self.left_at(batch, row, taps, k)
        return self.hooks.load(self.left_buffer, at, guard & is_real)

    def right(
        self, batch: Index, taps: Sequence[Index], k: Index, column: Index, guard: Expr
    ) -> Expr:
        return self.hooks.load(self.right_buffer, self.right_at(batch, taps, k, column), guard)

    def left_sample(self) -> tuple[Expr, Var, Var]:
        """The left operand at a general row and depth, for judging how it lies in memory."""
        row, k = Var("row", self.rows), Var("k", self.elements)
        batch = Var("batch", self.batches).index
        return self.left_at_tap(batch, row.index, None, k.index, ex.TRUE), row, k

    @property
    def copies_left(self) -> bool:
        """Whether a task must first copy its rows of the left operand, to read them quickly."""
        value, _, k = self.left_sample()
        is_plain = isinstance(value, ex.Load) and value.guard is ex.TRUE
        return not (is_plain and is_contiguous(value, k) and self.dot.is_in_memory(self.elements))

    @property
    def padded_line(self) -> int:
        """The rows in a line of pixels, if tiles that keep to one may pass over the padding."""
        return 0

    def real_shares(self) -> tuple[float, float]:
        """Of the taps down and across a window, those that are not on padding."""
        return 1, 1

    def real_taps(self, b: Builder, first: Index, height: int) -> Iterator[Taps]:
        """Yields the taps of a tile inside their loops. It must keep to a `padded_line`."""
        raise NotImplementedError

    def left_block(
        self, b: Builder, batch: Index, first: Index, count: Index, most: Index, lanes: int
    ) -> LeftReader:
        """Prepares `count` rows from `first`. No block has more than `most` rows."""
        if not self.copies_left:
            return lambda taps, k, row: self.left(batch, first + row, k)
        copy = b.allocate("left", [most, self.depth], self.dtype, "thread")
        with b.loop("row", count) as row:
            for k in self.dot.positions(b, self.elements, lanes):
                b.store(copy, (row, k), self.left(batch, first + row, k))
        return lambda taps, k, row: copy[row, k]


class _Matrices(Product, Matrices):
    def __init__(self, hooks: Hooks, tag: MatrixProduct, dot: Dot) -> None:
        super().__init__(hooks.anchor.buffer, tag)
        self.hooks, self.dot = hooks, dot


class _Pixels(Product, Pixels):
    def __init__(self, hooks: Hooks, tag: Convolution, dot: Dot) -> None:
        super().__init__(hooks.anchor.buffer, tag)
        self.hooks, self.dot = hooks, dot

    @property
    def copies_left(self) -> bool:
        return not self._is_pointwise or super().copies_left

    @property
    def padded_line(self) -> int:
        sizes = [*self._pixel_shape[1:], *self._tag.data.shape[1:-1]]
        sizes += [x for slide in self._tag.window for x in (slide.before, slide.after)]
        is_fixed = len(self.taps) == 2 and all(isinstance(size, int) for size in sizes)
        is_zero = not (self._tag.fill or self.dot.offset)
        return arith.estimate(sizes[1]) if is_fixed and is_zero and any(sizes[4:]) else 0

    def real_shares(self) -> tuple[float, float]:
        def share(slide: Slide, count: Index, size: Index) -> float:
            places = range(arith.estimate(count))
            real = (max(arith.estimate(slide.taps_between(at, 0, size)), 0) for at in places)
            return sum(real) / (len(places) * slide.taps)

        down, across = map(share, self._tag.window, self._pixel_shape[1:], self._tag.data.shape[1:])
        return down, across

    def real_taps(self, b: Builder, first: Index, height: int) -> Iterator[Taps]:
        (down, across), (_, tall, wide, _) = self._tag.window, self._tag.data.shape
        line = first // self.padded_line % self._pixel_shape[1]
        top = arith.maximum(arith.ceildiv(-down.source(line, 0), down.dilation), 0)
        with b.loop("tap", arith.maximum(down.taps_between(line, 0, tall), 0)) as step:
            if height < self.padded_line or across.taps > MOST_SKIPPING_TAPS:
                with b.loop("tap", across.taps) as tap:
                    yield (top + step, tap), range(height)
                return
            for tap in range(across.taps):
                rows = [
                    x for x in range(height) if ex.within(across.source(x, tap), wide) is ex.TRUE
                ]
                yield (top + step, tap), rows

    def left_block(
        self, b: Builder, batch: Index, first: Index, count: Index, most: Index, lanes: int
    ) -> LeftReader:
        if self._is_pointwise:
            return super().left_block(b, batch, first, count, most, lanes)
        value, _, k = self.left_sample()
        strip = Strip(self.hooks, self._tag, self.dot, is_planar=not is_contiguous(value, k))
        return strip.copy(b, batch * self.elements, first, count, most, lanes)


def product_for(hooks: Hooks, target: Target) -> Product:
    return product_of(hooks, best_dot(target) if has_bytes(hooks.anchor) else "")


def product_of(hooks: Hooks, primitive: str = "") -> Product:
    tag, dot = hooks.anchor.tag, dot_named(primitive)
    need(bool(primitive) == has_bytes(hooks.anchor), "bytes, and only they, take a dot product")
    if isinstance(tag, MatrixProduct):
        return _Matrices(hooks, tag, dot)
    if isinstance(tag, Convolution):
        return _Pixels(hooks, tag, dot)
    raise ScheduleError(f"{hooks.anchor.name} is not a matrix product or channels-last convolution")
