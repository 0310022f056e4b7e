"""The tilings of a product that fit a GPU, and the choice among them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilewright.kernels.gpu.cycles import RATES, Problem, Shapes, cycles
from tilewright.kernels.gpu.multiplying import Spread
from tilewright.kernels.gpu.product import Tiling
from tilewright.target import Gpu

ROWS, COLUMNS = (8, 16, 32, 64, 128), (8, 16, 24, 32, 48, 64, 96, 128)
WORDS, SLICES, SPLITS = (8, 16, 32, 64, 128), (1, 2, 4, 8, 16), (1, 2, 3, 4, 6, 8, 12, 16)
# The units down and across that a thread keeps, or on tensor cores a warp.
UNIT_COUNTS = {
    False: ((2, 2), (2, 4), (4, 2), (4, 3), (4, 4), (4, 6), (8, 3), (8, 4), (4, 8), (8, 6), (8, 8)),
    True: ((1, 1), (1, 2), (1, 3), (1, 4), (2, 2), (2, 3), (2, 4), (2, 6), (4, 2), (4, 3), (4, 4)),
}
_THREADS, _MOST_HELD_WORDS, _MOST_REGISTERS = (64, 128, 256, 512), 40, 200
# With some to spare, since a tiling's count is only an estimate.
_BLOCK_REGISTERS = 50 << 10


def fits(t: Tiling, gpu: Gpu) -> bool:
    return (
        t.threads in _THREADS
        and t.threads <= gpu.most_threads
        and t.is_even
        and 4 * t.shared_words <= gpu.most_shared_bytes
        and t.held_words <= _MOST_HELD_WORDS
        and t.registers <= min(_MOST_REGISTERS, _BLOCK_REGISTERS // t.threads)
    )


@functools.cache
def tilings(gpu: Gpu, form: str, tensor_cores: bool) -> list[Tiling]:
    """Without splits."""
    units = UNIT_COUNTS[tensor_cores]
    spreads = (
        Spread(m, n, *x, tensor_cores) for m, n, x in itertools.product(ROWS, COLUMNS, units)
    )
    found = (
        Tiling(form, tensor_cores, s.rows, s.columns, s.down, s.across, words, slices)
        for s in spreads
        if s.is_even
        for slices in SLICES
        if s.threads * slices in _THREADS
        for words in WORDS
    )
    return [tiling for tiling in found if fits(tiling, gpu)]


@functools.cache
def _shapes(gpu: Gpu, form: str, tensor_cores: bool) -> Shapes:
    return Shapes.of(tilings(gpu, form, tensor_cores))


def ranked(p: Problem, gpu: Gpu, form: str, tensor_cores: bool) -> Iterator[Tiling]:
    """With their splits, from the one that should be fastest."""
    shapes, splits = _shapes(gpu, form, tensor_cores), np.array(SPLITS)[:, None]
    times = cycles(p, shapes._replace(splits=splits), gpu.processors, RATES)
    can_split = (shapes.blocks(p) < gpu.processors) & (splits <= shapes.chunks(p))
    times[(splits > 1) & ~can_split] = np.inf
    for at in np.argsort(times, None, "stable")[: np.isfinite(times).sum()]:
        cut, number = divmod(int(at), times.shape[1])
        yield replace(tilings(gpu, form, tensor_cores)[number], splits=SPLITS[cut])


@functools.lru_cache(maxsize=1024)
def best_tiling(p: Problem, gpu: Gpu, form: str, tensor_cores: bool) -> Tiling:
    return next(ranked(p, gpu, form, tensor_cores))
