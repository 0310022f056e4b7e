"""Limits on what a small file can ask of the importer."""

from collections.abc import Iterable, Mapping, Sequence

from onnx import FunctionProto, NodeProto

from tilewright.errors import Error
from tilewright.graph.ir import Constant, Node

MOST_NESTING, MOST_NODES, MOST_ITEMS = 64, 1_000_000, 1 << 16
# Folding may make so many elements, and so many more for each that the file holds.
_FREE_ELEMENTS, _ELEMENTS_FOR_EACH = 1 << 26, 32

FunctionKey = tuple[str, str, str]


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise Error(f"functions and branches are nested more than {MOST_NESTING} deep")


def check_nodes(nodes: Sequence[NodeProto], functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Functions that each call the next twice would make a few lines into billions."""
    counts: dict[FunctionKey, int] = {}

    def count(nodes: Sequence[NodeProto], depth: int) -> int:
        if nodes:
            check_nesting(depth)
        total = len(nodes)
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in counts:
                    counts[key] = count(functions[key].node, depth + 1)
                total += counts[key]
            total += sum(count(x.g.node, depth + 1) for x in node.attribute if x.HasField("g"))
        return total

    if count(nodes, 0) > MOST_NODES:
        raise Error(f"the model has over {MOST_NODES:,} nodes, with its functions written out")


class ConstantBudget:
    """Each fold may double a constant, so a chain of them needs a limit as a whole."""

    def __init__(self) -> None:
        self._made = 0

    def spend(self, results: Iterable[Node], inputs: Iterable[Node | None], stored: int) -> None:
        """`stored` is how many elements have been read from the file."""
        new = set(results) - set(inputs)
        self._made += sum(x.array.size for x in new if isinstance(x, Constant))
        if self._made > (most := _FREE_ELEMENTS + _ELEMENTS_FOR_EACH * stored):
            raise Error(f"the constants that the model computes pass {most:,} elements")
