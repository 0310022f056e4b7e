"""Interleaved timing, with answers checked."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.bench.peers import Feed, Runner, peer_runner
from tilewright.progress import Track, untracked
from tilewright.runtime.context import Array
from tilewright.runtime.model import Model
from tilewright.runtime.program import Program, typical_size

OURS = "tilewright"
TOLERANCE = 1e-4

_LEAST_PAIRS = 5
_ROUNDS = 10
_IDLE_PROBE_SECONDS, _MOST_IDLE_PROBES = 0.01, 100


@dataclass(frozen=True)
class Result:
    """The median time of a call, and how far the answer is from Tilewright's."""

    seconds: float
    difference: float


def random_feed(model: Model, seed: int = 0) -> dict[str, Array]:
    """Normal floats. Integers are 0 or 1, which suits indices and masks alike.

    Symbolic sizes take the values that the kernels were cut for.
    """
    rng, feed = np.random.default_rng(seed), {}
    sizes: dict[str, int] = {}
    for spec in model.inputs:
        shape = [
            n if isinstance(n, int) else sizes.setdefault(n, typical_size(axis, len(spec.shape)))
            for axis, n in enumerate(spec.shape)
        ]
        values = rng.standard_normal(shape) if "float" in spec.dtype else rng.random(shape) < 0.9
        feed[spec.name] = np.asarray(values, spec.dtype)
    return feed


def pooled_error(pairs: Iterable[tuple[Mapping[Any, Array], Mapping[Any, Array]]]) -> float:
    """The worst output's relative L2 error, over all pairs of expected and actual results.

    Infinity and NaN must match exactly.
    """
    sums: dict[Any, Any] = {}
    for expected, actual in pairs:
        for name, wanted in expected.items():
            theirs, ours = (np.asarray(x, np.float64) for x in (wanted, actual[name]))
            if ours.shape != theirs.shape:
                return math.inf
            is_finite = np.isfinite(theirs)
            if not np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True):
                return math.inf
            parts = (ours[is_finite] - theirs[is_finite], theirs[is_finite])
            sums[name] = sums.get(name, 0) + np.array([np.square(x).sum() for x in parts])
    errors = [math.sqrt(off / (size or 1)) for off, size in sums.values()]
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=0)


def relative_error(results: Sequence[Array], references: Sequence[Array]) -> float:
    """The same, for the outputs of one call."""
    pairs = zip(references, results, strict=True)
    return max((pooled_error([({0: wanted}, {0: ours})]) for wanted, ours in pairs), default=0)


def compare(
    model: Model,
    source: Path,
    peers: Sequence[str],
    feed: Feed,
    seconds: float,
    track: Track = untracked,
    variants: Mapping[str, Model] | None = None,
) -> dict[str, Result]:
    """Times `model`, its `variants` and each peer on the file `source`, for `seconds` each."""
    runners: dict[str, Runner] = {
        name: partial(_outputs, each, feed)
        for name, each in {OURS: model, **(variants or {})}.items()
    }
    ours = runners[OURS]()
    runners |= {name: peer_runner(name, source, feed, model.threads) for name in peers}
    differences = {name: relative_error(ours, run()) for name, run in runners.items()}
    times = interleaved(runners, seconds, track)
    return {name: Result(times[name], differences[name]) for name in runners}


def _outputs(model: Model, feed: Feed) -> list[Array]:
    return list(model.run(feed).values())


def interleaved(
    runners: Mapping[str, Callable[[], object]], seconds: float, track: Track = untracked
) -> dict[str, float]:
    """Median seconds a call. The runners take turns, so that drift in the machine hits them all."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in track(range(_ROUNDS), "Timing"):
        for name, run in runners.items():
            _wait_until_idle()
            _sample(run, seconds / _ROUNDS / 4)
            samples[name] += _sample(run, seconds / _ROUNDS)
    return {name: statistics.median(times) for name, times in samples.items()}


def in_turns(
    first: Program, second: Program, threads: int, by_steps: bool, seconds: float
) -> list[list[list[float]]]:
    """Pairs of times on made-up inputs: those of every step, or that of the whole call.

    Each program runs twice in a turn, and the first run only warms the caches.
    """
    models = [Model(program, threads) for program in (first, second)]
    feed, pairs = random_feed(models[0]), list[list[list[float]]]()

    def measure(model: Model) -> list[float]:
        if by_steps:
            return [taken for _, taken in model.time_steps(feed)]
        start = time.perf_counter()
        model.run(feed)
        return [time.perf_counter() - start]

    deadline = time.monotonic() + seconds
    while len(pairs) < _LEAST_PAIRS or time.monotonic() < deadline:
        order = 1 if len(pairs) % 2 else -1
        pairs.append([[measure(x), measure(x)][1] for x in models[::order]][::order])
    return pairs


def _sample(run: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        run()
        times.append(time.perf_counter() - start)
    return times


def _wait_until_idle() -> None:
    """An engine's threads spin for a while after a call, and would slow the next engine."""
    for _ in range(_MOST_IDLE_PROBES):
        before = time.process_time()
        time.sleep(_IDLE_PROBE_SECONDS)
        if time.process_time() - before < _IDLE_PROBE_SECONDS / 10:
            return
