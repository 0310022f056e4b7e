"""Notes what a profile shows of each kernel: its algorithm, its sources and its memory."""

from collections import defaultdict
from collections.abc import Sequence

from tilewright import arith
from tilewright.graph.ir import Node
from tilewright.graph.passes.fusion import Group
from tilewright.loop.stmt import Function
from tilewright.program.kernels import Kernel
from tilewright.program.storage import Arena, Storage
from tilewright.runtime.program import KernelNote


class NoteTaker:
    def __init__(self) -> None:
        self.notes: list[KernelNote] = []
        self.functions: list[Function] = []
        self._writers: dict[Node, list[int]] = defaultdict(list)

    def add(self, group: Group, kernel: Kernel, storage: Storage) -> None:
        function, results = kernel.function, list(group.results.values())
        after = sorted({k for x in group.arguments for k in self._writers[storage.owner(x)]})
        algorithm = ", ".join(dict.fromkeys(function.templates)) or "loops"
        nbytes = sum(arith.estimate(x.type.nbytes) for x in (*group.arguments, *results))
        for node in results:
            self._writers[storage.owner(node)].append(len(self.notes))
        self.notes.append(KernelNote(len(kernel.stages), algorithm, kernel.is_tuned, nbytes, after))
        self.functions.append(function)

    def add_arena(self, arena: Arena, firsts: Sequence[int]) -> None:
        """`firsts` has the number of the first note for each moment of the arena."""
        last_note, ends = len(self.notes) - 1, [*firsts[1:], len(self.notes), len(self.notes)]
        for offset, held in arena.blocks if self.notes else ():
            first = min([*firsts, last_note][held.first], last_note)
            sizes = map(arith.estimate, (offset, held.nbytes))
            block = [*sizes, max(ends[held.last] - 1, first)]
            self.notes[first] = self.notes[first]._replace(
                blocks=[*self.notes[first].blocks, block]
            )
