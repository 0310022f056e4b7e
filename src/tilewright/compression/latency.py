"""Searches for how many channels each layer can keep, within a time for the whole model."""

import bisect
import statistics
from collections.abc import Callable

import numpy as np

from tilewright.compression.layers import groups_of
from tilewright.compression.measuring import Judge
from tilewright.compression.pruning import Cell, Pruner
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.loop.evaluate import Array
from tilewright.runtime.model import Model

_MOST_TRIES, _CLOSE_ENOUGH = 7, 0.95


class _Estimate:
    """A layer's measured time shrinks with its inputs and its outputs."""

    def __init__(self, pruner: Pruner, model: Model, judge: Judge) -> None:
        runs = [model.time_steps(judge.samples[0]) for _ in range(9)]
        self._layers: list[tuple[float, list[Array]]] = []
        for number, (step, _) in enumerate(runs[0]):
            seconds = statistics.median(run[number][1] for run in runs)
            own = [pruner.layers[name] for name in step.layers if name in pruner.layers]
            for layer in own:
                sides = [pruner.channels[layer].units, pruner.inputs(layer)]
                self._layers.append((seconds / len(own), sides[: 1 if groups_of(layer) > 1 else 2]))
        self.size = 1 + max(int(x.units.max()) for x in pruner.channels.values())

    def seconds(self, is_kept: Array) -> float:
        parts = (time * np.prod([is_kept[x].mean() for x in sides]) for time, sides in self._layers)
        return float(sum(parts))

    def costs(self) -> Array:
        costs = np.full(self.size, 1e-12)
        for seconds, sides in self._layers:
            for units in sides:
                np.add.at(costs, units, seconds / len(units))
        return costs


def counts_for_latency(
    pruner: Pruner,
    cells: list[Cell],
    seconds: float,
    finish: Callable[[Graph], Model],
    judge: Judge,
) -> dict[Cell, int]:
    """Channels go in the order of importance lost for time saved. Compiled models say how far."""

    def measured(count: int) -> tuple[Model, float]:
        model = finish(pruner.graph(pruner.cuts(counts(count))))
        return model, judge.seconds([model])[0]

    def counts(count: int) -> dict[Cell, int]:
        return {cell: kept for _, cell, kept in steps[:count]}

    def estimated(count: int) -> float:
        is_kept = np.ones(estimate.size, bool)
        for cell, kept in counts(count).items():
            is_kept[cell.units[kept:]] = False
        return estimate.seconds(is_kept)

    steps: list[tuple[float, Cell, int]] = []
    model, time = measured(0)
    if time <= seconds:
        return {}
    estimate = _Estimate(pruner, model, judge)
    costs = estimate.costs()
    for cell in cells:
        for kept, before in reversed(list(zip(cell.counts, cell.counts[1:], strict=False))):
            lost = cell.importance[kept:before].sum() / costs[cell.units[kept:before]].sum()
            steps.append((lost, cell, kept))
    steps.sort(key=lambda step: step[0])
    slow, fast, count = 0, len(steps) + 1, 0
    for tries in range(_MOST_TRIES):
        if fast - slow <= 1 or (count == fast and time >= _CLOSE_ENOUGH * seconds):
            break
        wanted = estimated(count) * seconds / time * (1 + _CLOSE_ENOUGH) / 2
        count = (
            slow
            + 1
            + bisect.bisect(range(slow + 1, fast - 1), -wanted, key=lambda n: -estimated(n))
        )
        count = len(steps) if tries == _MOST_TRIES - 1 and fast > len(steps) else count
        time = measured(count)[1]
        slow, fast = (slow, count) if time <= seconds else (count, fast)
    if fast > len(steps):
        raise Error(
            f"a latency of {seconds * 1e3:.3g} ms is out of reach: with the fewest channels the"
            f" model takes {time * 1e3:.3g} ms"
        )
    return counts(fast)
