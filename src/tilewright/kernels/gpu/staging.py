"""Tiles in shared memory, and how the threads of a block fill them by way of their registers."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.arith import Index
from tilewright.kernels.gpu.formats import QUAD, Format, as_type
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr

# With this many spare rows, the quads that a warp reads or writes at once lie in different banks.
_SPARE_ROWS = 2


def tile_words(rows: int, words: int) -> int:
    return (rows + _SPARE_ROWS) * words


@dataclass(frozen=True)
class Tile:
    """Rows of words, stored quad by quad from `start`."""

    memory: Buffer
    start: Index
    rows: int
    words: int

    def at(self, row: Index, word: Index) -> Expr:
        quad = word // QUAD * (self.rows + _SPARE_ROWS) + row
        return self.memory[self.start + quad * QUAD + word % QUAD]


def shared_tile(b: Builder, name: str, rows: int, words: int) -> Tile:
    return Tile(b.allocate(name, [tile_words(rows, words)], "int32", "shared"), 0, rows, words)


class Loader:
    """`read(row, k, guard)` gives an element. If `is_deep`, those along `k` are neighbours.

    Whatever is computed between `fetch` and `put` hides the wait for global memory.
    """

    def __init__(
        self,
        b: Builder,
        threads: tuple[Index, int],
        shape: tuple[int, int],
        form: Format,
        read: Callable[[Index, Index, Expr], Expr],
        is_deep: bool,
        is_rounded: bool = False,
    ) -> None:
        self._b, self._form, self._read, self._is_rounded = b, form, read, is_rounded
        (self._thread, self._threads), (self._rows, words) = threads, shape
        self._count = self._rows * words // QUAD
        # So many threads share a run of quads, which fills two sectors of global memory.
        self._run = min(words // QUAD, 4) if is_deep else 1
        self._turns = -(-self._count // self._threads)
        self._held = b.allocate("held", [self._turns, QUAD], "int32", "register")

    def _place(self, turn: Index) -> tuple[Index, Index, Expr]:
        item = turn * self._threads + self._thread
        row, run = item // self._run % self._rows, item // (self._run * self._rows)
        return row, (run * self._run + item % self._run) * QUAD, ex.below(item, self._count)

    def fetch(self, top: Index, first: Index) -> None:
        """The tile that starts at the row `top` and the word `first`."""
        b, terms = self._b, self._form.terms
        with b.unrolled("turn", self._turns) as turn:
            row, word, is_real = self._place(turn)
            parts = b.register("parts", QUAD * terms, self._read(0, 0, ex.TRUE).dtype)
            with b.lanes(QUAD * terms) as lane:
                b.store(
                    parts, [lane], self._read(top + row, (first + word) * terms + lane, is_real)
                )
            with b.unrolled("word", QUAD) as k:
                joined = self._form.word([parts[k * terms + term] for term in range(terms)])
                b.store(self._held, [turn, k], joined)

    def put(self, tile: Tile) -> None:
        b = self._b
        with b.unrolled("turn", self._turns) as turn:
            row, word, is_real = self._place(turn)
            with b.when(is_real), b.lanes(QUAD) as lane:
                value = self._held[turn, lane]
                if self._form.name == "tfloat32" and not self._is_rounded:
                    value = self._form.word([self._form.rounded(as_type(value, "float32"))])
                b.assign(tile.at(row, word + lane), value)
