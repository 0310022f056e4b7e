"""Decides where the tensors of one graph live.

Tensors share an arena if their sizes become known at the same moment: before the graph runs, or
when one of its measured sizes is read.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright import arith
from tilewright.arith import Index, Symbol
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Constant, Node
from tilewright.graph.passes.fusion import Group
from tilewright.graph.passes.joins import View
from tilewright.graph.passes.memory import Lifetime, plan_arena
from tilewright.graph.textures import image_size, is_texture
from tilewright.loop import primitives
from tilewright.loop.expr import Buffer
from tilewright.ops.operator import Shape
from tilewright.program.kernels import Kernel
from tilewright.program.table import Place, Table
from tilewright.program.weights import Weights

# A group, with its kernel unless it is a region.
Launch = tuple[Group, Kernel | None]


@dataclass(frozen=True)
class Arena:
    word: int
    nbytes: Index
    shapes: frozenset[Shape]
    blocks: Sequence[tuple[Index, Lifetime]]


class Storage:
    """`given` places the inputs, and any outputs that the caller has memory for.

    `first_arena` is the word of the arena for sizes that are known at the start, if there is one.
    """

    def __init__(
        self,
        graph: Graph,
        groups: Sequence[Group],
        views: Mapping[Node, View],
        launches: Sequence[Launch],
        given: Mapping[Node, Place],
        weights: Weights,
    ) -> None:
        self._graph, self._launches, self._weights = graph, launches, weights
        self._views = views
        self._alias: dict[Node, Node] = {part: view.whole for part, view in views.items()}
        for group in groups:
            if group.is_reshape:
                self._alias[group.output] = self.owner(group.calls[0].args[0])
        self._from_regions = {
            x for group, kernel in launches if kernel is None for x in group.calls
        }
        owned = {self.owner(node): place for node, place in given.items()}
        self.places: dict[object, Place] = {
            x: p for x, p in owned.items() if x not in self._from_regions
        }

    def owner(self, node: Node) -> Node:
        return self._alias.get(node, node)

    def place(self, node: Node) -> Place:
        owner = self.owner(node)
        if isinstance(owner, Constant):
            return self._weights.plain(owner)
        place = self.places[owner]
        if view := self._views.get(node):
            start = arith.ravel(view.corner, owner.shape) * primitives.itemsize(node.dtype)
            return Place(place.base, place.offset + start)
        return place

    def _bound(self, group: Group, kernel: Kernel) -> dict[Buffer, Node]:
        function = kernel.function
        nodes = (x if x in self._views else self.owner(x) for x in group.arguments)
        bound = dict(zip(function.inputs, nodes, strict=True))
        return bound | {function.outputs[position]: x for position, x in group.results.items()}

    def buffers(self, group: Group, kernel: Kernel) -> dict[Buffer, Place]:
        bound, packed = self._bound(group, kernel), kernel.function.packed
        return {
            buffer: self._weights.packed(packed[buffer], bound)
            if buffer in packed
            else self.place(bound[buffer])
            if buffer in bound
            else self.places[buffer, group]
            for buffer in _global_buffers(kernel)
        }

    def _uses(self) -> Iterator[tuple[int, object, Node | Buffer]]:
        """When each tensor is used, what identifies it, and what gives its shape."""
        for moment, (group, kernel) in enumerate(self._launches):
            nodes = map(self.owner, [*group.arguments, *group.results.values()])
            yield from ((moment, node, node) for node in nodes)
            if kernel:
                outside = {*self._bound(group, kernel), *kernel.function.packed}
                yield from (
                    (moment, (x, group), x) for x in _global_buffers(kernel) if x not in outside
                )
        for node in map(self.owner, self._graph.outputs.values()):
            yield len(self._launches), node, node

    def _place_textures(self, table: Table) -> None:
        """Those of equal sizes share an image, if their lifetimes do not overlap."""
        spans: dict[Node, list[int]] = defaultdict(list)
        for moment, _, tensor in self._uses():
            if isinstance(tensor, Node) and is_texture(tensor):
                spans[tensor].append(moment)
        busy_until: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        for node, moments in spans.items():
            images = busy_until[image_size(node)]
            free = (word for word, last in images.items() if last < moments[0])
            word = next(free, None) or table.image(*image_size(node))
            images[word], self.places[node] = moments[-1], Place(word)

    def plan(self, table: Table, first_arena: int | None) -> dict[Symbol | None, Arena]:
        """Places every other tensor, and gives the arenas by the size that they wait for."""
        latest_first = list(self._graph.measured.values())[::-1]
        lifetimes: dict[Symbol | None, dict[object, Lifetime]] = defaultdict(dict, {None: {}})
        shapes: dict[Symbol | None, set[Shape]] = defaultdict(set)
        self._place_textures(table)
        for moment, key, tensor in self._uses():
            if key in self.places or key in self._from_regions or isinstance(key, Constant):
                continue
            nbytes = tensor.nbytes if isinstance(tensor, Buffer) else tensor.type.nbytes
            awaited = next((x for x in latest_first if arith.depends_on(nbytes, x)), None)
            known = lifetimes[awaited].get(key, Lifetime(nbytes, moment, moment))
            lifetimes[awaited][key] = replace(known, last=moment)
            shapes[awaited].add(tensor.shape)
        arenas = {}
        for awaited, held in lifetimes.items():
            word = first_arena if awaited is None and first_arena else table.heap()
            offsets, nbytes = plan_arena(list(held.values()))
            self.places |= {key: Place(word, at) for key, at in zip(held, offsets, strict=True)}
            blocks = list(zip(offsets, held.values(), strict=True))
            arenas[awaited] = Arena(word, nbytes, frozenset(shapes[awaited]), blocks)
        return arenas


def _global_buffers(kernel: Kernel) -> list[Buffer]:
    return list(dict.fromkeys(buffer for stage in kernel.stages for buffer in stage.buffers))
