"""Sliding-window operators: convolution and pooling, over any number of spatial axes.

Data is (batch, channel, *space), or (batch, *space, channel) with `channels_last`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.rewrite import only_if
from tilewright.loop.tensor import Combiner, Reduce, Tensor, compute, reduce_axes
from tilewright.ops.operator import (
    Kind,
    Shape,
    operator,
    product_dtype,
    require,
    require_float,
)


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: Index = 0
    after: Index = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: Index) -> Index:
        """How many windows fit an axis of `size`."""
        is_positive = min(self.taps, self.stride, self.dilation) >= 1
        require(is_positive, "kernel sizes, strides and dilations must be positive")
        require(ex.at_most(0, self.before) & ex.at_most(0, self.after), "padding is negative")
        room = size + self.before + self.after - self.span
        count = room // self.stride + 1
        if self.ceil_mode:
            starts_inside = arith.ceildiv(size + self.before, self.stride)
            count = arith.minimum(arith.ceildiv(room, self.stride) + 1, starts_inside)
        require(ex.below(0, count), f"a window of {self.span} does not fit a size of {size}")
        return count

    def source(self, position: Index, tap: Index) -> Index:
        return position * self.stride + tap * self.dilation - self.before

    def taps_between(self, position: Index, low: Index, high: Index) -> Index:
        start = self.source(position, 0)
        first = arith.maximum(arith.ceildiv(low - start, self.dilation), 0)
        return arith.minimum(arith.ceildiv(high - start, self.dilation), self.taps) - first


Window = tuple[Slide, ...]


@dataclass(frozen=True)
class Convolution:
    """Tags a channels-last convolution for templates."""

    data: Buffer
    weights: Buffer
    window: Window
    groups: int
    fill: int = 0


@dataclass(frozen=True)
class Pooling:
    """Tags a channels-last pool for templates."""

    data: Buffer
    window: Window


def is_pointwise(window: Window) -> bool:
    """Whether each pixel of the result needs only the same pixel of the input."""
    return all((s.taps, s.stride, s.before, s.after) == (1, 1, 0, 0) for s in window)


def split_axes(items: Sequence[Index], channels_last: bool) -> tuple[Index, Index, Shape]:
    """Batch, channel and space."""
    if channels_last:
        return items[0], items[-1], tuple(items[1:-1])
    return items[0], items[1], tuple(items[2:])


def join_axes(batch: Index, channel: Index, space: Sequence[Index], channels_last: bool) -> Shape:
    return (batch, *space, channel) if channels_last else (batch, channel, *space)


class _Sweep:
    """A window's walk over one input."""

    def __init__(self, x: Buffer, window: Window, channels_last: bool) -> None:
        message = f"data of shape {list(x.shape)} does not have {len(window)} spatial axes"
        require(len(window) > 0 and len(x.shape) == len(window) + 2, message)
        self.x, self.window, self.channels_last = x, window, channels_last
        self.batch, self.channels, self.space = split_axes(x.shape, channels_last)
        self.taps = reduce_axes([slide.taps for slide in window], "tap")

    def shape(self, channels: Index) -> Shape:
        space = [slide.positions(n) for slide, n in zip(self.window, self.space, strict=True)]
        return join_axes(self.batch, channels, space, self.channels_last)

    def source(self, position: Shape) -> list[Index]:
        return list(map(Slide.source, self.window, position, [tap.index for tap in self.taps]))

    def read(self, batch: Index, channel: Index, position: Shape) -> tuple[Expr, Expr]:
        """The element under the current tap, and whether that tap lies inside the input."""
        source = self.source(position)
        is_inside = ex.all_of(map(ex.within, source, self.space))
        return self.x[join_axes(batch, channel, source, self.channels_last)], is_inside

    def pool(self, name: str, combiner: Combiner) -> Tensor:
        def element(*indices: Index) -> Reduce:
            return Reduce(combiner, self.taps, *self.read(*split_axes(indices, self.channels_last)))

        tag = Pooling(self.x, self.window) if self.channels_last else None
        return compute(name, self.shape(self.channels), element, tag)


@operator(Kind.ANCHOR)
def conv(
    x: Buffer, weights: Buffer, *, window: Window, groups: int, channels_last: bool, fill: int = 0
) -> Tensor:
    """Weights are (out, in, *taps), or (*taps, in, out) with `channels_last`.

    `fill` is the value of the padding.
    """
    require(x.dtype != "bool", "needs numbers, not bool")
    dtype = product_dtype(x, weights)
    sweep = _Sweep(x, window, channels_last)
    message = (
        f"weights of shape {list(weights.shape)} in {groups} group(s) do not fit data of shape"
    )
    message += f" {list(x.shape)}"
    require(groups >= 1 and len(weights.shape) == len(x.shape), message)
    shape = weights.shape
    outputs, inputs, *taps = (shape[-1], shape[-2], *shape[:-2]) if channels_last else shape
    require(taps == [slide.taps for slide in window], "the kernel shape differs from the weights'")
    require(ex.same(inputs * groups, sweep.channels) & ex.same(outputs % groups, 0), message)
    k = Var("k", inputs)

    def element(*indices: Index) -> Reduce:
        batch, channel, position = split_axes(indices, channels_last)
        first = channel // (outputs // groups) * inputs if groups > 1 else 0
        value, is_inside = sweep.read(batch, first + k.index, position)
        at = [tap.index for tap in sweep.taps]
        weight = weights[(*at, k.index, channel) if channels_last else (channel, k.index, *at)]
        if fill:
            value, is_inside = only_if(is_inside, value, fill), ex.TRUE
        term = ex.cast(value, dtype) * ex.cast(weight, dtype)
        return Reduce("add", (*sweep.taps, k), term, is_inside)

    tag = Convolution(x, weights, window, groups, fill) if channels_last else None
    return compute("conv", sweep.shape(outputs), element, tag)


@operator(Kind.ANCHOR)
def max_pool(x: Buffer, *, window: Window, channels_last: bool) -> Tensor:
    return _Sweep(x, window, channels_last).pool("max_pool", "max")


@operator(Kind.OPAQUE)
def max_pool_positions(
    x: Buffer, *, window: Window, column_major: bool, channels_last: bool
) -> Tensor:
    """Where each window's first maximum lies in the flattened channels-first input."""
    sweep = _Sweep(x, window, channels_last)
    peak, area = sweep.pool("max_pool", "max"), arith.product(sweep.space)

    def first_hit(*indices: Index) -> Reduce:
        batch, channel, position = split_axes(indices, channels_last)
        value, is_inside = sweep.read(batch, channel, position)
        is_hit = ex.apply("eq", value, peak[indices]) | ex.apply("ne", value, value)
        at = ex.index_value(arith.ravel(sweep.source(position), sweep.space))
        return Reduce("min", sweep.taps, ex.select(is_hit, at, ex.index_value(area)), is_inside)

    found = compute("first_hit", peak.shape, first_hit)

    def element(*indices: Index) -> Expr:
        batch, channel, _ = split_axes(indices, channels_last)
        at = rest = found[indices]
        if column_major:
            at = ex.index_value(0)
            for size in map(ex.index_value, reversed(sweep.space)):
                at, rest = at * size + ex.apply("rem", rest, size), rest / size
        return ex.index_value((batch * sweep.channels + channel) * area) + at

    return compute("max_pool_positions", peak.shape, element)


@operator(Kind.ANCHOR)
def sum_pool(x: Buffer, *, window: Window, channels_last: bool) -> Tensor:
    require_float(x)
    return _Sweep(x, window, channels_last).pool("sum_pool", "add")


@operator(Kind.ANCHOR)
def average_pool(x: Buffer, *, window: Window, count_padding: bool, channels_last: bool) -> Tensor:
    require_float(x)
    sweep = _Sweep(x, window, channels_last)
    total = sweep.pool("window_sum", "add")

    def taps_counted(slide: Slide, position: Index, size: Index) -> Index:
        if count_padding:
            return slide.taps_between(position, -slide.before, size + slide.after)
        return slide.taps_between(position, 0, size)

    def element(*indices: Index) -> Expr:
        position = split_axes(indices, channels_last)[2]
        count = arith.product(map(taps_counted, window, position, sweep.space))
        return total[indices] / ex.cast(ex.index_value(count), x.dtype)

    return compute("average_pool", total.shape, element)


@operator()
def overlap_add(x: Buffer, *, window: Window, space: Shape) -> Tensor:
    """Adds windows into an image of `space`. `x` is (batch, channels by taps, windows)."""
    sizes = [slide.taps for slide in window]
    counts = list(map(Slide.positions, window, space))
    area, taps = arith.product(sizes), reduce_axes(sizes, "tap")
    message = f"data of shape {list(x.shape)} is not {counts} windows of {sizes}"
    require(len(x.shape) == 3 and x.dtype != "bool", message)
    require(ex.same(x.shape[1] % area, 0) & ex.same(x.shape[2], arith.product(counts)), message)

    def element(batch: Index, channel: Index, *position: Index) -> Reduce:
        at, steps, conditions = [tap.index for tap in taps], [], []
        for slide, index, tap, count in zip(window, position, at, counts, strict=True):
            start = index - slide.source(0, tap)
            steps.append(start // slide.stride)
            conditions += [ex.same(start % slide.stride, 0), ex.within(steps[-1], count)]
        value = x[batch, channel * area + arith.ravel(at, sizes), arith.ravel(steps, counts)]
        return Reduce("add", taps, value, ex.all_of(conditions))

    return compute("overlap_add", (x.shape[0], x.shape[1] // area, *space), element)
