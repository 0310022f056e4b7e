"""Times a CPU kernel with the caches as they would be in a model."""

import time
from collections.abc import Callable

import numpy as np

from tilewright import arith
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Var
from tilewright.ops.operator import TensorType
from tilewright.ops.reduction import reduce
from tilewright.runtime import system
from tilewright.runtime.context import Array
from tilewright.runtime.host import HostRunner
from tilewright.runtime.model import Model
from tilewright.target import Target
from tilewright.tuning.measuring import Bench, Built

_ROW_BYTES, _MOST_EVICTED_BYTES = 1 << 14, 1 << 26


class _OnHost(Built):
    def __init__(
        self, model: Model, tensors: list[Array], trace: str, evict: Callable[[], object]
    ) -> None:
        assert isinstance(model.runner, HostRunner)
        self.trace, self._tensors, self._evict = trace, tensors, evict
        self._context, self._weights = model.runner.context_for(tensors), model.program.weights
        self._twin = system.allocate(self._weights.nbytes)
        self._twin[:] = self._weights

    def run(self) -> None:
        self._context.run(self._tensors)

    def seconds(self) -> float:
        if self._weights.nbytes:
            self._evict()
        # A rehearsal warms all but the weights, as the layers before it do in a model.
        self._context.use_weights(self._twin)
        self.run()
        self._context.use_weights(self._weights)
        start = time.perf_counter()
        self.run()
        return time.perf_counter() - start


class HostBench(Bench):
    """`other_bytes` are the weights that a model reads between two runs of one of its kernels."""

    def __init__(self, target: Target, threads: int, other_bytes: int) -> None:
        super().__init__(target, threads)
        rows = Var("rows", TensorType((arith.Symbol("count"), _ROW_BYTES // 4), "int32"))
        peaks = build.call(reduce, rows, axes=(1,), combiner="max")
        self._reader = self.model(Graph((rows,), {"peaks": peaks}))
        others = system.allocate(min(other_bytes, _MOST_EVICTED_BYTES) + _ROW_BYTES)
        others[:] = 1
        self._evict = self._reading(others)
        self._reading(system.allocate(1 << 24))()  # starts the threads

    def ready(self, model: Model, tensors: list[Array], trace: str) -> Built:
        return _OnHost(model, tensors, trace, self._evict)

    def _reading(self, array: Array) -> Callable[[], object]:
        """A call in which the threads share out a read of the array."""
        count = array.nbytes // _ROW_BYTES
        rows = (
            array.view(np.uint8)[: count * _ROW_BYTES]
            .view(np.int32)
            .reshape(count, _ROW_BYTES // 4)
        )
        return self._reader.bind([rows, np.empty((count, 1), np.int32)])
