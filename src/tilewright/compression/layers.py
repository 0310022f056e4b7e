"""The graph that the tools work on, in which every call has a name of its own, and its layers."""

from collections import Counter

import numpy as np

from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import weight_axes
from tilewright.graph.passes.activations import recognise_activations
from tilewright.graph.passes.common_subexpressions import merge_common_subexpressions
from tilewright.graph.passes.fold_scales import fold_scales
from tilewright.graph.passes.sibling_products import merge_sibling_products
from tilewright.loop.evaluate import Array
from tilewright.ops.indexing import take
from tilewright.ops.matmul import matmul
from tilewright.ops.window import conv

_LEAST_TABLE_ELEMENTS = 1 << 16


def prepared(graph: Graph) -> Graph:
    """With batch norms folded. A layer is called by its source, and so plans know it."""
    graph = merge_common_subexpressions(recognise_activations(fold_scales(graph)))
    graph = merge_sibling_products(graph)
    counts: Counter[str] = Counter()
    for call in graph.calls():
        has_weights = is_layer(call) or is_table(call)
        name = f"{call.source}" if has_weights else f"{call.source}: {call.op.name}"
        counts[name] += 1
        call.source = name if counts[name] == 1 else f"{name} #{counts[name]}"
    if not (layers := layers_of(graph)):
        raise Error("the model has no convolution or linear layer with constant float32 weights")
    for name, layer in layers.items():
        if not np.isfinite(weights_of(layer)).all():
            raise Error(f"the weights of {name} are not all finite")
    return graph


def by_name(graph: Graph) -> dict[str, Call]:
    """The calls that replace another keep its name, and the last of them has its value."""
    return {str(call.source): call for call in graph.calls()}


def with_weights_by_name(graph: Graph) -> dict[str, Call]:
    """The calls that a setting may be for, without the biases that share their names."""
    return {str(call.source): call for call in graph.calls() if call.op in (conv, matmul, take)}


def is_layer(call: Call) -> bool:
    is_product = call.op is conv or (call.op is matmul and call.args[1].rank == 2)
    return is_product and _are_weights(call.args[1], 2)


def is_table(call: Call) -> bool:
    """Whether it looks up embeddings."""
    if call.op is not take or call.attrs["axis"] or call.attrs.get("batch_axes"):
        return False
    return call.args[0].rank == 2 and _are_weights(call.args[0], _LEAST_TABLE_ELEMENTS)


def _are_weights(node: Node, least: int) -> bool:
    return isinstance(node, Constant) and node.dtype == "float32" and node.array.size >= least


def layers_of(graph: Graph) -> dict[str, Call]:
    return {str(call.source): call for call in graph.calls() if is_layer(call)}


def groups_of(layer: Call) -> int:
    return int(layer.attrs.get("groups", 1))


def array_of(constant: Node) -> Array:
    assert isinstance(constant, Constant)
    return constant.array


def weights_of(layer: Call) -> Array:
    return in_groups(array_of(layer.args[1]), layer)


def in_groups(weights: Array, layer: Call) -> Array:
    """From the shape of the layer's weights to (group, output, input, tap)."""
    moved = np.moveaxis(weights, weight_axes(layer), (0, 1))
    return moved.reshape(groups_of(layer), len(moved) // groups_of(layer), moved.shape[1], -1)


def as_weights(grouped: Array, layer: Call) -> Array:
    """The inverse of `in_groups`."""
    shape = np.moveaxis(array_of(layer.args[1]), weight_axes(layer), (0, 1)).shape
    return np.moveaxis(grouped.reshape(shape), (0, 1), weight_axes(layer))


def against_weights(values: Array, layer: Call) -> Array:
    """One value for each input channel, shaped to broadcast against the weights."""
    axes, groups = weight_axes(layer), groups_of(layer)
    rows = np.asarray(values, np.float32).reshape(groups, -1, *[1] * (layer.args[1].rank - 2))
    if groups > 1:
        rows = rows.repeat(layer.args[1].type.concrete_shape[axes[0]] // groups, 0)
    return np.moveaxis(rows, (0, 1), axes)
