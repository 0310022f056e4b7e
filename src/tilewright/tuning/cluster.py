"""Runs trials on a Dask cluster. All workers build, and each device measures one at a time."""

import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

from tilewright.bench.peers import import_optional
from tilewright.bench.racing import Result
from tilewright.errors import Error, TuningWarning
from tilewright.loop import transport
from tilewright.program.records import target_key
from tilewright.runtime.program import Program
from tilewright.target import Target, parse_target
from tilewright.tuning import cluster_tasks
from tilewright.tuning.tasks import Point, Task
from tilewright.tuning.workers import TRIAL_SECONDS, Job

_SECONDS_TO_CONNECT, _SECONDS_TO_LOOK = 10, 0.5
# Beyond its own time, a measurement may wait for another tuner's.
_PATIENCE = 3 * TRIAL_SECONDS


class Cluster:
    """Use it in a `with`. It measures on one kind of hardware, for which `target` is made.

    That is this machine's kind if a worker has it, and otherwise the kind with most devices.
    """

    def __init__(self, cluster: Any, text: str, threads: int | None, precision: str) -> None:
        self._dask, self._asked = import_optional("distributed"), (text, threads, precision)
        own = parse_target(*self._asked)
        self._is_ours = not isinstance(cluster, self._dask.Client)
        self._workers: dict[str, dict[str, Any]] = {}
        self._functions: dict[Task, Any] = {}
        self._kept: dict[tuple[Task, str], Any] = {}
        self.other_bytes = 0
        try:
            if self._is_ours:
                # A client that fails on a bad address then takes 20 s to close.
                self._dask.comm.resolve_address(cluster)
            options = {"timeout": _SECONDS_TO_CONNECT, "set_as_default": False}
            self._client = self._dask.Client(cluster, **options) if self._is_ours else cluster
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise Error(f"cannot reach the Dask scheduler at {cluster!r}: {error}") from None
        try:
            self.target = self._chosen(own)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(Exception):  # The cluster may be gone.
            self._client.run(cluster_tasks.finish, on_error="ignore")
        self._functions.clear()
        self._kept.clear()
        if self._is_ours:
            self._client.close()

    def _chosen(self, own: Target) -> Target:
        with suppress(TimeoutError):
            self._client.wait_for_workers(1, _SECONDS_TO_CONNECT)
        able = {x["device"]: x["target"] for x in self._look().values() if x["target"]}
        for problem in {x["problem"] for x in self._workers.values() if able and "problem" in x}:
            warnings.warn(f"a worker cannot measure: {problem}", TuningWarning, stacklevel=2)
        if not able:
            problems = sorted({x["problem"] for x in self._workers.values() if "problem" in x})
            lack = f"the cluster has no worker that can measure {self._asked[0]!r}"
            raise Error("; ".join([lack, *problems]))
        counts: Counter[Target] = Counter(able.values())
        return max(counts, key=lambda x: (target_key(x) == target_key(own), counts[x], x.threads))

    def _look(self) -> dict[str, dict[str, Any]]:
        """The workers that are there now."""
        present = set(self._client.nthreads())
        self._workers = {name: about for name, about in self._workers.items() if name in present}
        for name in present - self._workers.keys():
            try:
                about = self._client.run(cluster_tasks.describe, *self._asked, workers=[name])[name]
            except (OSError, KeyError):
                continue
            except ImportError:
                about = {"version": "no release"}
            if about["version"] != (own := cluster_tasks.release()):
                raise Error(f"the worker {name} has {about['version']} of Tilewright, not {own}")
            self._workers[name] = about | {
                "target": about["target"] and Target.from_fields(about["target"])
            }
        return self._workers

    def _devices(self) -> dict[str, str]:
        """One worker for each device of the chosen kind."""
        return {
            x["device"]: name
            for name, x in sorted(self._look().items())
            if x["target"] == self.target
        }

    @property
    def width(self) -> int:
        return max(len(self._workers), 1)

    @property
    def _setting(self) -> list[Any]:
        return [asdict(self.target), self.target.threads, self.other_bytes]

    def _build(self, task: Task, point: Point, is_kept: bool = False) -> Any:
        if task not in self._functions:
            self._functions[task] = transport.dumps(task.function)
        if (found := self._kept.get((task, point.signature))) is None:
            arguments = self._functions[task], self.target, dict(point.decisions)
            found = self._client.submit(cluster_tasks.build, *arguments, pure=False)
        if is_kept:
            self._kept[task, point.signature] = found
        return found

    def _builds(self, job: Job) -> list[Any]:
        known = [self._build(job.task, x, is_kept=True) for x in (job.task.default, job.rival)]
        return [*known, self._build(job.task, job.point)]

    def _wait(self, futures: Sequence[Any], deadline: float, until: str) -> None:
        with suppress(TimeoutError), self._client.as_current():
            seconds = max(min(deadline - time.monotonic(), _SECONDS_TO_LOOK), 0.001)
            self._dask.wait(futures, seconds, return_when=until)

    def run(
        self, batches: Sequence[Sequence[Job]], deadline: float
    ) -> Iterator[tuple[Job, Result]]:
        waiting = deque((job, self._builds(job)) for batch in batches for job in batch)
        # A build would disturb whatever is measured on its machine.
        builds = [future for _, futures in waiting for future in futures]
        while not all(future.done() for future in builds) and time.monotonic() < deadline:
            self._wait(builds, deadline, "ALL_COMPLETED")
        busy: dict[str, tuple[str, Any, Any]] = {}
        while (waiting or busy) and time.monotonic() < deadline:
            devices = self._devices()
            for device, (worker, entry, future) in list(busy.items()):
                if future.done():
                    del busy[device]
                    yield entry[0], _result_of(future)
                elif worker not in self._workers:
                    future.cancel()
                    waiting.appendleft(busy.pop(device)[1])
            for device, worker in devices.items():
                if waiting and device not in busy:
                    entry = waiting.popleft()
                    busy[device] = worker, entry, self._race(worker, entry[1])
            if busy:
                self._wait([future for _, _, future in busy.values()], deadline, "FIRST_COMPLETED")
            elif waiting:
                time.sleep(_SECONDS_TO_LOOK)
        yield from (
            (entry[0], _result_of(future)) for _, entry, future in busy.values() if future.done()
        )

    def _race(self, worker: str, builds: Sequence[Any]) -> Any:
        arguments = self._setting, _PATIENCE, *builds
        return self._client.submit(cluster_tasks.race, *arguments, workers=[worker], pure=False)

    def in_turns(
        self, first: Program, second: Program, threads: int, by_steps: bool, seconds: float
    ) -> Any:
        """As the function of that name, on a device."""
        parcels = [cluster_tasks.parcel_of(program) for program in (first, second)]
        while devices := self._devices():
            worker = min(devices.values())
            with suppress(OSError):
                arguments = "in_turns", self._setting, [by_steps, seconds], seconds + 3 * _PATIENCE
                return self._client.run(
                    cluster_tasks.measure, *arguments, *parcels, workers=[worker]
                )[worker]
            time.sleep(_SECONDS_TO_LOOK)
        raise Error("no worker is left that can measure")


def _result_of(future: Any) -> Result:
    try:
        return Result(*future.result())
    except Exception as error:  # Any failure is that of one candidate.
        return Result(failure=f"{type(error).__name__}: {error}")
