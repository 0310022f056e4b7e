"""Schedules that users have chosen for kernels, and how a build finds them."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.database import Database
from tilewright.executor.graph_json import KernelNames
from tilewright.executor.prepare import prepare
from tilewright.graph import ir
from tilewright.graph.module import IRModule
from tilewright.graph.passes.expand import kernel_name, task_function
from tilewright.graph.passes.manager import PassContext
from tilewright.graph.passes.storage_ids import is_alias
from tilewright.graph.structure import structural_hash
from tilewright.loop.stmt import Function
from tilewright.program.kernels import Chooser
from tilewright.program.records import Records, StoredRecords
from tilewright.schedule import Schedule, Trace
from tilewright.target import Target

DATABASE_NAME = "tuning.db"

_databases: ContextVar[tuple[Any, ...]] = ContextVar("databases", default=())


@dataclass(eq=False)
class Workload:
    mod: IRModule


@dataclass(eq=False)
class TuningRecord:
    trace: Trace
    run_secs: Sequence[float]
    workload: Workload
    target: Any = None
    args_info: Any = None


class ApplyHistoryBest:
    """Inside its `with`, a build replays the database's best trace for each kernel that has one.

    The database may also be a tuning database's file, or the folder that holds it.
    """

    def __init__(self, database: Any) -> None:
        self.database = Path(database) if isinstance(database, str | os.PathLike) else database

    def __enter__(self) -> "ApplyHistoryBest":
        _databases.set((*_databases.get(), self.database))
        return self

    def __exit__(self, *exception: object) -> None:
        _databases.set(_databases.get()[:-1])


class MemoryDatabase(ApplyHistoryBest):
    """It may also be used in a `with` itself."""

    def __init__(self) -> None:
        super().__init__(self)
        self.records: list[TuningRecord] = []
        self._workloads: dict[int, Workload] = {}

    def has_workload(self, mod: IRModule) -> bool:
        return structural_hash(mod) in self._workloads

    def commit_workload(self, mod: IRModule) -> Workload:
        return self._workloads.setdefault(structural_hash(mod), Workload(mod))

    def commit_tuning_record(self, record: TuningRecord) -> None:
        self.records.append(record)

    def get_top_k(self, workload: Workload, top_k: int) -> list[TuningRecord]:
        own = [record for record in self.records if record.workload is workload]
        return sorted(own, key=lambda record: sum(record.run_secs) / len(record.run_secs))[:top_k]

    def __len__(self) -> int:
        return len(self.records)


class PyDatabase:
    """A database of the user's own overrides these."""

    def has_workload(self, mod: IRModule) -> bool:
        raise NotImplementedError

    def commit_workload(self, mod: IRModule) -> Workload:
        raise NotImplementedError

    def commit_tuning_record(self, record: TuningRecord) -> None:
        raise NotImplementedError

    def get_top_k(self, workload: Workload, top_k: int) -> list[TuningRecord]:
        raise NotImplementedError


class ApplyChooser(ApplyHistoryBest):
    """Inside its `with`, `make(target)` chooses the schedules of a build's kernels."""

    def __init__(self, make: Callable[[Target], Chooser]) -> None:
        super().__init__(self)
        self.make = make


def as_workload(function: Function) -> IRModule:
    return IRModule({"main": function.with_attr("global_symbol", "main")})


def _workload(call: ir.Call) -> IRModule:
    given = [leaf for arg in call.args for leaf in ir.leaves_of(arg)]
    return as_workload(task_function(call.op, given))


def _top_trace(database: Any, kernel: IRModule) -> Trace | None:
    is_known = database.has_workload(kernel)
    records = database.get_top_k(database.commit_workload(kernel), 1) if is_known else []
    return records[0].trace if records else None


def best_trace(call: ir.Call) -> Trace | None:
    """For a call of a primitive function, from the innermost database in use."""
    databases = _databases.get()
    if not databases or is_alias(call) or isinstance(databases[-1], ApplyChooser | Path):
        return None
    return _top_trace(databases[-1], _workload(call))


def current_chooser(target: Target) -> Chooser | None:
    """For the kernels that the compiler finally makes, which are the ones that are tuned."""
    if not (databases := _databases.get()):
        return None
    if isinstance(database := databases[-1], ApplyChooser):
        return database.make(target)
    if isinstance(database, Path):
        with Database(database / DATABASE_NAME if database.is_dir() else database, True) as opened:
            return StoredRecords(opened, "", target)
    return Records(lambda function: _top_trace(database, as_workload(function)))


@dataclass
class ExtractedTask:
    """`mod` holds the primitive function, `dispatched` its loops, and `weight` counts its calls."""

    task_name: str
    mod: IRModule
    target: Any
    dispatched: list[IRModule]
    weight: int = 0


def extract_tasks(
    mod: Any, target: Any, params: Mapping[str, Any] | None = None, opt_level: int = 3
) -> list[ExtractedTask]:
    with PassContext(opt_level):
        calls = [call for call in prepare(mod, params).calls if not is_alias(call)]
    tasks: dict[int, ExtractedTask] = {}
    names = KernelNames()
    for call in calls:
        key = structural_hash(kernel := _workload(call))
        if key not in tasks:
            name = names.name(kernel_name(call.op), key)
            tasks[key] = ExtractedTask(name, IRModule({"main": call.op}), target, [kernel])
        tasks[key].weight += 1
    return list(tasks.values())


def apply_fixed_schedules(
    relay_mod: Any,
    target: Any,
    params: Mapping[str, Any] | None,
    schedule_fn: Callable[[ExtractedTask, Schedule], bool],
    start: Callable[[Any], Schedule] = Schedule,
) -> MemoryDatabase:
    """Calls `schedule_fn(task, schedule)` for each kernel, and keeps what it returns true for."""
    database = MemoryDatabase()
    for task in extract_tasks(relay_mod, target, params):
        schedule = start(task.dispatched[0]["main"])
        if schedule_fn(task, schedule):
            workload = database.commit_workload(task.dispatched[0])
            database.commit_tuning_record(TuningRecord(schedule.trace, [0.0], workload, target))
    return database
