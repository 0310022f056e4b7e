"""Runs trials on a GPU, in this process: a driver does not survive a fork."""

import time
from collections.abc import Iterator, Sequence
from typing import Self

from tilewright.errors import Error
from tilewright.runtime import ndarray
from tilewright.runtime.context import Array
from tilewright.runtime.model import Model
from tilewright.tuning.measuring import Bench, Built, Result
from tilewright.tuning.workers import Job


class _OnDevice(Built):
    def __init__(self, model: Model, tensors: list[Array], trace: str) -> None:
        self.trace, self._model, count = trace, model, len(model.inputs)
        self._inputs = [ndarray.array(x, model.device) for x in tensors[:count]]
        self._outputs = tensors[count:]

    def run(self) -> None:
        outputs = [ndarray.array(x, self._model.device) for x in self._outputs]
        self._model.bind(self._inputs + outputs)()
        for own, result in zip(self._outputs, outputs, strict=True):
            own[...] = result.numpy()

    def seconds(self) -> float:
        return float(self._model.runner.time_steps(self._inputs).sum())


class DeviceTrials(Bench):
    """Use it in a `with`, as the workers are used."""

    width = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def ready(self, model: Model, tensors: list[Array], trace: str) -> Built:
        return _OnDevice(model, tensors, trace)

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
