"""Describes a graph's inputs and outputs for its manifest."""

from collections import Counter

from tilewright import arith
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Node
from tilewright.graph.passes.partition import input_symbols
from tilewright.runtime.program import Manifest, StepInfo, TensorSpec


def interface_of(graph: Graph, steps: list[StepInfo]) -> Manifest:
    """Different symbols of one name get numbers."""
    symbols = input_symbols(graph)
    counts = Counter(symbol.name for symbol in symbols)
    named = {x: arith.Symbol(x.name + str(k) * (counts[x.name] > 1)) for k, x in enumerate(symbols)}

    def spec(name: str, node: Node) -> TensorSpec:
        shape = [
            int(n) if isinstance(n, int) else str(arith.substitute(n, named)) for n in node.shape
        ]
        return TensorSpec(name, node.dtype, tuple(shape))

    return Manifest(
        inputs=[spec(node.name, node) for node in graph.inputs],
        outputs=[spec(name, node) for name, node in graph.results.items()],
        steps=steps,
        symbols=[symbol.name for symbol in named.values()],
    )
