"""Tries the winners in the real model, where their neighbours decide what is in which cache."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright import pipeline
from tilewright.bench.timing import random_feed
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.program.records import MARK, Records, workload_key
from tilewright.runtime.model import Model
from tilewright.runtime.program import Program
from tilewright.schedule import Trace
from tilewright.target import Target

Timing = TypeVar("Timing")

_LEAST_PAIRS = 5


@dataclass(frozen=True)
class Verdict:
    """`traces` are those in `program`, by workload. With none, it is the default's."""

    program: Program
    traces: Mapping[str, str]
    gain: float | None = None


def judge(
    graph: Graph, target: Target, default: Model, traces: Mapping[str, str], seconds: float
) -> Verdict:
    """Keeps the traces whose own steps win, and then only if the whole model does too."""

    def built(chosen: Mapping[str, str]) -> Model:
        known = {key: Trace.from_json(text) for key, text in chosen.items()}
        records = Records(lambda function: known.get(workload_key(function)))
        return Model(pipeline.build(graph, target, choose=records), default.threads)

    def by_layers(model: Model) -> Counter[tuple[str, ...]]:
        totals: Counter[tuple[str, ...]] = Counter()
        for step, taken in model.time_steps(feed):
            totals[tuple(step.layers)] += round(taken * 1e9)
        return totals

    def whole(model: Model) -> float:
        start = time.perf_counter()
        model.run(feed)
        return time.perf_counter() - start

    if not traces:
        return Verdict(default.program, {})
    feed, tuned = random_feed(default), built(traces)
    try:
        pairs = _in_turns(default, tuned, by_layers, seconds / 2)
    except Error:
        # The model refuses made-up inputs, so nothing can show that the tuned one is faster.
        return Verdict(default.program, {})
    kept: dict[str, str] = {}
    for key, trace in traces.items():
        steps = tuned.program.manifest.steps
        own = {tuple(step.layers) for step in steps if f"@{key[:MARK]} " in step.kernel}
        sums = [[1 + sum(side[layers] for layers in own) for side in pair] for pair in pairs]
        kept |= {key: trace} if _wins([usual / ours for usual, ours in sums]) else {}
    if not kept:
        return Verdict(default.program, {})
    tuned = tuned if kept == traces else built(kept)
    gains = [usual / ours for usual, ours in _in_turns(default, tuned, whole, seconds / 2)]
    winner, chosen = (tuned, kept) if _wins(gains) else (default, {})
    return Verdict(winner.program, chosen, statistics.median(gains))


def _in_turns(
    first: Model, second: Model, measure: Callable[[Model], Timing], seconds: float
) -> list[list[Timing]]:
    """Each runs twice in a turn, and the first run only warms the caches."""
    pairs: list[list[Timing]] = []
    deadline = time.monotonic() + seconds
    while len(pairs) < _LEAST_PAIRS or time.monotonic() < deadline:
        order = 1 if len(pairs) % 2 else -1
        pairs.append([[measure(x), measure(x)][1] for x in [first, second][::order]][::order])
    return pairs


def _wins(gains: Sequence[float]) -> bool:
    """By two standard deviations of the count that chance would give."""
    return sum(gain > 1 for gain in gains) - len(gains) / 2 >= math.sqrt(len(gains))
