"""Runs trials on a GPU, in this process: a driver does not survive a fork."""

import time
from collections.abc import Iterator, Sequence
from typing import Self

from tilewright.bench.racing import Result
from tilewright.errors import Error
from tilewright.tuning.measuring import Bench
from tilewright.tuning.workers import Job


class DeviceTrials(Bench):
    """Use it in a `with`, as the workers are used."""

    width = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def run(
        self, batches: Sequence[Sequence[Job]], deadline: float
    ) -> Iterator[tuple[Job, Result]]:
        for job in (job for batch in batches for job in batch):
            if time.monotonic() >= deadline:
                return
            task, point, rival = job
            try:
                result = self.measure(task, self.build(task, point), self.build_rival(task, rival))
            except Error as error:
                result = Result(failure=str(error))
            yield job, result
