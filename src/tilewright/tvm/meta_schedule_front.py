"""MetaSchedule's entry points, on the one tuner."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tilewright.database import Database
from tilewright.errors import Error
from tilewright.executor import history, library
from tilewright.graph.passes.expand import expand
from tilewright.graph.passes.manager import PassContext
from tilewright.program.records import Records, workload_key
from tilewright.runtime import system
from tilewright.schedule import Trace
from tilewright.tuning.model import tune_graph
from tilewright.tuning.search import Effort, Search, search_alone
from tilewright.tuning.tasks import Task
from tilewright.tvm import front
from tilewright.tvm.targets import compiler_target


@dataclass(frozen=True)
class ReplayTraceConfig:
    """`num_trials_total` counts for each task. `seconds` limits the whole call."""

    num_trials_per_iter: int | None = None
    num_trials_total: int | None = None
    seconds: float | None = None
    search: ClassVar[str] = "random"

    def effort(self) -> Effort:
        trials, seconds = (
            math.inf if x is None else x for x in (self.num_trials_total, self.seconds)
        )
        if not 0 <= min(trials, seconds) < math.inf:
            raise Error("give num_trials_total or seconds, neither of them negative")
        return Effort(self.search, time.monotonic() + seconds, trials)


class EvolutionarySearchConfig(ReplayTraceConfig):
    search = "evolution"


def tune_relay(
    mod: Any,
    target: Any,
    config: ReplayTraceConfig,
    work_dir: str,
    *,
    params: Mapping[str, Any] | None = None,
    database: Any = None,
) -> library.Factory:
    """Gives a build with the schedules that win in the whole model."""
    effort = config.effort()
    with _database_in(work_dir) as stored, PassContext(3):
        built = front.build(mod, target, params=params).lib
        graph = expand(built.module_with(built.params))
        search, verdict = tune_graph(graph, built.target, measuring_threads(), stored, effort)
        _commit(search, database, target)
        traces = {key: Trace.from_json(text) for key, text in verdict.traces.items()}
        with history.ApplyChooser(lambda _: Records(lambda x: traces.get(workload_key(x)))):
            return front.build(mod, target, params=params)


def tune_tir(
    mod: Any, target: Any, config: ReplayTraceConfig, work_dir: str, *, database: Any = None
) -> front.Schedule:
    """Gives the kernel with the fastest schedule that was found, or else with the default one."""
    effort, schedule = config.effort(), front.Schedule(mod)
    if schedule.function.is_scheduled:
        raise Error("this kernel already has a schedule; tune it as te.create_prim_func gave it")
    task = Task(schedule.function, compiler_target(target))
    with _database_in(work_dir) as stored:
        search = search_alone(task, measuring_threads(), stored, effort)
    _commit(search, database, target)
    best = search.histories[task].best
    schedule.replay(
        Trace.from_json(best.trace) if best and best.trace else task.scheduled(task.default)[1]
    )
    return schedule


def measuring_threads() -> int:
    """Those that a built module runs on, whatever its target's work was cut for."""
    return system.thread_count(library.threads_from_environment())


def _database_in(work_dir: str) -> Database:
    try:
        Path(work_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"{work_dir}: cannot make the folder: {error.strerror}") from None
    return Database(Path(work_dir) / history.DATABASE_NAME)


def _commit(search: Search, database: Any, target: Any) -> None:
    """Times are on the scale of the default's, which is recorded too, so that they rank fairly."""
    for task, known in search.histories.items() if database is not None else ():
        workload = database.commit_workload(history.as_workload(task.function))
        timed = [(Trace.from_json(x.trace), x.ratio) for x in known.trials if x.trace and x.ratio]
        for trace, ratio in [(task.scheduled(task.default)[1], 1.0), *timed] if timed else ():
            seconds = [known.default_seconds * ratio]
            database.commit_tuning_record(history.TuningRecord(trace, seconds, workload, target))
