"""Folds a per-channel scale and shift, such as a batch norm, into the layer before it."""

import numpy as np

from tilewright.graph import build
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import channel_axis, weight_axes
from tilewright.ops.elementwise import add, multiply
from tilewright.ops.matmul import matmul
from tilewright.ops.window import conv


def fold_scales(graph: Graph) -> Graph:
    uses = graph.use_counts()
    # Rewriting a value that has other users would compute its layer twice.
    shared: set[Node] = set()

    def rule(call: Call, args: list[Node]) -> Node:
        result = None
        if call.op in (add, multiply) and (parts := _with_constant(args)):
            x, constant = parts
            # Scaled weights would be rounded again, and might overflow, in a narrow type.
            if x.type == call.type and x.dtype in ("float32", "float64"):
                result = (_scaled if call.op is multiply else _shifted)(x, constant, shared)
        result = result or build.recall(call, args)
        if uses[call] > 1:
            shared.add(result)
        return result

    return graph.rebuild(rule)


def _with_constant(args: list[Node] | tuple[Node, ...]) -> tuple[Node, Constant] | None:
    for x, other in (args, args[::-1]):
        if isinstance(other, Constant):
            return x, other
    return None


def _layer_and_bias(x: Node, shared: set[Node]) -> tuple[Call, Constant | None] | None:
    """Matches a convolution or matrix product with constant weights, and an optional bias."""
    bias = None
    if isinstance(x, Call) and x.op is add and x not in shared:
        parts = _with_constant(x.args)
        if parts and parts[0].type == x.type:
            x, bias = parts
    is_layer = isinstance(x, Call) and x.op in (conv, matmul) and x not in shared
    return (
        (x, bias) if is_layer and isinstance(x, Call) and isinstance(x.args[1], Constant) else None
    )


def _shifted(x: Node, shift: Constant, shared: set[Node]) -> Node | None:
    match = _layer_and_bias(x, shared)
    if match is None or match[1] is None or not _is_per_channel(shift, match[0]):
        return None
    return build.call(add, match[0], build.call(add, match[1], shift))


def _scaled(x: Node, scale: Constant, shared: set[Node]) -> Node | None:
    match = _layer_and_bias(x, shared)
    if match is None or not _is_per_channel(scale, match[0]) or not np.isfinite(scale.array).all():
        return None
    layer, bias = match
    data, weights = layer.args
    trailing = weights.rank - 1 - weight_axes(layer)[0]
    per_output = Constant(scale.array.reshape(-1, *[1] * trailing))
    scaled = build.recall(layer, [data, build.call(multiply, weights, per_output)])
    credit([scaled], layer.source)
    return scaled if bias is None else build.call(add, scaled, build.call(multiply, bias, scale))


def _is_per_channel(constant: Constant, layer: Call) -> bool:
    sizes = enumerate(constant.shape, layer.rank - constant.rank)
    return all(size == 1 or axis == channel_axis(layer) for axis, size in sizes)
