"""Tries the winners in the real model, where their neighbours decide what is in which cache."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright import pipeline
from tilewright.bench.timing import in_turns
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.program.records import MARK, Records, workload_key
from tilewright.runtime.model import Model
from tilewright.runtime.program import Program
from tilewright.schedule import Trace
from tilewright.target import Target


@dataclass(frozen=True)
class Verdict:
    """`traces` are those in `program`, by workload. With none, it is the default's."""

    program: Program
    traces: Mapping[str, str]
    gain: float | None = None


# Times two programs, as `bench.timing.in_turns` does.
Comparer = Callable[[Program, Program, int, bool, float], list[list[list[float]]]]


def judge(
    graph: Graph,
    target: Target,
    default: Model,
    traces: Mapping[str, str],
    seconds: float,
    compare: Comparer = in_turns,
) -> Verdict:
    """Keeps the traces whose own steps win, and then only if the whole model does too."""

    def built(chosen: Mapping[str, str]) -> Program:
        known = {key: Trace.from_json(text) for key, text in chosen.items()}
        records = Records(lambda function: known.get(workload_key(function)))
        return pipeline.build(graph, target, choose=records)

    def spent(program: Program, times: Sequence[float], layers: set[tuple[str, ...]]) -> float:
        pairs = zip(program.manifest.steps, times, strict=True)
        return 1e-9 + sum(taken for step, taken in pairs if tuple(step.layers) in layers)

    usual = default.program
    if not traces:
        return Verdict(usual, {})
    tuned = built(traces)
    try:
        pairs = compare(usual, tuned, default.threads, True, seconds / 2)
    except Error:
        # The model refuses made-up inputs, so nothing can show that the tuned one is faster.
        return Verdict(usual, {})
    kept: dict[str, str] = {}
    for key, trace in traces.items():
        own = {tuple(x.layers) for x in tuned.manifest.steps if f"@{key[:MARK]} " in x.kernel}
        gains = [spent(usual, before, own) / spent(tuned, after, own) for before, after in pairs]
        kept |= {key: trace} if _wins(gains) else {}
    if not kept:
        return Verdict(usual, {})
    tuned = tuned if kept == traces else built(kept)
    pairs = compare(usual, tuned, default.threads, False, seconds / 2)
    gains = [before / after for (before,), (after,) in pairs]
    winner, chosen = (tuned, kept) if _wins(gains) else (usual, {})
    return Verdict(winner, chosen, statistics.median(gains))


def _wins(gains: Sequence[float]) -> bool:
    """By two standard deviations of the count that chance would give."""
    return sum(gain > 1 for gain in gains) - len(gains) / 2 >= math.sqrt(len(gains))
