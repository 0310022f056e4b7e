"""The weights that distilling may change, by names that stay the same from run to run."""

from collections.abc import Mapping

from tilewright.compression.layers import is_layer
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import channel_axis
from tilewright.ops.elementwise import add


def trainable(graph: Graph) -> dict[str, Constant]:
    """The weights and biases of layers."""
    found: dict[Constant, str] = {}
    owners: dict[Node, tuple[Call, int]] = {}
    for call in graph.calls():
        if is_layer(call) and isinstance(weights := call.args[1], Constant):
            found.setdefault(weights, f"weights of {call.source}")
            owners[call] = call, 1
        for x, bias in (call.args, call.args[::-1]) if call.op is add else ():
            if x in owners and isinstance(bias, Constant) and x.type == call.type:
                layer, count = owners[x]
                if bias.array.size == call.shape[channel_axis(layer)] and bias.rank:
                    found.setdefault(bias, f"bias {count} of {layer.source}")
                    owners[call] = layer, count + 1
    return {name: constant for constant, name in found.items()}


def with_weights(graph: Graph, weights: Mapping[str, Node]) -> Graph:
    new: dict[Node, Node] = {old: weights[name] for name, old in trainable(graph).items()}
    return graph.rebuild(lambda call, args: build.recall(call, [new.get(x, x) for x in args]))
