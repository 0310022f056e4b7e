"""Evaluates expressions and whole tensors in NumPy, for constant folding and weight packing."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tilewright import arith
from tilewright.arith import Index, Opaque, Var
from tilewright.errors import Error
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.expr import Apply, Buffer, Checked, Const, Expr, IndexValue, Load, NonNegative
from tilewright.loop.rewrite import rewrite, walk
from tilewright.loop.tensor import Tensor, identity, stages

Array = NDArray[Any]
Reader = Callable[[Load, Callable[[Index], Any], Any], Any]

_REDUCERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
# Bounds the temporary arrays of one step.
_SLAB_ELEMENTS = 1 << 18


def evaluate_expr(root: Expr, leaves: Mapping[Any, Any], read: Reader) -> Any:
    """The value of `root`. `read` is given a load, an evaluator of indices, and the guard."""
    done: dict[Expr, Any] = {}

    def index(value: Index) -> Any:
        return arith.evaluate(
            value, lambda leaf: done[leaf.payload] if isinstance(leaf, Opaque) else leaves[leaf]
        )

    for node in walk(root):
        match node:
            case Const():
                done[node] = node.value
            case IndexValue():
                done[node] = np.asarray(index(node.index), np.int64)
            case NonNegative():
                done[node] = np.asarray(index(node.index) >= 0)
            case Load():
                done[node] = read(node, index, done[node.guard])
            case Checked():
                done[node] = _check(
                    done[node.value], index(node.extent), done[node.guard], node.wraps
                )
            case Apply():
                done[node] = primitives.compute(
                    node.op, node.dtype, [done[a] for a in node.operands]
                )
    return done[root]


def _check(value: Any, extent: int, guard: Any, wraps: bool) -> Any:
    bad = ((value < -extent * wraps) | (value >= extent)) & guard
    if np.any(bad):
        first = np.broadcast_to(value, np.shape(bad))[bad].flat[0]
        raise Error(f"index {first} is out of range for an axis of size {extent}")
    return np.where(value < 0, value + extent, value)


def evaluate(output: Tensor, arrays: Mapping[Buffer, Array], out: Array | None = None) -> Array:
    """Computes a tensor of known shape. Without `out`, a pure rearrangement gives a view."""
    return evaluate_into(output, dict(arrays), out)


def evaluate_into(output: Tensor, known: dict[Buffer, Array], out: Array | None = None) -> Array:
    """As `evaluate`, but adds each stage to `known`, so that another tensor can share them."""
    if output in known and out is not None:
        out[...] = known[output]
    for tensor in stages(output):
        if tensor not in known:
            known[tensor] = _evaluate_stage(tensor, known, out if tensor is output else None)
    return known[output]


def _evaluate_stage(tensor: Tensor, arrays: Mapping[Buffer, Array], out: Array | None) -> Array:
    shape = [arith.estimate(size) for size in tensor.shape]
    axes = tensor.axes + (tensor.reduction.axes if tensor.reduction else ())
    if out is None and isinstance(tensor.value, Load) and not tensor.reduction and all(shape):
        view = _strided_view(tensor.value, axes, arrays)
        if view is not None:
            return np.broadcast_to(view, shape)
    out = np.empty(shape, tensor.dtype) if out is None else out
    if out.size:
        _fill(tensor, axes, {}, arrays, out)
    return out


def _fill(
    tensor: Tensor,
    axes: tuple[Var, ...],
    fixed: dict[Var, Index],
    arrays: Mapping[Buffer, Array],
    out: Array,
) -> None:
    """Fills `out` slab by slab. Guards fold away in most slabs, which then copy by strides."""
    extents = [arith.estimate(axis.extent) for axis in axes]
    depth = len(fixed)
    if math.prod(extents) <= _SLAB_ELEMENTS or depth == len(tensor.axes):
        out[...] = _evaluate_slab(tensor, axes, fixed, arrays)
        return
    step = max(1, _SLAB_ELEMENTS * extents[depth] // math.prod(extents))
    for start in range(0, extents[depth], step):
        part = Var(axes[depth].name, min(step, extents[depth] - start))
        _fill(
            tensor,
            (*axes[:depth], part, *axes[depth + 1 :]),
            {**fixed, axes[depth]: start + part.index},
            arrays,
            out[(*[slice(None)] * depth, slice(start, start + step))],
        )


def _evaluate_slab(
    tensor: Tensor, axes: tuple[Var, ...], fixed: dict[Var, Index], arrays: Mapping[Buffer, Array]
) -> Any:
    extents = [arith.estimate(axis.extent) for axis in axes]
    grid = dict(zip(axes, np.indices(extents, np.int64, sparse=True), strict=True))

    def read(load: Load, index: Callable[[Index], Any], guard: Any) -> Any:
        array = arrays[load.buffer]
        if array.size == 0 or 0 in extents:
            return np.zeros((), load.dtype)
        view = _strided_view(load, axes, arrays)
        if view is not None:
            return view
        inside = [
            np.clip(index(i), 0, n - 1) for i, n in zip(load.indices, array.shape, strict=True)
        ]
        values = array[tuple(inside)]
        return values if load.guard is ex.TRUE else np.where(guard, values, values.dtype.type(0))

    reduction = tensor.reduction
    where = rewrite(reduction.where, fixed) if reduction else ex.TRUE
    values = evaluate_expr(rewrite(tensor.value, fixed, guard=where), grid, read)
    if reduction is None:
        return values
    with np.errstate(all="ignore"):
        return _REDUCERS[reduction.combiner].reduce(
            np.broadcast_to(values, extents),
            axis=tuple(range(len(tensor.axes), len(axes))),
            dtype="float64" if primitives.is_float(tensor.dtype) else tensor.dtype,
            where=where is ex.TRUE or evaluate_expr(where, grid, read),
            initial=evaluate_expr(identity(reduction.combiner, tensor.dtype), grid, read),
        )


def _strided_view(
    load: Load, axes: tuple[Var, ...], arrays: Mapping[Buffer, Array]
) -> Array | None:
    """The load at every point of `axes`, without copying, if its address is affine in them."""
    array = arrays[load.buffer]
    if load.guard is not ex.TRUE or any(isinstance(leaf, Opaque) for leaf in load.leaves):
        return None
    address = arith.recombine(sum(i * s for i, s in zip(load.indices, array.strides, strict=True)))
    strides = [arith.coefficient(address, axis) for axis in axes]
    steps = [stride for stride in strides if isinstance(stride, int)]
    if len(steps) < len(axes):
        return None
    starts: list[Any] = [slice(arith.estimate(index), None) for index in load.indices]
    corner = array[(*starts, ...)]
    shape = [arith.estimate(axis.extent) if s else 1 for axis, s in zip(axes, steps, strict=True)]
    # The array interface, which `as_strided` goes through, cannot describe every narrow type.
    codes = corner.view(f"u{array.itemsize}")
    return as_strided(codes, shape, steps, writeable=False).view(array.dtype)
