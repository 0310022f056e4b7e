"""Chooses the range that a tensor's bytes cover. Each method gives the size at which to clip."""

from collections.abc import Callable

import numpy as np

from tilewright.compression.statistics import BINS, Statistics

_PERCENTILE = 99.99
_CANDIDATES = 64


def _range(found: Statistics, limit: float) -> tuple[float, float]:
    return max(float(found.least.min()), -limit), min(float(found.most.max()), limit)


def _percentile(found: Statistics) -> float:
    totals = np.cumsum(found.counts)
    return float(np.searchsorted(totals, totals[-1] * _PERCENTILE / 100) + 1) * found.reach / BINS


def _least(found: Statistics, cost: Callable[[int, float], float]) -> float:
    """`cost` takes the bins that are kept, and the bins in a step."""
    width = found.reach / BINS
    used = min(int(found.peaks.max() / width) + 1, BINS)

    def at(kept: int) -> float:
        low, high = _range(found, kept * width)
        return cost(kept, (high - low) / 255 / width)

    return min(np.linspace(used, used / 8, _CANDIDATES).astype(int).tolist(), key=at) * width  # type: ignore[no-any-return]


def _squared_error(found: Statistics) -> float:
    def cost(kept: int, step: float) -> float:
        clipped = found.counts[kept:] @ (np.arange(BINS - kept) + 0.5) ** 2
        return float(found.counts[:kept].sum() * step**2 / 12 + clipped)

    return _least(found, cost)


def _divergence(found: Statistics) -> float:
    """Between the clipped histogram, and what is left of it if each step's bins are levelled."""

    def cost(kept: int, step: float) -> float:
        inside, levels = found.counts[:kept], (np.arange(kept) / max(step, 1)).astype(int)
        clipped = inside + found.counts[kept:].sum() * (np.arange(kept) == kept - 1)
        is_used = clipped > 0
        levelled = np.bincount(levels, inside) / np.maximum(np.bincount(levels, is_used), 1)
        p, q = clipped[is_used], levelled[levels][is_used] + 1e-4
        return float(p @ np.log(p / p.sum() / (q / q.sum())))

    return _least(found, cost)


METHODS: dict[str, Callable[[Statistics], float]] = {
    "mse": _squared_error,
    "minmax": lambda found: found.reach,
    "percentile": _percentile,
    "kl": _divergence,
}


def choose_range(found: Statistics, method: str) -> tuple[float, float]:
    """It always includes 0."""
    return _range(found, METHODS[method](found) if found.counts.any() else found.reach)
