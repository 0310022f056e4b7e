"""Decides which task gets the next trials, and which of its schedules to try."""

import json
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tilewright.bench.racing import PROMISING
from tilewright.database import Database, Trial
from tilewright.errors import Error
from tilewright.program.records import target_key
from tilewright.target import Target
from tilewright.tuning.learned import Corrector
from tilewright.tuning.on_device import DeviceTrials
from tilewright.tuning.tasks import Point, Task, require_host
from tilewright.tuning.workers import Executor, Job, LocalWorkers

SEARCHES = ("evolution", "random")

_BATCH, _POPULATION, _PARENTS = 4, 60, 3
_MOST_DRAWS = 2000
# A schedule this far ahead replaces the default as the one to time others beside.
_OUTCLASSING = 0.7
_CYCLES_PER_SECOND = 3e9


@dataclass(frozen=True)
class Effort:
    """`deadline` is on the monotonic clock. `trials_each` limits the new trials of a task."""

    search: str
    deadline: float = math.inf
    trials_each: float = math.inf
    seed: int = 0

    def __post_init__(self) -> None:
        if self.search not in SEARCHES:
            raise Error(f"search must be {' or '.join(map(repr, SEARCHES))}, not {self.search!r}")


@dataclass(eq=False)
class History:
    """What is known of one task."""

    task: Task
    trials: list[Trial] = field(default_factory=list)
    measured: list[tuple[float, Point]] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)
    is_exhausted: bool = False

    def add(self, trial: Trial, point: Point | None) -> None:
        self.trials.append(trial)
        if point:
            self.seen.add(point.signature)
            self.measured += [(trial.ratio, point)] if trial.ratio else []

    @property
    def best(self) -> Trial | None:
        """The fastest trial, if it is clearly faster than the default."""
        good = [trial for trial in self.trials if trial.ratio and trial.ratio < PROMISING]
        return min(good, key=lambda trial: trial.ratio or 1, default=None)

    @property
    def ratio(self) -> float:
        return (self.best and self.best.ratio) or 1

    @property
    def rival(self) -> tuple[float, Point]:
        """Two fast schedules cannot be told apart by way of a slow one."""
        leaders = [pair for pair in self.measured if pair[0] < _OUTCLASSING]
        return min(leaders, key=lambda pair: pair[0], default=(1, self.task.default))

    @property
    def default_seconds(self) -> float:
        times = sorted(x.seconds / x.ratio for x in self.trials if x.seconds and x.ratio)
        return times[len(times) // 2] if times else self.task.default.cycles / _CYCLES_PER_SECOND

    @property
    def trials_since_gain(self) -> int:
        return len(self.trials) - (self.trials.index(self.best) if self.best else 0)

    @property
    def promise(self) -> float:
        """What a trial may gain: more where the model spends its time, and after a recent gain."""
        share = self.task.weight * self.default_seconds * self.ratio
        return share / (2 * _BATCH + self.trials_since_gain + len(self.trials) / 2)


class Search:
    """It starts from the trials that `database` already has, and adds each new one as it comes."""

    def __init__(
        self, tasks: Sequence[Task], database: Database, kind: str = "evolution", seed: int = 0
    ) -> None:
        self.histories = {task: History(task, seen={task.default.signature}) for task in tasks}
        self.count = 0
        self._database, self._is_guided = database, kind == "evolution"
        self._rng, self._corrector = random.Random(seed), Corrector()
        for task, history in self.histories.items():
            for trial in database.trials(task.key):
                if (trial.target, trial.threads) == _setting(task):
                    history.add(trial, task.point(json.loads(trial.decisions)))

    @property
    def expected_gain(self) -> float:
        """For all the tasks together."""
        parts = [(x.task.weight * x.default_seconds, x.ratio) for x in self.histories.values()]
        tuned = sum(seconds * ratio for seconds, ratio in parts)
        return sum(seconds for seconds, _ in parts) / tuned if tuned else 1

    def run(
        self,
        executor: Executor,
        deadline: float = math.inf,
        trials_each: float = math.inf,
        on_trial: Callable[["Search"], None] | None = None,
    ) -> None:
        left = dict.fromkeys(self.histories, trials_each)
        while time.monotonic() < deadline:
            open_ = [x for x in self.histories.values() if not x.is_exhausted and left[x.task] > 0]
            if not open_:
                return
            if self._is_guided:
                self._corrector.learn(
                    [(x.task, *y) for x in self.histories.values() for y in x.measured]
                )
            open_.sort(key=lambda history: -history.promise)
            batches, rivals = [], {x.task: x.rival for x in open_}
            for history in (open_ * executor.width)[: executor.width]:
                points = self._propose(history, int(min(_BATCH, left[history.task])))
                left[history.task] -= len(points)
                batches.append([Job(history.task, x, rivals[history.task][1]) for x in points])
            for (task, point, _), result in executor.run(batches, deadline):
                result = replace(result, ratio=result.ratio and result.ratio * rivals[task][0])
                decisions = json.dumps(point.decisions, sort_keys=True)
                trial = Trial(task.key, *_setting(task), decisions, **vars(result))
                self._database.add_trials([trial])
                self.histories[task].add(trial, point)
                self.count += 1
                if on_trial:
                    on_trial(self)

    def _propose(self, history: History, count: int) -> list[Point]:
        task, rng, found = history.task, self._rng, dict[str, Point]()
        parents = self._parents(history)
        for _ in range(_MOST_DRAWS * (count > 0)):
            if not self._is_guided or rng.random() < 0.3:
                point = task.point(task.sample(rng, rng.uniform(0.3, 1) if self._is_guided else 1))
            else:
                point = task.point(task.mutate(rng.choice(parents).decisions, rng))
            if point and (signature := point.signature) not in history.seen:
                found.setdefault(signature, point)
                if len(found) >= (_POPULATION if self._is_guided else count):
                    break
        points = list(found.values())
        history.is_exhausted |= count > 0 and not points
        if self._is_guided and points:
            # Some noise lets in what both models underrate.
            scores = [x + rng.gauss(0, 0.04) for x in self._corrector.predict(task, points)]
            points = [
                point for _, point in sorted(zip(scores, points, strict=True), key=lambda x: x[0])
            ]
        history.seen.update(point.signature for point in points[:count])
        return points[:count]

    def _parents(self, history: History) -> list[Point]:
        """The task's best so far, and what won on the most similar tasks."""
        task = history.task
        ranked = sorted([*history.measured, (1, task.default)], key=lambda pair: pair[0])
        winners = [x for x in self.histories.values() if x.best and x is not history]
        winners.sort(
            key=lambda x: abs(math.log((x.task.default.cycles + 1) / (task.default.cycles + 1)))
        )
        borrowed = (task.point(json.loads(x.best.decisions)) for x in winners[:_PARENTS] if x.best)
        return [ranked[0][1], *(point for _, point in ranked[:_PARENTS]), *filter(None, borrowed)]


def executor_for(
    target: Target, tasks: Sequence[Task], threads: int, other_bytes: int
) -> LocalWorkers | DeviceTrials:
    return (
        DeviceTrials(target, threads, 0)
        if target.gpu
        else LocalWorkers(tasks, threads, other_bytes)
    )


def search_alone(
    task: Task,
    threads: int,
    database: Database,
    effort: Effort,
    on_trial: Callable[[Search], None] | None = None,
) -> Search:
    """For a kernel that is not part of a model."""
    require_host(task.target)
    search = Search([task], database, effort.search, effort.seed)
    with executor_for(task.target, [task], threads, 0) as workers:
        search.run(workers, effort.deadline, effort.trials_each if task.knobs else 0, on_trial)
    return search


def _setting(task: Task) -> tuple[str, int]:
    return target_key(task.target), task.target.threads
