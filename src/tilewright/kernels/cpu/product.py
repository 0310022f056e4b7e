"""Matrix products and convolutions in one form: batches of rows times columns.

A convolution's rows are its output pixels, its columns are a group's output channels, and it sums
over the taps of its window as well as over `depth`, the group's input channels.
"""

from collections.abc import Callable, Sequence

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.kernels.cpu.access import is_contiguous
from tilewright.kernels.cpu.strip import Strip
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.ops.matmul import MatrixProduct
from tilewright.ops.window import Convolution, Slide
from tilewright.schedule.template import Hooks
from tilewright.schedule.tree import ScheduleError

# Gives the left operand at a tap, a depth and a row of a block.
LeftReader = Callable[[Sequence[Index], Index, Index], Expr]


class Product:
    batches: Index
    rows: Index
    columns: Index
    depth: Index
    taps: tuple[int, ...] = ()
    right_buffer: Buffer
    # Whether one packed copy of the right operand for each batch holds no duplicates.
    is_right_distinct = True

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks

    def left(self, batch: Index, row: Index, k: Index) -> Expr:
        """The left operand, if there is no window."""
        return self.left_at_tap(batch, row, None, k, ex.TRUE)

    def left_at_tap(
        self, batch: Index, row: Index, taps: Sequence[Index] | None, k: Index, guard: Expr
    ) -> Expr:
        raise NotImplementedError

    def right(
        self, batch: Index, taps: Sequence[Index], k: Index, column: Index, guard: Expr
    ) -> Expr:
        raise NotImplementedError

    def position(self, batch: Index, row: Index, column: Index) -> tuple[Index, ...]:
        """Where a result goes in the output tensor."""
        raise NotImplementedError

    def left_sample(self) -> tuple[Expr, Var, Var]:
        """The left operand at a general row and depth, for judging how it lies in memory."""
        row, k = Var("row", self.rows), Var("k", self.depth)
        return self.left(Var("batch", self.batches).index, row.index, k.index), row, k

    @property
    def copies_left(self) -> bool:
        """Whether a task must first copy its rows of the left operand, to read them quickly."""
        value, _, k = self.left_sample()
        is_plain = isinstance(value, ex.Load) and value.guard is ex.TRUE
        return not (is_plain and is_contiguous(value, k))

    def left_block(
        self, b: Builder, batch: Index, first: Index, count: Index, most: Index, lanes: int
    ) -> LeftReader:
        """Prepares `count` rows from `first`. No block has more than `most` rows."""
        if not self.copies_left:
            return lambda taps, k, row: self.left(batch, first + row, k)
        copy = b.allocate("left", [most, self.depth], self.hooks.anchor.buffer.dtype, "thread")
        with b.loop("row", count) as row:
            for k, _ in b.vectors("k", self.depth, lanes):
                b.store(copy, (row, k), self.left(batch, first + row, k))
        return lambda taps, k, row: copy[row, k]


class _Matrices(Product):
    def __init__(self, hooks: Hooks, tag: MatrixProduct) -> None:
        super().__init__(hooks)
        *leading, self.columns = hooks.anchor.buffer.shape
        self._tag, self.right_buffer, self.depth = tag, tag.right, tag.right_shape[0]
        # Batch axes over which the right operand does not change are just more rows.
        changing = [1] * (len(leading) - len(tag.right.shape) + 1) + list(tag.right.shape[:-2])
        split = max((axis + 1 for axis, size in enumerate(changing) if size != 1), default=0)
        self._batch_shape, self._row_shape = leading[:split], leading[split:]
        self.batches, self.rows = arith.product(leading[:split]), arith.product(leading[split:])
        self.is_right_distinct = self.batches == arith.product(changing)

    def position(self, batch: Index, row: Index, column: Index) -> tuple[Index, ...]:
        return (
            *arith.unravel(batch, self._batch_shape),
            *arith.unravel(row, self._row_shape),
            column,
        )

    def left_at_tap(
        self, batch: Index, row: Index, taps: Sequence[Index] | None, k: Index, guard: Expr
    ) -> Expr:
        at = self.position(batch, row, k)
        return self.hooks.load(self._tag.left, self._tag.left_at(at[:-2], at[-2], k), guard)

    def right(
        self, batch: Index, taps: Sequence[Index], k: Index, column: Index, guard: Expr
    ) -> Expr:
        at = self._tag.right_at(self.position(batch, 0, 0)[:-2], k, column)
        return self.hooks.load(self.right_buffer, at, guard)


class _Pixels(Product):
    def __init__(self, hooks: Hooks, tag: Convolution) -> None:
        super().__init__(hooks)
        self._tag, self.right_buffer = tag, tag.weights
        *self._pixel_shape, channels = hooks.anchor.buffer.shape
        self.batches, self.columns, self.depth = (
            tag.groups,
            channels // tag.groups,
            tag.weights.shape[-2],
        )
        self.rows = arith.product(self._pixel_shape)
        self.taps = tuple(slide.taps for slide in tag.window)
        self._is_pointwise = all((s.taps, s.before, s.after) == (1, 0, 0) for s in tag.window)

    def position(self, batch: Index, row: Index, column: Index) -> tuple[Index, ...]:
        return (*arith.unravel(row, self._pixel_shape), batch * self.columns + column)

    def left_at_tap(
        self, batch: Index, row: Index, taps: Sequence[Index] | None, k: Index, guard: Expr
    ) -> Expr:
        window, data = self._tag.window, self._tag.data
        image, *pixel = arith.unravel(row, self._pixel_shape)
        source = list(map(Slide.source, window, pixel, taps or [0] * len(window)))
        if taps is None:
            source = [at + slide.before for at, slide in zip(source, window, strict=True)]
        elif not self._is_pointwise:
            guard &= ex.all_of(map(ex.within, source, data.shape[1:]))
        return self.hooks.load(data, (image, *source, batch * self.depth + k), guard)

    def right(
        self, batch: Index, taps: Sequence[Index], k: Index, column: Index, guard: Expr
    ) -> Expr:
        return self.hooks.load(self.right_buffer, (*taps, k, batch * self.columns + column), guard)

    @property
    def copies_left(self) -> bool:
        return not self._is_pointwise or super().copies_left

    def left_block(
        self, b: Builder, batch: Index, first: Index, count: Index, most: Index, lanes: int
    ) -> LeftReader:
        if self._is_pointwise:
            return super().left_block(b, batch, first, count, most, lanes)
        value, _, k = self.left_sample()
        strip = Strip(self.hooks, self._tag, is_planar=not is_contiguous(value, k))
        return strip.copy(b, batch * self.depth, first, count, most, lanes)


def product_of(hooks: Hooks) -> Product:
    tag = hooks.anchor.tag
    if isinstance(tag, MatrixProduct):
        return _Matrices(hooks, tag)
    if isinstance(tag, Convolution):
        return _Pixels(hooks, tag)
    raise ScheduleError(f"{hooks.anchor.name} is not a matrix product or channels-last convolution")
