"""Matrix products and convolutions in one form: batches of rows times columns.

A convolution's rows are its output pixels, its columns are a group's output channels, and it sums
over the taps of its window as well as over `elements`, the group's input channels.
"""

from collections.abc import Sequence

from tilewright import arith
from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.stmt import Block
from tilewright.ops.matmul import MatrixProduct
from tilewright.ops.window import Convolution, Slide
from tilewright.schedule.tree import ScheduleError


class Geometry:
    batches: Index
    rows: Index
    columns: Index
    elements: Index
    left_buffer: Buffer
    right_buffer: Buffer
    taps: tuple[int, ...] = ()
    # Whether one packed copy of the right operand for each batch holds no duplicates.
    is_right_distinct = True

    def left_at(
        self, batch: Index, row: Index, taps: Sequence[Index] | None, k: Index
    ) -> tuple[Sequence[Index], Expr]:
        """An element's place, and whether it is not padding. No `taps` means any real one."""
        raise NotImplementedError

    def right_at(
        self, batch: Index, taps: Sequence[Index], k: Index, column: Index
    ) -> Sequence[Index]:
        raise NotImplementedError

    def position(self, batch: Index, row: Index, column: Index) -> tuple[Index, ...]:
        """Where a result goes in the output tensor."""
        raise NotImplementedError


class Matrices(Geometry):
    def __init__(self, result: Buffer, tag: MatrixProduct) -> None:
        *leading, self.columns = result.shape
        self._tag, self.elements = tag, tag.right_shape[0]
        self.left_buffer, self.right_buffer = tag.left, tag.right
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

    def left_at(
        self, batch: Index, row: Index, taps: Sequence[Index] | None, k: Index
    ) -> tuple[Sequence[Index], Expr]:
        at = self.position(batch, row, k)
        return self._tag.left_at(at[:-2], at[-2], k), ex.TRUE

    def right_at(
        self, batch: Index, taps: Sequence[Index], k: Index, column: Index
    ) -> Sequence[Index]:
        return self._tag.right_at(self.position(batch, 0, 0)[:-2], k, column)


class Pixels(Geometry):
    def __init__(self, result: Buffer, tag: Convolution) -> None:
        self._tag, self.left_buffer, self.right_buffer = tag, tag.data, tag.weights
        *self._pixel_shape, channels = result.shape
        self.batches, self.columns = tag.groups, channels // tag.groups
        self.rows, self.elements = arith.product(self._pixel_shape), tag.weights.shape[-2]
        self.taps = tuple(slide.taps for slide in tag.window)
        self._is_pointwise = all((s.taps, s.before, s.after) == (1, 0, 0) for s in tag.window)

    def position(self, batch: Index, row: Index, column: Index) -> tuple[Index, ...]:
        return (*arith.unravel(row, self._pixel_shape), batch * self.columns + column)

    def left_at(
        self, batch: Index, row: Index, taps: Sequence[Index] | None, k: Index
    ) -> tuple[Sequence[Index], Expr]:
        window = self._tag.window
        image, *pixel = arith.unravel(row, self._pixel_shape)
        source = list(map(Slide.source, window, pixel, taps or [0] * len(window)))
        is_real: Expr = ex.TRUE
        if taps is None:
            source = [at + slide.before for at, slide in zip(source, window, strict=True)]
        elif not self._is_pointwise:
            is_real = ex.all_of(map(ex.within, source, self.left_buffer.shape[1:]))
        return (image, *source, batch * self.elements + k), is_real

    def right_at(
        self, batch: Index, taps: Sequence[Index], k: Index, column: Index
    ) -> Sequence[Index]:
        return (*taps, k, batch * self.columns + column)


def geometry_of(anchor: Block) -> Geometry:
    if isinstance(anchor.tag, MatrixProduct):
        return Matrices(anchor.buffer, anchor.tag)
    if isinstance(anchor.tag, Convolution):
        return Pixels(anchor.buffer, anchor.tag)
    raise ScheduleError(f"{anchor.name} is not a matrix product or channels-last convolution")
