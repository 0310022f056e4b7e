"""Corrects the analytic model from the trials of all tasks, if LightGBM is installed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.tuning.tasks import Point, Task

_LEAST_TRIALS, _GROWTH_BEFORE_RELEARNING, _TREES = 16, 1.15, 60
# One thread, because the others are measuring, and because workers are forked from this process.
_OPTIONS = {"objective": "huber", "alpha": 0.1, "learning_rate": 0.2, "num_leaves": 12}
_OPTIONS |= {"min_data_in_leaf": 3, "min_data_in_bin": 1, "num_threads": 1, "verbose": -1}


class Corrector:
    """Times are the logarithm of a schedule's over its task's default."""

    def __init__(self) -> None:
        self._trees: Any = None
        self._names: list[str] = []
        self._learned_from = 0

    def learn(self, trials: Sequence[tuple[Task, float, Point]]) -> None:
        if len(trials) < max(_LEAST_TRIALS, _GROWTH_BEFORE_RELEARNING * self._learned_from):
            return
        self._learned_from = len(trials)
        try:
            import lightgbm
        except ImportError:
            return
        self._names = sorted({name for _, _, point in trials for name in point.features})
        table = np.stack([self._row(task, point) for task, _, point in trials])
        misses = [math.log(ratio) - _analytic(task, point) for task, ratio, point in trials]
        data = lightgbm.Dataset(table, np.array(misses), params=_OPTIONS)
        self._trees = lightgbm.train(_OPTIONS, data, _TREES)

    def predict(self, task: Task, points: Sequence[Point]) -> list[float]:
        times = np.array([_analytic(task, point) for point in points])
        if self._trees:
            table = np.stack([self._row(task, point) for point in points])
            times += self._trees.predict(table, num_threads=1)
        return list(times)

    def _row(self, task: Task, point: Point) -> NDArray[np.float64]:
        own, usual = (
            np.array([x.features.get(name, 0) for name in self._names], np.float64)
            for x in (point, task.default)
        )
        return np.concatenate([own, own - usual, [_analytic(task, point), task.default.cycles]])


def _analytic(task: Task, point: Point) -> float:
    return math.log((point.cycles + 1) / (task.default.cycles + 1))
