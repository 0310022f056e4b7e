"""Turns concatenations into joins, whose parts are written straight into their places."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright import arith
from tilewright.arith import Index
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Node, is_call
from tilewright.ops.elementwise import POINTWISE, copy
from tilewright.ops.movement import concatenate, join, reshape
from tilewright.ops.operator import Kind, with_item

_LEAST_ELEMENTS = 1024


@dataclass(frozen=True)
class View:
    """A tensor that lies inside `whole`, from `corner` on."""

    whole: Node
    corner: tuple[Index, ...]


def views_of(calls: Iterable[Call]) -> dict[Node, View]:
    """Where the parts of the joins among `calls` lie. The calls are in execution order."""
    views: dict[Node, View] = {}
    for call in reversed([call for call in calls if call.op is join]):
        outer, axis = views.get(call) or View(call, (0,) * call.rank), call.attrs["axis"]
        start = outer.corner[axis]
        for part in call.args:
            views[part] = View(outer.whole, with_item(outer.corner, axis, start))
            start += part.shape[axis]
    return views


def join_in_place(graph: Graph) -> Graph:
    calls = graph.calls()
    # These must be dense arrays of their own, or else already lie in a join.
    taken: set[Node] = set()
    dense = {arg for x in calls if x.op is reshape or x.kind == Kind.SEALED for arg in x.args}
    dense.update(graph.outputs.values())
    heavy: set[Node] = set()
    joins: dict[tuple[int, tuple[Node, ...]], Node] = {}

    def is_free(part: Node) -> bool:
        is_kernel = isinstance(part, Call) and part.op is not reshape and part.kind != Kind.SEALED
        return (is_kernel or is_call(part, join)) and part not in taken

    def joined(parts: Sequence[Node], axis: int) -> Node | None:
        # A dense block concatenates the same tensors again and again, each time with one more.
        earlier = joins.get((axis, tuple(parts[:-1])))
        if earlier is not None and is_free(earlier):
            parts = [earlier, parts[-1]]
        saved = sum(part.type.size for part in set(parts) if is_free(part) and part in heavy)
        total = arith.estimate(sum(part.type.size for part in parts))
        if 2 * arith.estimate(saved) < total or total < _LEAST_ELEMENTS:
            return None
        placed = []
        for part in parts:
            placed.append(part if is_free(part) else Call(copy, [part]))
            taken.add(placed[-1])
        return Call(join, placed, {"axis": axis})

    def rule(call: Call, args: list[Node]) -> Node:
        result = None
        # A size that comes from data may not yet be known when the first part is written.
        is_known = not graph.measured or isinstance(call.type.size, int)
        if call.op is concatenate and is_known and all(arg.type.size != 0 for arg in args):
            if result := joined(args, call.attrs["axis"]):
                joins[call.attrs["axis"], tuple(args)] = result
        result = result or build.recall(call, args)
        follows = call.op in POINTWISE and any(x in heavy and x.shape == call.shape for x in args)
        if follows or call.kind >= Kind.REDUCTION or is_call(result, join):
            heavy.add(result)
        if call in dense:
            taken.add(result)
        return result

    return graph.rebuild(rule)
