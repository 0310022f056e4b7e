"""Operators that rearrange elements without changing them."""

import itertools

from tilewright import arith
from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.tensor import Tensor, compute
from tilewright.ops.operator import (
    Kind,
    Operator,
    Shape,
    broadcast_indices,
    broadcast_shape,
    operator,
    require,
    require_same_dtype,
    with_item,
)


def _require_sizes(shape: Shape) -> None:
    require(ex.all_of(ex.at_most(0, size) for size in shape), f"{list(shape)} has a negative size")


@operator()
def reshape(x: Buffer, *, shape: Shape) -> Tensor:
    _require_sizes(shape)
    message = f"cannot reshape {list(x.shape)} to {list(shape)}"
    require(ex.same(x.size, arith.product(shape)), message)
    return compute("reshape", shape, lambda *i: x[arith.unravel(arith.ravel(i, shape), x.shape)])


@operator()
def transpose(x: Buffer, *, order: tuple[int, ...]) -> Tensor:
    """Axis `k` of the result is axis `order[k]` of `x`."""
    rank = len(x.shape)
    require(sorted(order) == list(range(rank)), f"{list(order)} does not permute {rank} axes")
    shape = [x.shape[axis] for axis in order]
    return compute("transpose", shape, lambda *i: x[[i[order.index(k)] for k in range(rank)]])


@operator()
def broadcast_to(x: Buffer, *, shape: Shape) -> Tensor:
    _require_sizes(shape)
    full = broadcast_shape(shape, x.shape)
    return compute("broadcast_to", full, lambda *i: x[broadcast_indices(i, x)])


@operator()
def tile(x: Buffer, *, repeats: Shape) -> Tensor:
    require(len(repeats) == len(x.shape), f"needs {len(x.shape)} repeat counts")
    _require_sizes(repeats)
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return compute("tile", shape, lambda *i: x[[j % n for j, n in zip(i, x.shape, strict=True)]])


@operator()
def strided_slice(x: Buffer, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Tensor:
    """Takes `shape[k]` elements along each axis `k`."""
    _require_sizes(shape)
    is_empty = ex.same(arith.product(shape), 0)
    for start, step, count, size in zip(starts, steps, shape, x.shape, strict=True):
        is_inside = ex.within(start, size) & ex.within(start + (count - 1) * step, size)
        if (start, step, count) != (0, 1, size):
            require(is_empty | is_inside, f"{count} elements from {start} pass a size of {size}")

    def element(*indices: Index) -> Expr:
        return x[[start + i * step for i, start, step in zip(indices, starts, steps, strict=True)]]

    return compute("strided_slice", shape, element)


@operator()
def sliding_window(x: Buffer, *, window: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Each of the last axes counts windows, and the axes inside a window follow them all."""
    rank, first = len(x.shape), len(x.shape) - len(window)
    require(min((*window, *strides), default=1) >= 1, "windows and strides must be positive")
    room = [size - taps for size, taps in zip(x.shape[first:], window, strict=True)]
    require(ex.all_of(ex.at_most(0, n) for n in room), f"a window of {list(window)} does not fit")
    counts = [n // stride + 1 for n, stride in zip(room, strides, strict=True)]

    def element(*i: Index) -> Expr:
        steps = zip(i[first:rank], strides, i[rank:], strict=True)
        return x[(*i[:first], *(at * stride + tap for at, stride, tap in steps))]

    return compute("sliding_window", (*x.shape[:first], *counts, *window), element)


@operator()
def concatenate(*parts: Buffer, axis: int) -> Tensor:
    require_same_dtype(*parts)
    first = parts[0].shape
    for part in parts[1:]:
        message = f"cannot join {list(first)} and {list(part.shape)} along axis {axis}"
        require(len(part.shape) == len(first), message)
        others = with_item(part.shape, axis, first[axis])
        require(ex.all_of(map(ex.same, first, others)), message)
    edges: list[Index] = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def element(*indices: Index) -> Expr:
        at = indices[axis]
        value: Expr = ex.const(0, parts[0].dtype)
        for part, (start, end) in zip(parts, itertools.pairwise(edges), strict=True):
            is_here = ex.within(at - start, end - start)
            read = ex.load(part, with_item(indices, axis, at - start), is_here)
            value = ex.select(ex.at_most(start, at), read, value)
        return value

    return compute("concatenate", with_item(first, axis, edges[-1]), element)


# A concatenation with no kernel: each part is stored inside it from the start.
join = Operator("join", concatenate.define, Kind.SEALED)


@operator()
def pad(x: Buffer, fill: Buffer, *, before: Shape, after: Shape, mode: str) -> Tensor:
    """`mode` is "constant", "edge", "reflect", "symmetric" or "wrap". Only the first can cut."""
    require_same_dtype(x, fill)
    require(
        mode in ("constant", "edge", "reflect", "symmetric", "wrap"),
        f"unknown padding mode {mode!r}",
    )
    shape = [size + low + high for size, low, high in zip(x.shape, before, after, strict=True)]
    _require_sizes(tuple(shape) if mode == "constant" else before + after)
    if mode != "constant":
        is_possible = ex.below(0, x.size) | ex.same(arith.product(shape), 0)
        require(is_possible, f"an empty tensor has no {mode} padding")

    def source(index: Index, size: Index) -> Index:
        if mode == "edge":
            return arith.minimum(arith.maximum(index, 0), size - 1)
        if mode == "wrap" or ex.within(index, size) is ex.TRUE:
            return index % size
        repeats_edge = mode == "symmetric"
        period = arith.maximum(2 * size - 2 + 2 * repeats_edge, 1)
        return arith.minimum(index % period, period - repeats_edge - index % period)

    def element(*indices: Index) -> Expr:
        shifted = [i - low for i, low in zip(indices, before, strict=True)]
        if mode != "constant":
            return x[list(map(source, shifted, x.shape))]
        is_inside = ex.all_of(map(ex.within, shifted, x.shape))
        return ex.select(is_inside, ex.load(x, shifted, is_inside), fill[()])

    return compute("pad", shape, element)
