"""What the partitioner and the runtime ask of another engine."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.runtime.context import Array
from tilewright.runtime.program import Program
from tilewright.runtime.runners import Runner


class Engine(Runner):
    """Its program's files are the ONNX model, and whatever `build` added."""

    takes_symbolic_sizes = True
    # Whether quantised tensors must be int8 with a zero point of 0.
    takes_only_signed_bytes = False

    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self.threads = threads

    @classmethod
    def refusal(cls, model: bytes) -> str | None:
        """Why it cannot run a model, if it cannot."""
        raise NotImplementedError

    @classmethod
    def build(cls, model: bytes, options: Mapping[str, Any]) -> dict[str, bytes]:
        """Further files, which save time at each load."""
        return {}

    def time_steps(self, inputs: Sequence[Any]) -> Array:
        tensors, start = self.tensors(inputs), time.perf_counter()
        self.compute(tensors, {})
        return np.array([time.perf_counter() - start])
