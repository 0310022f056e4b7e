"""Recognises activations that exporters spell out, and that are quicker whole."""

from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Node, is_call
from tilewright.ops.elementwise import multiply, sigmoid, silu


def recognise_activations(graph: Graph) -> Graph:
    def rule(call: Call, args: list[Node]) -> Node:
        for x, gate in (args, args[::-1]) if call.op is multiply else ():
            if is_call(gate, sigmoid) and gate.args[0] is x and x.dtype == "float32":
                return build.call(silu, x)
        return build.recall(call, args)

    return graph.rebuild(rule)
