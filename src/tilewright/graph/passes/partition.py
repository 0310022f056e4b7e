"""Cuts a graph into parts that run one after another, each in one place."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from tilewright import arith
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Node, Var
from tilewright.graph.passes.outputs import with_own_outputs
from tilewright.ops.operator import Kind, TensorType
from tilewright.runtime.program import Link
from tilewright.traversal import post_order

Place = TypeVar("Place", bound=Hashable)


@dataclass(frozen=True)
class Part(Generic[Place]):
    place: Place
    graph: Graph
    link: Link


def input_symbols(graph: Graph) -> list[arith.Symbol]:
    return arith.symbols(leaf for x in graph.inputs for n in x.shape for leaf in arith.leaves(n))


def placed_calls(graph: Graph) -> list[Call]:
    """All but those on constants, such as narrow weights, of which each part takes its own copy."""
    calls, outputs = dict[Node, Call](), set(graph.outputs.values())
    for call in graph.calls():
        is_fed = any(isinstance(arg, Var) or arg in calls for arg in call.args)
        if is_fed or call in outputs or call.kind == Kind.SEALED:
            calls[call] = call
    return list(calls.values())


def late_calls(graph: Graph) -> list[Call]:
    """Those from the first size that is read from data. Only one part can know such a size."""
    calls, hidden = graph.calls(), {graph.outputs[name] for name in graph.measured}
    return calls[next((k for k, call in enumerate(calls) if call in hidden), len(calls)) :]


def runs(
    calls: Sequence[Call], place_of: Callable[[Call], Place]
) -> list[tuple[Place, list[Call]]]:
    """Each run takes every call of one place that can go ahead, so none waits for a later one."""
    users, waiting, inside = defaultdict(list), Counter[Call](), set(calls)
    ready: dict[Place, deque[Call]] = defaultdict(deque)
    for call in calls:
        for arg in _sources(call, inside):
            users[arg].append(call)
            waiting[call] += 1
        if not waiting[call]:
            ready[place_of(call)].append(call)
    found: list[tuple[Place, list[Call]]] = []
    while places := [place for place, queue in ready.items() if queue]:
        found.append((places[0], []))
        while ready[places[0]]:
            found[-1][1].append(call := ready[places[0]].popleft())
            waiting.subtract(users[call])
            for user in (user for user in users[call] if not waiting[user]):
                ready[place_of(user)].append(user)
    return found


def _sources(call: Call, placed: set[Call]) -> list[Call]:
    return [arg for arg in dict.fromkeys(call.args) if isinstance(arg, Call) and arg in placed]


def subgraph(
    calls: Sequence[Call], results: Sequence[Node], placed: set[Call]
) -> tuple[Graph, list[Node]]:
    """With it come the nodes that its inputs stand for."""
    inside, new = set(calls), dict[Node, Node]()

    def is_outside(node: Node) -> bool:
        return isinstance(node, Var) or (node in placed and node not in inside)

    for node in post_order(results, lambda node: () if is_outside(node) else node.args):
        if is_outside(node):
            new[node] = Var(f"input{len(new)}", node.type)
        elif isinstance(node, Call):
            new[node] = node.with_children([new.get(arg, arg) for arg in node.args])
    inputs = {old: var for old, var in new.items() if isinstance(var, Var)}
    outputs = {f"output{k}": new[node] for k, node in enumerate(results)}
    return Graph(tuple(inputs.values()), outputs), list(inputs)


def with_sizes(part: Graph, whole: Graph) -> Graph:
    """Adds an empty input for each symbolic size, which its other inputs may not show."""
    sizes = [
        Var(f"size{k}", TensorType((x, 0), "uint8")) for k, x in enumerate(input_symbols(whole))
    ]
    return replace(part, inputs=(*part.inputs, *sizes))


def partition(
    graph: Graph, place_of: Callable[[Call], Place], default: Place
) -> tuple[list[Part[Place]], list[int]]:
    """Gives the parts, and the numbers of the values that are the graph's results."""
    graph = with_own_outputs(graph)
    calls, symbols = placed_calls(graph), input_symbols(graph)
    placed = set(calls)
    late = placed.intersection(late_calls(graph))
    found = runs([call for call in calls if call not in late], place_of)
    if late:
        earlier = found.pop()[1] if found and found[-1][0] == default else []
        found.append((default, earlier + [call for call in calls if call in late]))
    home = {call: k for k, (_, run) in enumerate(found) for call in run}
    needed = {x for call in calls for x in _sources(call, placed) if home[x] != home[call]}
    needed.update(x for x in graph.results.values() if isinstance(x, Call))
    numbers: dict[object, int] = {x: k for k, x in enumerate([*graph.inputs, *symbols])}
    early = {x: text for x, text in graph.requirements.items() if x.leaves <= {*symbols}}
    parts = []
    for number, (place, run) in enumerate(found):
        measured = graph.measured if number == len(found) - 1 else {}
        results = [call for call in run if call in needed]
        own, inputs = subgraph(run, [graph.outputs[name] for name in measured] + results, placed)
        hidden = dict(zip(own.outputs, measured.values(), strict=False))
        own = replace(own, measured=hidden, requirements=graph.requirements if hidden else early)
        for result in results:
            numbers[result] = len(numbers)
        link = Link([numbers[x] for x in (*inputs, *symbols)], [numbers[x] for x in results])
        parts.append(Part(place, with_sizes(own, graph), link))
    return parts, [numbers[node] for node in graph.results.values()]
