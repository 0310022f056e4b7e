"""A model of the cycles that a tiled product takes. `benchmarks/gpu_rates.py` fits its rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright import arith
from tilewright.kernels.gpu.formats import FORMATS, QUAD
from tilewright.kernels.gpu.operands import Operands
from tilewright.kernels.gpu.product import Tiling
from tilewright.loop.stmt import WARP

# Of one processor.
_SCHEDULERS, _SHARED_WORDS, _REGISTERS, _MOST_THREADS = 4, 200 << 8, 1 << 16, 2048


class Rates(NamedTuple):
    """In cycles of one processor."""

    launch: float = 2500
    second_launch: float = 2500  # that adds the splits
    block: float = 2  # to start one, whichever processor it goes to
    first_wait: float = 600
    chunk_wait: float = 350
    barrier: float = 40
    multiply_add: float = 1  # of a warp, like the next five
    matrix_step: float = 8
    fragment: float = 1
    staged_word: float = 4
    gathered_word: float = 8
    window_word: float = 2
    lone_warp: float = 1.5  # how much slower it runs with none beside it
    plain_read: float = 2  # of shared memory, by a warp
    matrix_read: float = 4
    shared_write: float = 1 / 32  # of a word
    fetch: float = 1 / 10  # of a word
    short_run: float = 1  # as if each row of a chunk had so many more words
    all_fetch: float = 1 / 800  # of a word, by any processor
    result: float = 1 / 8
    sliced_result: float = 1 / 16
    store_turn: float = 200
    store_pass: float = 100
    part: float = 1 / 800
    part_wait: float = 30
    overlap: float = 3  # the order of the norm that joins the limits of a chunk


RATES = Rates()


@dataclass(frozen=True)
class Problem:
    """At typical sizes. `depth` counts elements."""

    batches: int
    rows: int
    columns: int
    depth: int
    is_gathered: bool
    has_window: bool

    @staticmethod
    def of(operands: Operands) -> "Problem":
        g = operands.geometry
        sizes = [max(arith.estimate(x), 1) for x in (g.batches, g.rows, g.columns, operands.depth)]
        is_gathered = not operands.is_left_deep or g.elements % QUAD != 0
        return Problem(sizes[0], sizes[1], sizes[2], sizes[3], is_gathered, g.elements != sizes[3])


class Shapes(NamedTuple):
    """Many tilings, with an array for each of their sizes."""

    terms: Any
    step_words: Any
    tensor_cores: Any
    rows: Any
    columns: Any
    down: Any
    across: Any
    words: Any
    slices: Any
    splits: Any
    threads: Any
    held_words: Any
    registers: Any
    shared_words: Any
    passes: Any

    @staticmethod
    def of(tilings: Sequence[Tiling]) -> "Shapes":
        def sizes(t: Tiling) -> list[int]:
            named = (getattr(t, name) for name in Shapes._fields[2:])
            return [FORMATS[t.format].terms, t.spread.unit.words, *named]

        return Shapes(*np.array(list(map(sizes, tilings)), float).T)

    def chunks(self, p: Problem) -> Any:
        return np.ceil(p.depth / (self.words * self.terms))

    def blocks(self, p: Problem) -> Any:
        return p.batches * np.ceil(p.rows / self.rows) * np.ceil(p.columns / self.columns)


def _chunk(p: Problem, t: Shapes, together: Any, everywhere: Any, r: Rates) -> tuple[Any, Any]:
    """The cycles to fetch a chunk and to multiply one, with so many blocks here and in all."""
    warps, steps = together * t.threads / WARP, t.words / (t.slices * t.step_words)
    reads = steps * (t.down * (1 + t.tensor_cores) + t.across)
    unit = np.where(t.tensor_cores, 2 * r.matrix_step, QUAD * r.multiply_add)
    left_word = p.is_gathered * r.gathered_word + p.has_window * r.window_word
    staging = t.held_words * (r.staged_word + left_word * t.rows / (t.rows + t.columns))
    one_warp = steps * t.down * t.across * unit + reads * r.fragment + staging
    issuing = one_warp * (np.ceil(warps / _SCHEDULERS) + r.lone_warp - 1)
    staged = (t.rows + t.columns) * t.words
    sharing = warps * reads * np.where(t.tensor_cores, r.matrix_read, r.plain_read)
    sharing += together * staged * r.shared_write
    fetching = np.maximum(together * r.fetch, everywhere * r.all_fetch)
    working = (issuing**r.overlap + sharing**r.overlap) ** (1 / r.overlap)
    return fetching * (staged + t.rows * r.short_run), working + r.barrier


def cycles(p: Problem, t: Shapes, processors: int, r: Rates) -> Any:
    blocks, steps = t.blocks(p) * t.splits, np.ceil(t.chunks(p) / t.splits)
    limits = _SHARED_WORDS // t.shared_words, _REGISTERS // (t.threads * t.registers)
    room = np.maximum(np.minimum(np.minimum(*limits), _MOST_THREADS // t.threads), 1)
    share = np.ceil(blocks / processors)
    waves = np.ceil(share / room)
    fetching, working = _chunk(p, t, together := share / waves, blocks / waves, r)
    # A block waits for its first chunk, and for each later one if it multiplies faster than that.
    step = ((fetching + r.chunk_wait) ** r.overlap + working**r.overlap) ** (1 / r.overlap)
    summing = r.first_wait + fetching + (steps - 1) * step + working
    results = t.rows * t.columns
    turns = t.passes * np.ceil(results / t.passes / (QUAD * t.threads))
    storing = together * results * (r.result + t.slices * r.sliced_result)
    storing += turns * r.store_turn + t.passes * r.store_pass
    parts = p.batches * p.rows * p.columns * (t.splits + 1)
    adding = (t.splits > 1) * (r.second_launch + parts * r.part + t.splits * r.part_wait)
    return r.launch + blocks * r.block + waves * (summing + storing) + adding
