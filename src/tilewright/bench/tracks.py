"""Where kernels are timed. On a CPU, the caches are as they would be in a model."""

import time
from collections.abc import Callable

import numpy as np

from tilewright import arith, pipeline
from tilewright.bench.racing import Built, Track
from tilewright.graph import build
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.ir import Var
from tilewright.ops.operator import TensorType
from tilewright.ops.reduction import reduce
from tilewright.runtime import ndarray, system
from tilewright.runtime.context import Array
from tilewright.runtime.host import HostRunner
from tilewright.runtime.model import Model
from tilewright.target import Target

_ROW_BYTES, _MOST_EVICTED_BYTES = 1 << 14, 1 << 26


class _OnHost(Built):
    def __init__(self, model: Model, tensors: list[Array], evict: Callable[[], object]) -> None:
        assert isinstance(model.runner, HostRunner)
        self._tensors, self._evict = tensors, evict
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


class _Host(Track):
    def __init__(self, target: Target, threads: int, other_bytes: int) -> None:
        super().__init__(threads, target.precision)
        rows = Var("rows", TensorType((arith.Symbol("count"), _ROW_BYTES // 4), "int32"))
        peaks = build.call(reduce, rows, axes=(1,), combiner="max")
        credit([peaks], "tuning")
        self._reader = Model(pipeline.build(Graph((rows,), {"peaks": peaks}), target), threads)
        others = system.allocate(min(other_bytes, _MOST_EVICTED_BYTES) + _ROW_BYTES)
        others[:] = 1
        self._evict = self._reading(others)
        self._reading(system.allocate(1 << 24))()  # starts the threads

    def ready(self, model: Model, tensors: list[Array]) -> Built:
        return _OnHost(model, tensors, self._evict)

    def _reading(self, array: Array) -> Callable[[], object]:
        """A call in which the threads share out a read of the array."""
        count = array.nbytes // _ROW_BYTES
        rows = (
            array.view(np.uint8)[: count * _ROW_BYTES]
            .view(np.int32)
            .reshape(count, _ROW_BYTES // 4)
        )
        return self._reader.bind([rows, np.empty((count, 1), np.int32)])


class _OnDevice(Built):
    def __init__(self, model: Model, tensors: list[Array]) -> None:
        self._model, count = model, len(model.inputs)
        self._inputs = [ndarray.array(x, model.device) for x in tensors[:count]]
        self._outputs = tensors[count:]

    def run(self) -> None:
        outputs = [ndarray.array(x, self._model.device) for x in self._outputs]
        self._model.bind(self._inputs + outputs)()
        for own, result in zip(self._outputs, outputs, strict=True):
            own[...] = result.numpy()

    def seconds(self) -> float:
        return float(self._model.runner.time_steps(self._inputs).sum())


class _Device(Track):
    def ready(self, model: Model, tensors: list[Array]) -> Built:
        return _OnDevice(model, tensors)


def track_for(target: Target, threads: int, other_bytes: int) -> Track:
    """`other_bytes` are the weights that a model reads between two runs of one of its kernels."""
    return _Device(threads, target.precision) if target.gpu else _Host(target, threads, other_bytes)
