"""Groups calls into kernels, in two stages.

The first is the classic one: a call joins its post-dominator, with everything between them.
The second attaches leftover groups to heavy operators, as what they load and what they store.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Node, is_call
from tilewright.graph.kernel import SealedOutput, is_number, outside_inputs
from tilewright.ops.movement import join, reshape
from tilewright.ops.operator import Kind

MOST_CALLS = 256

Member = TypeVar("Member", bound=Node)


@dataclass(frozen=True, eq=False)
class Group:
    """Calls in execution order, of which only the last one's result is used outside.

    Or else the results of one sealed kernel or region.
    """

    calls: tuple[Call, ...]

    @property
    def output(self) -> Call:
        return self.calls[-1]

    @property
    def sealed(self) -> object:
        op = self.output.op
        return op.whole if isinstance(op, SealedOutput) else None

    @property
    def arguments(self) -> list[Node]:
        if self.sealed:
            return list(self.output.args)
        return [node for node in outside_inputs(self.calls) if not is_number(node)]

    @property
    def results(self) -> dict[int, Call]:
        """By their position among the kernel's outputs."""
        return {call.op.position: call for call in self.calls} if self.sealed else {0: self.output}

    @property
    def is_reshape(self) -> bool:
        return all(call.op is reshape for call in self.calls)

    @property
    def has_kernel(self) -> bool:
        return not self.is_reshape and self.output.op is not join


def fuse(graph: Graph) -> list[Group]:
    partition = _Partition(graph.calls(), graph.outputs.values(), MOST_CALLS)
    partition.join_post_dominators()
    partition.attach_to_heavy_operators()
    kernels: dict[object, list[Call]] = {}
    for calls in partition.groups():
        sealed = Group(tuple(calls)).sealed
        kernels.setdefault((sealed, calls[0].args) if sealed else calls[0], []).extend(calls)
    return [Group(tuple(calls)) for calls in kernels.values()]


def classic_groups(nodes: list[Node], most_calls: int) -> list[list[Node]]:
    """The first stage alone, for `nodes` in execution order. The last is the output."""
    partition = _Partition(nodes, nodes[-1:], most_calls)
    partition.join_post_dominators()
    return partition.groups()


class _Partition(Generic[Member]):
    """A union-find over nodes, in which the root of a group is its output."""

    def __init__(self, calls: list[Member], outputs: Iterable[Node], most_calls: int) -> None:
        self._calls, self._outputs, self._most_calls = calls, set(outputs), most_calls
        self._users: dict[Node, list[Member]] = defaultdict(list)
        for call in self._calls:
            for arg in dict.fromkeys(call.children):
                self._users[arg].append(call)
        self._parent = {call: call for call in self._calls}
        self._kind = {call: call.kind for call in self._calls}
        self._size = dict.fromkeys(self._calls, 1)

    def groups(self) -> list[list[Member]]:
        members: dict[Member, list[Member]] = defaultdict(list)
        for call in self._calls:
            members[self._root(call)].append(call)
        return [members[call] for call in self._calls if self._root(call) is call]

    def _root(self, call: Member) -> Member:
        while self._parent[call] is not call:
            self._parent[call] = self._parent[self._parent[call]]
            call = self._parent[call]
        return call

    def _merge(self, calls: list[Member], sink: Member) -> None:
        target = self._root(sink)
        roots = {self._root(call) for call in calls} - {target}
        if self._size[target] + sum(self._size[root] for root in roots) <= self._most_calls:
            for root in roots:
                self._parent[root] = target
                self._size[target] += self._size[root]
                if self._kind[root] != Kind.TUPLE:
                    self._kind[target] = max(self._kind[target], self._kind[root])

    def _post_dominators(self) -> dict[Member, tuple[Member, Kind]]:
        """Each call's immediate post-dominator, and the least fusable edge on the way to it."""
        found: dict[Member, tuple[Member, Kind]] = {}
        depth: dict[Member, int] = {}
        for call in reversed(self._calls):
            users = [] if call in self._outputs else self._users[call]
            kind = max((_edge_kind(call, user) for user in users), default=Kind.OPAQUE)
            meeting = users[0] if users else None
            for other in users[1:]:
                while meeting is not None and meeting is not other:
                    if depth[meeting] < depth[other]:
                        meeting, other = other, meeting
                    meeting, step = found.get(meeting, (None, Kind.OPAQUE))
                    kind = max(kind, step)
            depth[call] = 0 if meeting is None else depth[meeting] + 1
            if meeting is not None:
                found[call] = meeting, kind
        return found

    def _between(self, source: Member, sink: Member, highest: Kind) -> list[Member] | None:
        """The calls from `source` up to `sink`, unless they are too many or one is too heavy."""
        found = [source]
        for call in found:
            for user in self._users[call]:
                if user is not sink and user not in found:
                    if self._kind[self._root(user)] > highest or len(found) >= self._most_calls:
                        return None
                    found.append(user)
        return found

    def join_post_dominators(self) -> None:
        dominators = self._post_dominators()
        # The last sweep lets the fields of a tuple join it, once it has joined its consumer.
        for is_injective_sweep in (False, True, True):
            for call in self._calls:
                if call not in dominators or self._root(call) is not call:
                    continue
                (sink, edge), kind = dominators[call], self._kind[call]
                if kind == Kind.ANCHOR and edge == Kind.ELEMENTWISE and not is_injective_sweep:
                    on_path = at_sink = Kind.BROADCAST
                elif kind <= Kind.BROADCAST and edge <= Kind.REDUCTION:
                    on_path, at_sink = Kind.INJECTIVE, Kind.ANCHOR
                elif kind in (Kind.INJECTIVE, Kind.TUPLE) and is_injective_sweep:
                    on_path = at_sink = Kind.INJECTIVE
                else:
                    continue
                if self._kind[self._root(sink)] <= at_sink:
                    self._merge(self._between(call, sink, on_path) or [], sink)

    def attach_to_heavy_operators(self) -> None:
        aliases = {g[-1] for g in self.groups() if all(is_call(call, reshape) for call in g)}
        for call in self._calls:
            if self._root(call) is not call or call in self._outputs or call in aliases:
                continue
            users = self._users[call]
            sink = self._root(users[0])
            if (
                sink in aliases
                or sink.kind == Kind.SEALED
                or any(self._root(user) is not sink for user in users)
            ):
                continue
            kind = self._kind[call]
            is_loaded = kind <= Kind.INJECTIVE and all(u.kind >= Kind.REDUCTION for u in users)
            is_stored = kind in (Kind.REDUCTION, Kind.OPAQUE) and sink.shape == call.shape
            if is_loaded or (is_stored and self._kind[sink] <= Kind.BROADCAST):
                self._merge([call], sink)


def _edge_kind(producer: Node, user: Node) -> Kind:
    if user.kind == Kind.BROADCAST and producer.shape == user.shape:
        return Kind.ELEMENTWISE
    return Kind.INJECTIVE if user.kind == Kind.TUPLE else user.kind
