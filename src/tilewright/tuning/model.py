"""Tunes a whole model within a budget, and keeps the default unless the result is faster."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from tilewright import pipeline
from tilewright.bench.timing import in_turns
from tilewright.database import Choice, Database
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.graph.passes.optimize import optimize
from tilewright.importers.onnx.inputs import Pins
from tilewright.program.records import model_key, target_key
from tilewright.runtime.model import Model
from tilewright.runtime.program import Program
from tilewright.target import Target, parse_target
from tilewright.tuning.cluster import Cluster
from tilewright.tuning.judging import Verdict, judge
from tilewright.tuning.search import Effort, Search, executor_for
from tilewright.tuning.tasks import extract_tasks, require_host, require_tunable

_COMPARING_SHARE, _MOST_COMPARING_SECONDS = 0.1, 8


@dataclass(frozen=True)
class TaskReport:
    name: str
    calls: int
    trials: int
    default_seconds: float
    best_seconds: float


@dataclass(frozen=True)
class Report:
    """`trials` are those of this run. `measured_gain` comes last, from timing the whole model."""

    seconds: float
    trials: int
    tasks: list[TaskReport]
    expected_gain: float
    measured_gain: float | None = None
    tuned_kernels: int = 0


class TunedModel(Model):
    def __init__(self, program: Program, threads: int | None, report: Report) -> None:
        super().__init__(program, threads)
        self.report = report


def tune(
    model: Any,
    *,
    budget: float = 60,
    database: str | os.PathLike[str] | None = None,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Pins | None = None,
    precision: str = "float32",
    search: str = "evolution",
    cluster: Any = None,
    progress: Callable[[Report], None] | None = None,
) -> TunedModel:
    """Compiles a model with the fastest schedules that it finds, here or on a cluster.

    Args:
        budget: the seconds that the whole call may take.
        database: a file that keeps the trials and the result, for `compile` and for later tuning.
        search: "evolution", or "random" to draw schedules with no guidance.
        cluster: a Dask scheduler's address or `Client`, whose workers then build and measure.
        progress: is called with the report so far after each trial.

    The other arguments are those of `tilewright.compile`.
    """
    start, machine = time.monotonic(), parse_target(target, threads, precision)
    if not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise Error(f"budget must be a positive number of seconds, not {budget!r}")
    effort = Effort(search, start + budget)
    with Database(database) as opened, ExitStack() as stack:
        far = None
        if cluster is not None:
            require_tunable(machine)
            far = stack.enter_context(Cluster(cluster, target, threads, precision))
            machine = far.target
        examples = example_inputs, example_kwargs, dynamic_shapes
        source, nesting = pipeline.read(model, examples, shapes)

        def on_trial(searcher: Search) -> None:
            if progress:
                progress(_report(searcher, start))

        searcher, verdict = tune_graph(
            source, machine, machine.threads, opened, effort, on_trial, far
        )
    report = _report(searcher, start)
    report = replace(report, measured_gain=verdict.gain, tuned_kernels=len(verdict.traces))
    return TunedModel(pipeline.with_nesting(verdict.program, nesting), machine.threads, report)


def tune_graph(
    source: Graph,
    target: Target,
    threads: int,
    database: Database,
    effort: Effort,
    on_trial: Callable[[Search], None] | None = None,
    cluster: Cluster | None = None,
) -> tuple[Search, Verdict]:
    """Work is cut for the target's threads, and measured on `threads`."""
    if cluster is None:
        require_host(target)
    graph, start = optimize(source), time.monotonic()
    tasks, program = extract_tasks(graph, target)
    comparing = min(_COMPARING_SHARE * (effort.deadline - start), _MOST_COMPARING_SECONDS)
    # Judging builds the model up to twice more, with most kernels in the cache.
    reserved = comparing + 1.8 * (time.monotonic() - start)
    searcher = Search(tasks, database, effort.search, effort.seed)
    if cluster:
        cluster.other_bytes = program.weights.nbytes
    local = (
        nullcontext(cluster)
        if cluster
        else executor_for(target, tasks, threads, program.weights.nbytes)
    )
    with local as workers:
        searcher.run(workers, effort.deadline - reserved, effort.trials_each, on_trial)
    best = {task.key: x.best for task, x in searcher.histories.items() if x.best}
    traces = {key: trial.trace for key, trial in best.items() if trial.trace}
    verdict = judge(
        graph,
        target,
        Model(program, threads),
        traces,
        comparing,
        cluster.in_turns if cluster else in_turns,
    )
    setting, model = (target_key(target), target.threads), model_key(source)
    choices = []
    for task, history in searcher.histories.items():
        trace = verdict.traces.get(task.key)
        ratio = history.ratio if trace else 1
        choices.append(Choice(task.key, *setting, model, task.name, trace, ratio))
    database.choose(model, *setting, choices)
    return searcher, verdict


def _report(search: Search, start: float) -> Report:
    tasks = [
        TaskReport(
            task.name, task.weight, len(x.trials), x.default_seconds, x.default_seconds * x.ratio
        )
        for task, x in search.histories.items()
    ]
    tasks.sort(key=lambda task: -task.calls * task.default_seconds)
    return Report(time.monotonic() - start, search.count, tasks, search.expected_gain)
