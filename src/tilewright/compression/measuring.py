"""Compiles graphs for this machine, and measures their error and their time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright import pipeline
from tilewright.bench import timing
from tilewright.compression.samples import Feed, Samples, Spool
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.ir import Node
from tilewright.graph.passes.optimize import optimize
from tilewright.runtime.model import Model
from tilewright.target import Target

# Takes the original's result and the compressed model's, for one sample.
Metric = Callable[[Any, Any], float]


def build(graph: Graph, target: Target, tensors: Mapping[str, Node] | None = None) -> Model:
    """With `tensors`, the model gives those in place of its outputs."""
    if tensors is not None:
        credit(tensors.values(), "probe")
        hidden = {name: graph.outputs[name] for name in graph.measured}
        graph = replace(graph, outputs=hidden | dict(tensors))
    return Model(pipeline.build(optimize(graph), target), target.threads)


def pooled_error(pairs: Iterable[tuple[Feed, Feed]]) -> float:
    """The worst output's relative L2 error, over all pairs of expected and actual results."""
    sums: dict[str, Any] = {}
    for expected, actual in pairs:
        for name, wanted in expected.items():
            if wanted.shape != actual[name].shape:
                return math.inf
            theirs, ours = (x.astype(np.float64) for x in (wanted, actual[name]))
            is_finite = np.isfinite(theirs)
            if not np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True):
                return math.inf
            parts = (ours[is_finite] - theirs[is_finite], theirs[is_finite])
            sums[name] = sums.get(name, 0) + np.array([np.square(x).sum() for x in parts])
    errors = [math.sqrt(off / (size or 1)) for off, size in sums.values()]
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=0)


class Judge:
    """Compares models with the `original`, whose results it keeps."""

    def __init__(self, original: Model, samples: Samples, results: Spool, metric: Metric | None):
        self.original, self.samples, self._metric = original, samples, metric
        self._results, self._places = results, dict[int, int]()
        self.judged = samples.held_out or samples.calibration

    def expected(self, number: int) -> Feed:
        if number not in self._places:
            self._places[number] = len(self._results)
            self._results.append(self.original.run(self.samples[number]))
        return self._results[self._places[number]]

    def error(self, model: Model) -> float:
        pairs = ((self.expected(k), model.run(self.samples[k])) for k in self.judged)
        if self._metric is None:
            return pooled_error(pairs)
        values = [self._metric(*map(_as_called, pair)) for pair in pairs]
        try:
            error = sum(map(float, values)) / len(values)
        except (TypeError, ValueError):
            raise Error(f"the metric must give one number, not {values[0]!r}") from None
        return math.inf if math.isnan(error) else error

    def seconds(self, models: Sequence[Model], budget: float = 0.2) -> list[float]:
        feed = self.samples[0]
        runners = {str(k): lambda x=x: x.run(feed) for k, x in enumerate(models)}
        return list(timing.interleaved(runners, budget).values())


def _as_called(results: Feed) -> Any:
    return tuple(results.values()) if len(results) > 1 else next(iter(results.values()))
