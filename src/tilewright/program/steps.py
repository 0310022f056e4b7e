"""Writes the steps of a graph into the table: kernels, measured sizes, branches and loops."""

from collections.abc import Mapping, Sequence
from functools import reduce

from tilewright import arith
from tilewright.arith import Index, Symbol
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Node
from tilewright.graph.passes.chains import join_chains
from tilewright.graph.passes.fusion import Group, fuse
from tilewright.graph.passes.joins import views_of
from tilewright.graph.passes.optimize import optimize
from tilewright.graph.regions import Branches, Loop
from tilewright.loop import expr as ex
from tilewright.loop.expr import Expr
from tilewright.ops.operator import MOST_ELEMENTS
from tilewright.program.kernels import Kernel, KernelMaker
from tilewright.program.notes import NoteTaker
from tilewright.program.storage import Arena, Launch, Storage
from tilewright.program.table import Label, Place, Table, address_of
from tilewright.program.weights import Weights
from tilewright.progress import Track, untracked
from tilewright.runtime.abi import Control, Frame
from tilewright.runtime.program import StepInfo


class StepWriter:
    def __init__(self, table: Table, maker: KernelMaker) -> None:
        self._table, self._maker = table, maker
        self.weights = Weights()
        self.steps: list[StepInfo] = []
        self.taker = NoteTaker()
        self.scratch_bytes: dict[Index, None] = {0: None}
        self.arena_bytes: Index = 0

    def write(
        self,
        graph: Graph,
        given: Mapping[Node, Place],
        is_main: bool = False,
        track: Track = untracked,
    ) -> list[Place]:
        """Returns where the results are. The caller checks the main graph's early requirements."""
        table, groups = self._table, join_chains(fuse(graph), graph.outputs.values())
        views = views_of(graph.calls())
        launches: list[Launch] = [
            (
                group,
                None
                if isinstance(group.sealed, Branches | Loop)
                else self._maker.kernel_for(group, views),
            )
            for group in track(
                [group for group in groups if group.has_kernel], "Scheduling kernels"
            )
        ]
        storage = Storage(graph, groups, views, launches, given, self.weights)
        arenas = storage.plan(table, Frame.ARENA if is_main else None)
        unread = {storage.owner(graph.outputs[name]): size for name, size in graph.measured.items()}
        unchecked = {
            x: m
            for x, m in graph.requirements.items()
            if not (is_main and table.is_early(x.leaves))
        }
        main_arena, first_notes = arenas.pop(None) if is_main else None, []
        self._make_ready(arenas.get(None), unchecked, set(unread.values()))
        for group, kernel in launches:
            first_notes.append(len(self.taker.notes))
            if kernel:
                self.taker.add(group, kernel, storage)
                self._launch(group, kernel, storage)
            else:
                self._region(group, storage)
            for node in [node for node in unread if node in group.calls]:
                self._read_size(unread[node], storage.place(node), node)
                arena = arenas.get(unread.pop(node))
                self._make_ready(arena, unchecked, set(unread.values()))
        if main_arena:
            self.arena_bytes = main_arena.nbytes
            self.taker.add_arena(main_arena, first_notes)
        return [storage.place(node) for node in graph.results.values()]

    def _read_size(self, size: Symbol, place: Place, node: Node) -> None:
        table = self._table
        word = table.symbol_words[size] = table.word()
        table.control(Control.COPY, address_of(word), place, 8)
        table.fail(f"{getattr(node, 'source', '')}: a size is negative", if_negative=Place(word))
        table.after_new_sizes()

    def _make_ready(
        self, arena: Arena | None, unchecked: dict[Expr, str], unread: set[Symbol]
    ) -> None:
        """Checks every requirement that can now be checked, and then allocates."""
        table = self._table
        for test in [test for test in unchecked if test.leaves.isdisjoint(unread)]:
            table.fail(unchecked.pop(test), if_negative=Place(table.word_of(test), -1))
        if arena is None or arena.nbytes == 0:
            return
        sizes = [
            [ex.cast(ex.index_value(n), "float64") for n in shape]
            for shape in sorted(arena.shapes, key=str)
            if shape
        ]
        is_sane = ex.all_of(reduce(Expr.__mul__, shape) < float(MOST_ELEMENTS) for shape in sizes)
        if is_sane is not ex.TRUE:
            table.fail("a tensor is too large", if_negative=Place(table.word_of(is_sane), -1))
        table.control(Control.GROW, address_of(arena.word), arena.nbytes, 0)

    def _launch(self, group: Group, kernel: Kernel, storage: Storage) -> None:
        table, places = self._table, storage.buffers(group, kernel)
        layers = list(dict.fromkeys(call.source for call in group.calls if call.source))
        types = [*(node.type for node in group.arguments[:1]), group.output.type]
        title = f"{kernel.function.name} {' -> '.join(map(str, types))}"
        for stage in kernel.stages:
            if table.is_early(arith.leaves(stage.scratch_bytes)):
                self.scratch_bytes[stage.scratch_bytes] = None
            else:
                table.control(Control.GROW_SCRATCH, stage.scratch_bytes)
            work = kernel.multiply_adds if stage is kernel.stages[-1] else 0
            self.steps.append(StepInfo(title, layers, work))
            table.launch(len(self.steps), kernel.code, stage, places, kernel.flushes_denormals)

    def _region(self, group: Group, storage: Storage) -> None:
        region, args = group.sealed, group.arguments
        places = [storage.place(node) for node in args]
        if isinstance(region, Branches):
            results = self._branches(region, places)
        else:
            assert isinstance(region, Loop)
            results = self._loop(region, args, places)
        storage.places |= {node: results[position] for position, node in group.results.items()}
        self._table.after_new_sizes()

    def _inner(self, graph: Graph, inputs: Sequence[Place]) -> list[Place]:
        self._table.after_new_sizes()
        return self.write(graph, dict(zip(graph.inputs, inputs, strict=True)))

    def _read_bool(self, word: int, place: Place) -> None:
        self._table.set(word, 0)
        self._table.control(Control.COPY, address_of(word), place, 1)

    def _branches(self, region: Branches, args: list[Place]) -> list[Place]:
        """Results stay in the memory of the branch that ran, and words point to them."""
        table, otherwise, end = self._table, Label(), Label()
        condition, pointers = table.word(), [table.word() for _ in region.graphs[0].results]
        self._read_bool(condition, args[0])
        table.jump(otherwise, if_negative=Place(condition, -1))
        split = 1 + len(region.graphs[0].inputs)
        for graph, inputs, following in zip(
            region.graphs, (args[1:split], args[split:]), (otherwise, end), strict=True
        ):
            for pointer, place in zip(pointers, self._inner(optimize(graph), inputs), strict=True):
                table.set(pointer, place)
            table.jump(end)
            table.mark(following)
        return list(map(Place, pointers))

    def _loop(self, region: Loop, args: list[Node], places: list[Place]) -> list[Place]:
        table, body, count = self._table, optimize(region.body), region.carried
        head, end = Label(), Label()
        trip, left, goes_on = table.word(), table.word(), table.word()
        results = list(body.results.values())
        carried = [table.heap() for _ in range(count)]
        stacks = [(table.heap(), table.word()) for _ in results[1 + count :]]
        table.symbol_words |= {symbol: table.word() for symbol in region.varying}

        def carry(condition: Place, nodes: Sequence[Node], sources: Sequence[Place]) -> None:
            self._read_bool(goes_on, condition)
            for heap, node, source in zip(carried, nodes, sources, strict=False):
                table.control(Control.GROW, address_of(heap), node.type.nbytes, 0)
                table.control(Control.COPY, Place(heap), source, node.type.nbytes)
            # One new size may be another's old one, so all are read before any is set.
            staged = {symbol: table.word() for symbol in region.varying}
            for symbol, (position, axis) in region.varying.items():
                table.set(staged[symbol], nodes[position].shape[axis])
            for symbol, word in staged.items():
                table.set(table.symbol_words[symbol], Place(word))

        for word in (trip, *(used for _, used in stacks)):
            table.set(word, 0)
        table.control(Control.COPY, address_of(left), places[0], 8)
        carry(places[1], args[2:], places[2:])
        table.jump(end, if_negative=Place(left))
        table.mark(head)
        table.jump(end, if_negative=Place(left, -1))
        table.jump(end, if_negative=Place(goes_on, -1))
        made = self._inner(body, [address_of(trip), *map(Place, carried), *places[2 + count :]])
        for (heap, used), node, source in zip(
            stacks, results[1 + count :], made[1 + count :], strict=True
        ):
            nbytes = node.type.nbytes
            table.control(Control.GROW, address_of(heap), Place(used, nbytes), Place(used))
            table.control(Control.COPY, (heap, used, 0), source, nbytes)
            table.set(used, Place(used, nbytes))
        carry(made[0], results[1:], made[1:])
        table.set(trip, Place(trip, 1))
        table.set(left, Place(left, -1))
        table.jump(head)
        table.mark(end)
        sizes = [address_of(table.symbol_words[symbol]) for symbol in region.varying]
        return [
            *map(Place, carried),
            *(Place(heap) for heap, _ in stacks),
            address_of(trip),
            *sizes,
        ]
