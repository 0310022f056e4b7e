"""The tilings of a product that fit a GPU, and a model of the cycles that each would take.

The rates are rough ones for recent NVIDIA cards. They have not been fitted to measurements.
"""

import functools
import itertools
from dataclasses import dataclass, replace

from tilewright import arith
from tilewright.kernels.gpu.formats import FORMATS, QUAD
from tilewright.kernels.gpu.operands import Operands
from tilewright.kernels.gpu.product import Tiling
from tilewright.loop.stmt import WARP
from tilewright.target import Gpu

SIDES, WORDS, SLICES = (8, 16, 32, 64, 128), (8, 16, 32, 64, 128), (1, 2, 4, 8, 16)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
# The units down and across that a thread keeps, or on tensor cores a warp.
UNIT_COUNTS = {
    False: ((2, 2), (2, 4), (4, 2), (4, 4), (8, 4), (4, 8), (8, 8)),
    True: ((1, 1), (1, 2), (1, 4), (2, 2), (2, 4), (4, 2), (4, 4)),
}
_THREADS, _MOST_HELD_WORDS, _MOST_REGISTERS = (64, 128, 256), 40, 200
# In cycles: waits for global memory and for the L2 cache, a launch inside a graph, and a barrier.
_LATENCY, _L2_LATENCY, LAUNCH, _BARRIER = 600, 350, 4000, 40
# Of one processor.
_L2_BYTES_PER_CYCLE, _SHARED_BYTES, _REGISTERS, _MOST_THREADS = 32, 100 << 10, 1 << 16, 1536


@dataclass(frozen=True)
class Problem:
    """At typical sizes. `depth` counts elements."""

    batches: int
    rows: int
    columns: int
    depth: int
    is_gathered: bool

    @staticmethod
    def of(operands: Operands) -> "Problem":
        g = operands.geometry
        sizes = [max(arith.estimate(x), 1) for x in (g.batches, g.rows, g.columns, operands.depth)]
        is_gathered = not operands.is_left_deep or g.elements % QUAD != 0
        return Problem(sizes[0], sizes[1], sizes[2], sizes[3], is_gathered)


def _held_words(t: Tiling) -> int:
    return sum(-(-side * t.words // (QUAD * t.threads)) * QUAD for side in (t.rows, t.columns))


def _registers(t: Tiling) -> int:
    fragments = QUAD * (t.down * (1 + t.tensor_cores) + t.across)
    return t.down * t.across * t.spread.unit.sums + fragments + 2 * _held_words(t) + 24


def fits(t: Tiling, gpu: Gpu) -> bool:
    return (
        t.is_even
        and t.threads in _THREADS
        and 4 * t.shared_words <= gpu.most_shared_bytes
        and _held_words(t) <= _MOST_HELD_WORDS
        and _registers(t) <= _MOST_REGISTERS
    )


@functools.cache
def tilings(gpu: Gpu, form: str, tensor_cores: bool) -> list[Tiling]:
    """Without splits."""
    shapes = itertools.product(SIDES, SIDES, UNIT_COUNTS[tensor_cores], WORDS, SLICES)
    found = (
        Tiling(form, tensor_cores, m, n, *units, k, slices) for m, n, units, k, slices in shapes
    )
    return [tiling for tiling in found if fits(tiling, gpu)]


def chunks(p: Problem, t: Tiling) -> int:
    return -(-p.depth // (t.words * FORMATS[t.format].terms))


def _blocks(p: Problem, t: Tiling) -> int:
    return p.batches * -(-p.rows // t.rows) * -(-p.columns // t.columns)


@functools.cache
def _chunk_costs(t: Tiling, is_gathered: bool) -> tuple[float, float, int]:
    """A chunk's cycles of a whole processor and of one warp, and the blocks that one can hold."""
    warps, steps = t.threads // WARP, t.words // (t.slices * t.spread.unit.words)
    if t.tensor_cores:
        products, reads = 2 * t.down * t.across, 2 * t.down + t.across
        arithmetic, reading = 2.0 * products, 4.0 * reads
    else:
        products, reads = QUAD * t.down * t.across, t.down + t.across
        arithmetic, reading = products / 4, 2.0 * reads
    staged = (t.rows + t.columns) * t.words
    staging = _held_words(t) * (12 if is_gathered else 4) + 16
    instructions = steps * (products + reads) + staging
    busy = max(
        warps * max(steps * arithmetic, instructions / 4),
        warps * steps * reading + staged / WARP,
        4 * staged / _L2_BYTES_PER_CYCLE,
    )
    alone = 1.5 * max(instructions, 4 * steps * arithmetic)
    limits = _SHARED_BYTES // (4 * t.shared_words), _REGISTERS // (t.threads * _registers(t))
    return busy, alone, max(min(*limits, _MOST_THREADS // t.threads), 1)


def cycles(p: Problem, t: Tiling, gpu: Gpu) -> float:
    return _cycles(p, replace(t, splits=1, pack=False), t.splits, gpu)


def _cycles(p: Problem, t: Tiling, splits: int, gpu: Gpu) -> float:
    busy, alone, room = _chunk_costs(t, p.is_gathered)
    share = -(-_blocks(p, t) * splits // gpu.processors)
    waves, steps = -(-share // room), -(-chunks(p, t) // splits)
    together = share / waves
    step = max(together * busy, alone) + _BARRIER
    # A block waits for its first chunk, and for each later one if it multiplies faster than that.
    time = _LATENCY + together * 4 * (t.rows + t.columns) * t.words / _L2_BYTES_PER_CYCLE
    time += (steps - 1) * max(step, _L2_LATENCY + 0.1 * step) + step
    results = t.rows * t.columns
    storing = together * results * (t.slices / 16 + 4 / _L2_BYTES_PER_CYCLE)
    turns = -(-results // (QUAD * t.threads))
    time = LAUNCH + waves * (time + storing + _LATENCY * (1 + turns / 2))
    if splits > 1:
        parts = 4 * p.batches * p.rows * p.columns * (splits + 1)
        time += LAUNCH + parts / (_L2_BYTES_PER_CYCLE * gpu.processors)
    return time


@functools.lru_cache(maxsize=1024)
def best_tiling(p: Problem, gpu: Gpu, form: str, tensor_cores: bool) -> Tiling:
    options = [
        (t, splits)
        for t in tilings(gpu, form, tensor_cores)
        for splits in (SPLITS if _blocks(p, t) < gpu.processors else SPLITS[:1])
        if splits <= chunks(p, t)
    ]
    tiling, splits = min(options, key=lambda option: _cycles(p, option[0], option[1], gpu))
    return replace(tiling, splits=splits)
