"""Gives layers with quantised weights the kernels that keep them narrow.

A layer whose data is quantised too becomes a product of bytes, and a `rescale` of its sums.
"""

from typing import NamedTuple

import numpy as np

from tilewright import arith
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.folding import fold, is_narrow_weight
from tilewright.graph.ir import Call, Constant, Node, is_call
from tilewright.graph.kernel import is_number
from tilewright.graph.layers import channel_shape, weight_axes
from tilewright.graph.narrow_weights import NarrowWeights, along_one_axis, narrow_weights
from tilewright.graph.passes.rescaling import Sum
from tilewright.loop import primitives
from tilewright.loop.evaluate import Array
from tilewright.ops import elementwise as ew
from tilewright.ops import indexing, movement, quantized
from tilewright.ops.matmul import matmul, matmul_levels
from tilewright.ops.window import conv, max_pool

_MOST_TERMS = 2**31 // (255 * 255)
_NARROWEST_GROUP = 9
_KEEP_VALUES = (movement.reshape, movement.transpose, movement.concatenate, max_pool)


class _Bytes(NamedTuple):
    """Unsigned `levels`, and their zero point in int32."""

    levels: Node
    zero: Node

    @property
    def has_zero(self) -> bool:
        return not isinstance(self.zero, Constant) or bool(self.zero.array.any())


def use_integer_products(graph: Graph) -> Graph:
    def rule(call: Call, args: list[Node]) -> Node:
        found = None
        if call.op in (conv, matmul):
            found = (_integer_layer if call.dtype == "int32" else _layer)(call, *args)
        elif call.op in _KEEP_VALUES:
            found = _on_levels(call, args)
        elif call.op is quantized.quantize:
            found = _quantized(call, *args)
        elif call.op in (quantized.dequantize, quantized.centre):
            found = _from_unsigned(call, args)
        elif call.op is indexing.take:
            found = _looked_up(call, *args)
        return found or build.recall(call, args)

    def widened(call: Call, args: list[Node]) -> Node:
        return fold(call, is_forced=True) if is_narrow_weight(call) else build.recall(call, args)

    return graph.rebuild(rule).rebuild(widened)


def _grid(dtype: str, scale: Node, zero: Node) -> tuple[Array, int] | None:
    """The scales and the one zero point of bytes, if they are known and positive."""
    if (
        dtype not in ("uint8", "int8")
        or not isinstance(scale, Constant)
        or not isinstance(zero, Constant)
    ):
        return None
    zeros, is_usual = np.unique(zero.array), (scale.array > 1e-30) & (scale.array < 1e30)
    return (scale.array, zeros.item()) if zeros.size == 1 and is_usual.all() else None


def _grid_of(node: Node) -> tuple[Array, int] | None:
    if not isinstance(node, Call) or node.op is not quantized.dequantize:
        return None
    if node.dtype != "float32" or is_narrow_weight(node):
        return None
    return _grid(node.args[0].dtype, *node.args[1:])


def _on_levels(call: Call, args: list[Node]) -> Node | None:
    grids = [grid for x in args if (grid := _grid_of(x))]
    if (
        len(grids) < len(args)
        or len({(x.args[0].dtype, y[1]) for x, y in zip(args, grids, strict=True)}) > 1
    ):
        return None
    scales, zero = grids[0]
    if any(x.size > 1 or x.item() != scales.flat[0] for x, _ in grids):
        # Scales may still change along the channels of a pool, or the axis of a concatenation.
        is_last = call.attrs.get("channels_last")
        axis = call.attrs.get("axis", call.rank - 1 if is_last else 1)
        if call.op not in (max_pool, movement.concatenate) or call.type.size == 0:
            return None
        spread = (
            np.broadcast_to(y[0], list(map(arith.estimate, x.shape)))
            for x, y in zip(args, grids, strict=True)
        )
        parts = [part for x in spread if (part := along_one_axis(x, axis)) is not None]
        if not isinstance(call.shape[axis], int) or len(parts) < len(args):
            return None
        scales = np.concatenate(parts).reshape(-1, *[1] * (call.rank - 1 - axis))
    levels = build.recall(call, [x.args[0] for x in args])
    parameters = (
        Constant(scales if scales.size > 1 else scales.reshape(())),
        Constant(zero, levels.dtype),
    )
    return build.call(quantized.dequantize, levels, *parameters, dtype="float32")


def _lifted(zero: Node) -> Node:
    return build.call(ew.add, build.call(ew.cast, zero, dtype="int32"), 128)


def _quantized(call: Call, x: Node, scale: Node, zero: Node) -> Node:
    """Signed bytes are made as unsigned ones, which is how layers take them."""
    is_signed = call.dtype == "int8"
    dtype, zero = ("uint8", _lifted(zero)) if is_signed else (call.dtype, zero)
    levels = build.recall(call, [x, scale, zero], dtype=dtype)
    old, new = _grid_of(x), _grid(dtype, scale, zero)
    if old and new and old[1] == new[1] and np.array_equal(old[0], new[0]):
        is_inverse = (x.args[0].dtype, call.attrs["precision"]) == (dtype, "float32")
        levels = x.args[0] if is_inverse else levels
    return build.call(quantized.flip_sign, levels) if is_signed else levels


def _from_unsigned(call: Call, args: list[Node]) -> Node | None:
    if args[0].dtype != "int8" or not is_call(args[0], quantized.flip_sign):
        return None
    return build.recall(call, [args[0].args[0], *args[1:-1], _lifted(args[-1])])


def _looked_up(call: Call, table: Node, positions: Node) -> Node | None:
    """Only the rows that are taken from a table are dequantised."""
    if not isinstance(table, Call) or not is_narrow_weight(table) or call.attrs["axis"]:
        return None
    attrs = table.attrs
    if attrs.get("axis") == 0 or call.attrs.get("batch_axes"):
        return None
    changes = {"axis": attrs["axis"] + positions.rank - 1} if "axis" in attrs else {}
    has_rows = [x.rank == table.rank and x.shape[0] == table.shape[0] for x in table.args]
    parts = [
        build.recall(call, [x, positions])
        if is_taken
        else build.reshape(x, x.shape[1 - table.rank :])
        for x, is_taken in zip(table.args, has_rows, strict=True)
    ]
    return build.recall(table, parts, **changes)


def _per_channel(values: Array, layer: Call) -> Array:
    return values.reshape(channel_shape(layer))


def suits_bytes(layer: Call) -> bool:
    """Whether sums fit in int32, and each group has enough columns to fill most of a vector."""
    weights, groups = layer.args[1], layer.attrs.get("groups", 1)
    outputs, size = map(arith.estimate, (weights.shape[weight_axes(layer)[0]], weights.type.size))
    is_wide = groups == 1 or outputs // groups >= _NARROWEST_GROUP
    return bool(is_wide and 1 < size <= outputs * _MOST_TERMS)


def _is_by_rows(parameter: Node, layer: Call) -> bool:
    """Whether a scale or zero point is the same for all the terms of each sum."""
    return parameter.type.size == 1 or (layer.op is matmul and parameter.shape[-1] == 1)


def _as_bytes(levels: Node, zero: Node, layer: Call) -> _Bytes | None:
    if levels.dtype not in ("uint8", "int8") or not _is_by_rows(zero, layer):
        return None
    zero = build.call(ew.cast, zero, dtype="int32")
    if levels.dtype == "uint8":
        return _Bytes(levels, zero)
    return _Bytes(build.call(quantized.flip_sign, levels), _lifted(zero))


def _layer(layer: Call, data: Node, weights: Node) -> Node | None:
    narrow = narrow_weights(weights)
    if narrow is None or (layer.op is matmul and weights.rank != 2):
        return None
    if layer.op is matmul and narrow.block:
        return _with_narrow_weights(layer, data, narrow)
    scales = along_one_axis(narrow.scales, weight_axes(layer)[0])
    if scales is None:
        return None
    factors, centred = _per_channel(scales.astype(np.float64), layer), narrow.centred
    total = None
    if is_call(data, quantized.dequantize) and _is_by_rows(scale := data.args[1], layer):
        if left := _as_bytes(data.args[0], data.args[2], layer):
            total = _byte_product(layer, left, centred)
            if total is None and layer.op is conv:
                # Whole numbers of this size are exact in float32, which has the better kernels.
                floats = build.call(quantized.centre, *left) if left.has_zero else left.levels
                floats = build.call(ew.cast, floats, dtype="float32")
                total = build.recall(layer, [floats, Constant(centred, "float32")])
        if total and isinstance(scale, Constant) and is_number(scale):
            factors = factors * scale.array.item()
        elif total:
            total, scale = (build.call(ew.cast, x, dtype="float32") for x in (total, scale))
            total = build.call(ew.multiply, total, scale)
    if total is None and layer.op is matmul:
        return _with_narrow_weights(layer, data, narrow)
    return Sum.of(
        total or build.recall(layer, [data, Constant(centred, "float32")]), factors
    ).node()


def _integer_layer(layer: Call, data: Node, weights: Node) -> Node | None:
    if not is_call(data, quantized.centre) or not isinstance(weights, Constant):
        return None
    left = _as_bytes(data.args[0], data.args[1], layer)
    is_flat = layer.op is conv or weights.rank == 2
    return _byte_product(layer, left, weights.array) if left and is_flat else None


def _byte_product(layer: Call, left: _Bytes, weights: Array) -> Node | None:
    """The exact int32 sums of `left`, less its zero point, times `weights`."""
    axis, groups = weight_axes(layer)[0], layer.attrs.get("groups", 1)
    outputs, others = weights.shape[axis], tuple(k for k in range(weights.ndim) if k != axis)
    if not suits_bytes(layer):
        return None
    changes = {}
    if any(slide.before != 0 or slide.after != 0 for slide in layer.attrs.get("window", ())):
        if not isinstance(left.zero, Constant):
            return None
        changes["fill"] = left.zero.array.item()

    def product(right: Array) -> Node:
        total = build.recall(layer, [left.levels, Constant(right, "int8")], **changes)
        if not left.has_zero:
            return total
        sums = Constant(_per_channel(right.sum(others), layer), "int32")
        return build.call(ew.subtract, total, build.call(ew.multiply, left.zero, sums))

    # Weights with a zero point of their own may need moving into the range of int8.
    least, most = (find(weights, others, keepdims=True).astype(int) for find in (np.min, np.max))
    moves = np.maximum(most - 127, 0) + np.minimum(least + 128, 0)
    if not moves.any():
        return product(weights)
    if (most - least).max() > 255 or groups > 1 or weights.size == outputs:
        return None
    ones = np.ones_like(weights.take([0], axis))
    owed = build.call(ew.multiply, product(ones), Constant(_per_channel(moves, layer), "int32"))
    return build.call(ew.add, product(weights - moves), owed)


def _with_narrow_weights(layer: Call, data: Node, narrow: NarrowWeights) -> Node | None:
    parts = narrow.levels, narrow.scales, narrow.zeros
    levels, scales, zeros = (x.T if layer.attrs.get("transposed") else x for x in parts)
    block = narrow.block or len(levels)
    owners = np.arange(len(levels)) // block * block
    for values in (scales, zeros):
        if values.strides[0] and not np.array_equal(values[owners], values):
            return None
    steps, zeros = scales[::block].astype(np.float32), zeros[::block].astype(np.float32)
    if arith.estimate(layer.shape[-1]) == 1:
        return None
    bits = primitives.bits(levels.dtype.name)
    if bits == 4:
        lift = 8 * (levels.dtype.name == "int4")
        levels, zeros = (levels.astype(np.int8) + lift).astype(np.uint8), zeros + lift
    constants = map(Constant, (levels, steps, -zeros * steps))
    return build.call(matmul_levels, data, *constants, block=block, bits=bits)
