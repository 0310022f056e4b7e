"""Compiles graphs for this machine, and measures their error and their time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright import pipeline
from tilewright.bench import timing
from tilewright.compression.samples import Feed, Samples, Spool
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.ir import Node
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
    return Model(pipeline.build_source(graph, target), target.threads)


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
            return timing.pooled_error(pairs)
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
