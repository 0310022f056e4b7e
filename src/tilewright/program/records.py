"""Gives kernels the schedules that tuning recorded, and reports the records that do not apply."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import replace

from tilewright.database import Database
from tilewright.errors import Error, TuningWarning
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Constant
from tilewright.loop.stmt import Function
from tilewright.schedule import Schedule, Trace
from tilewright.target import Target

# The name of a kernel that has a record ends in "@" and this much of its workload's key.
MARK = 8


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def workload_key(function: Function) -> str:
    """Equal for kernels that compute the same thing from the same kinds of input."""
    kinds = [(x in function.constants, x in function.dense) for x in function.inputs]
    return _digest(str(replace(function, name="main")), kinds)


def model_key(graph: Graph) -> str:
    """It follows only from the model's file, so it stays the same when kernels change."""
    weights = sorted(x.array.size for x in graph.nodes() if isinstance(x, Constant) and x.rank > 1)
    return _digest([(x.name, str(x.type)) for x in graph.inputs], list(graph.results), weights)


def target_key(target: Target) -> str:
    if gpu := target.gpu:
        return f"{gpu.name} {gpu.processors}-processor {target.precision}"
    return f"{target.isa.name} {target.hardware} {target.precision}"


class Records:
    """A chooser of schedules. `find` gives the trace for a kernel, if there is one."""

    def __init__(self, find: Callable[[Function], Trace | None]) -> None:
        self._find = find
        self._chosen: dict[Function, Function | None] = {}

    def __call__(self, function: Function) -> Function | None:
        if function not in self._chosen:
            self._chosen[function] = self._replayed(function)
        return self._chosen[function]

    def _replayed(self, function: Function) -> Function | None:
        schedule = Schedule(function)
        try:
            schedule.replay(self._find(function) or Trace())
        except Error as error:
            warn(f"the record for {function.name} no longer applies ({error})")
        if not schedule.trace.steps:
            return None
        return replace(schedule.function, name=f"{function.name}@{workload_key(function)[:MARK]}")


class StoredRecords(Records):
    """A model that was tuned gets its own choices. Any other gets the best for each kernel."""

    def __init__(self, database: Database, model: str, target: Target) -> None:
        super().__init__(self._trace_for)
        self._path, self._setting = database.path, (target_key(target), target.threads)
        self._all = database.choices()
        fitting = [x for x in self._all if (x.target, x.threads) == self._setting]
        self._own = [x for x in fitting if x.model == model]
        self._by_workload = {x.workload: x for x in reversed(self._own or fitting)}
        self._met: set[str] = set()

    def _trace_for(self, function: Function) -> Trace | None:
        self._met.add(key := workload_key(function))
        choice = self._by_workload.get(key)
        return Trace.from_json(choice.trace) if choice and choice.trace else None

    def report(self) -> None:
        """Call it after the build."""
        if stale := [x.name for x in self._own if x.trace and x.workload not in self._met]:
            warn(f"{self._path}: {len(stale)} record(s), as for {stale[0]}, fit no kernel now")
        elif self._met.isdisjoint(self._by_workload):
            others = sorted({(x.target, x.threads) for x in self._all if x.workload in self._met})
            wanted, *found = (f"{x} with {n} thread(s)" for x, n in (self._setting, *others))
            hint = f", only for {' and '.join(found)}" if found else ""
            warn(f"{self._path} has no finished tuning of these kernels for {wanted}{hint}")


def warn(problem: str) -> None:
    warnings.warn(f"{problem}; default schedules are used instead", TuningWarning, stacklevel=2)
