"""Runs trials in other processes, so that a crash or a hang costs one trial.

Workers are forked, so they already hold the tasks and never import the caller's script. They build
at the same time, and then take turns to measure while the others are idle.
"""

import os
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, Protocol, Self

from tilewright.bench.racing import Built, Result
from tilewright.runtime import system
from tilewright.tuning.measuring import Bench
from tilewright.tuning.tasks import Point, Task

TRIAL_SECONDS = 20.0
_MOST_WORKERS = 8


class Job(NamedTuple):
    """Times `point` beside `rival`."""

    task: Task
    point: Point
    rival: Point


class Executor(Protocol):
    @property
    def width(self) -> int:
        """How many batches it works on at once."""

    def run(
        self, batches: Sequence[Sequence[Job]], deadline: float
    ) -> Iterator[tuple[Job, Result]]:
        """Yields results as they come. Jobs that the deadline overtakes have none."""


class _Worker:
    def __init__(self, pool: "LocalWorkers") -> None:
        self.pipe, theirs = Pipe()
        self.number: int = min({*range(pool.width)} - {other.number for other in pool.workers})
        self.built: list[Job] = []
        self.job: Job | None = None
        self.limit = 0.0
        with warnings.catch_warnings():
            # Python warns if other threads run. At worst the child then hangs, which is handled.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = os.fork()
        if self._pid == 0:
            try:
                for pipe in (self.pipe, *(other.pipe for other in pool.workers)):
                    pipe.close()
                pool.serve(theirs, self.number)
            finally:
                os._exit(0)
        theirs.close()

    def start(self, job: Job, request: object) -> None:
        self.job, self.limit = job, time.monotonic() + TRIAL_SECONDS
        try:
            self.pipe.send(request)
        except OSError:
            self.limit = 0

    def stop(self) -> None:
        self.pipe.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


class LocalWorkers:
    """Use it in a `with`. `threads` and `other_bytes` are those of `Bench`."""

    def __init__(self, tasks: Sequence[Task], threads: int, other_bytes: int) -> None:
        self._tasks, self._setting = list(tasks), (threads, other_bytes)
        self.width = min(system.thread_count(None), _MOST_WORKERS)
        self.workers: list[_Worker] = []
        # Candidates would only crowd the real kernels out of the user's cache.
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self.workers:
            self.workers.pop().stop()
        self._cache.cleanup()

    def serve(self, pipe: Connection, number: int) -> None:
        """The life of a worker. It ends when the pipe closes, as when its parent is killed."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.environ.update(TILEWRIGHT_CACHE=self._cache.name, TILEWRIGHT_CACHE_MB="8")
        bench = Bench(self._tasks[0].target, *self._setting)
        # Threads that have just woken often share a core, which would double some of the times.
        system.pin_threads(number)
        waiting: list[tuple[Task, Built, Built]] = []
        while True:
            request = pipe.recv()
            try:
                if request is None:
                    reply: Result | None = bench.measure(*waiting.pop(0))
                else:
                    task = self._tasks[request[0]]
                    point, rival = map(task.point, request[1:])
                    assert point and rival
                    waiting.append((task, bench.build(task, point), bench.build_rival(task, rival)))
                    reply = None
            except Exception as error:  # Any failure is that of one candidate.
                reply = Result(failure=f"{type(error).__name__}: {error}")
            pipe.send(reply)

    def run(
        self, batches: Sequence[Sequence[Job]], deadline: float
    ) -> Iterator[tuple[Job, Result]]:
        queues = [list(batch) for batch in batches]
        while any(queues) and time.monotonic() < deadline:
            while len(self.workers) < self.width:
                self.workers.append(_Worker(self))
            yield from self._build(queues, deadline)
            for worker in list(self.workers):
                while worker.built and worker in self.workers:
                    worker.start(worker.built.pop(0), None)
                    yield from self._collect([worker], queues, deadline)

    def _build(self, queues: list[list[Job]], deadline: float) -> Iterator[tuple[Job, Result]]:
        """A worker keeps to its own batch while that lasts, since it holds that task's arrays."""
        while True:
            for worker in self.workers:
                queue = queues[worker.number % len(queues)] or max(queues, key=len)
                if worker.job is None and queue:
                    task, point, rival = job = queue.pop(0)
                    worker.start(job, (self._tasks.index(task), point.decisions, rival.decisions))
            if not (busy := [worker for worker in self.workers if worker.job]):
                return
            yield from self._collect(busy, queues, deadline)

    def _collect(
        self, busy: list[_Worker], queues: list[list[Job]], deadline: float
    ) -> Iterator[tuple[Job, Result]]:
        """Waits until one of the workers answers, dies or runs out of time."""
        first = min(deadline, *(worker.limit for worker in busy))
        ready: list[Any] = wait([worker.pipe for worker in busy], max(first - time.monotonic(), 0))
        for worker in busy:
            job, now = worker.job, time.monotonic()
            assert job is not None
            failure = f"it took over {TRIAL_SECONDS:g} s"
            if worker.pipe in ready and now < deadline:
                try:
                    worker.job, result = None, worker.pipe.recv()
                except (EOFError, OSError):
                    failure = "it crashed its process"
                else:
                    yield from [(job, result)] if result else ()
                    worker.built += [job] * (result is None)
                    continue
            elif now < min(worker.limit, deadline):
                continue
            self.workers.remove(worker)
            worker.stop()
            queues[0] += worker.built
            yield from [(job, Result(failure=failure))] if now < deadline else ()
