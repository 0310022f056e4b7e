"""Builds one kernel on its own, and times it beside a rival."""

import functools
import statistics
import time
from dataclasses import dataclass

import numpy as np

from tilewright import arith, pipeline
from tilewright.bench.timing import relative_error
from tilewright.bench.tolerance import FAST_TOLERANCE
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.ir import Constant, Node, Var
from tilewright.graph.kernel import opaque_calls
from tilewright.loop import primitives
from tilewright.loop.expr import Buffer
from tilewright.ops.operator import TensorType
from tilewright.runtime import system
from tilewright.runtime.context import Array
from tilewright.runtime.model import Model
from tilewright.target import Target
from tilewright.tuning.tasks import Point, Task

_TOLERANCE = 2e-5
# The fewest pairs of runs and the seconds to spend: on every candidate, and on one that looks good.
_GLANCE, _SECOND_LOOK = (3, 0.015), (9, 0.06)
PROMISING = 0.98
# A schedule that takes this many times as long as its rival runs only once.
_HOPELESS = 3


@dataclass(frozen=True)
class Result:
    """`ratio` is the time over the rival's."""

    trace: str | None = None
    seconds: float | None = None
    ratio: float | None = None
    failure: str | None = None


class Built:
    """One schedule of a task, on arrays that it shares with the others."""

    trace: str

    def run(self) -> None:
        raise NotImplementedError

    def seconds(self) -> float:
        raise NotImplementedError


class Bench:
    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self._stage = functools.lru_cache(maxsize=4)(functools.partial(_Stage, self))

    def ready(self, model: Model, tensors: list[Array], trace: str) -> Built:
        raise NotImplementedError

    def build(self, task: Task, point: Point) -> Built:
        return self._stage(task).built(point)

    def build_rival(self, task: Task, point: Point) -> Built:
        stage = self._stage(task)
        if stage.rival[0] != point.signature:
            stage.rival = point.signature, stage.built(point)
        return stage.rival[1]

    def measure(self, task: Task, built: Built, rival: Built) -> Result:
        stage = self._stage(task)
        seconds, ratio = self._race(built, rival, *_GLANCE)
        if ratio < 1:
            # Only fresh timings count, or luck would pick the winners.
            seconds, ratio = self._race(built, rival, *_SECOND_LOOK)
        allowed = FAST_TOLERANCE if self._target.precision == "fast" else _TOLERANCE
        if (
            ratio < 1
            and not (error := relative_error(stage.answer(built), stage.expected)) <= allowed
        ):
            return Result(built.trace, failure=f"its result is off by {error:.1e}")
        return Result(built.trace, float(seconds), float(ratio))

    def _race(self, built: Built, rival: Built, pairs: int, seconds: float) -> tuple[float, float]:
        times: list[list[float]] = []
        deadline = time.perf_counter() + seconds
        while len(times) < pairs or time.perf_counter() < deadline:
            order = 1 if len(times) % 2 else -1
            times.append([x.seconds() for x in [built, rival][::order]][::order])
            if len(times) == 1 and times[0][0] > _HOPELESS * times[0][1]:
                break
        ours, usual = np.quantile(times, 0.25, axis=0)
        # A gain must show both between neighbouring runs, and when the machine is at its quietest.
        return ours, max(ours / usual, statistics.median(first / second for first, second in times))

    def model(self, graph: Graph) -> Model:
        credit(graph.outputs.values(), "tuning")
        return Model(pipeline.build(graph, self._target), self._threads)


class _Stage:
    """The arrays on which one task's candidates run. Tensors are passed flat, at typical sizes."""

    def __init__(self, bench: Bench, task: Task) -> None:
        self._bench, self._task, self.function = bench, task, task.function
        function, rng = task.function, np.random.default_rng(0)
        self._args: list[Node] = []
        arrays: dict[Var, Array] = {}
        for buffer in function.inputs:
            array = _empty(buffer)
            array[:] = _values(array.size, buffer.dtype, rng)
            if buffer in function.constants:
                self._args.append(Constant(array.reshape(list(map(arith.estimate, buffer.shape)))))
            else:
                self._args.append(var := Var(buffer.name, TensorType(array.shape, buffer.dtype)))
                arrays[var] = array
        self._outputs = list(map(_empty, function.outputs))
        sizes = (size for buffer in function.params for size in buffer.shape + buffer.outer_shape)
        for symbol in arith.symbols(leaf for size in sizes for leaf in arith.leaves(size)):
            arrays[Var(f"size{len(arrays)}", TensorType((symbol,), "uint8"))] = np.zeros(
                symbol.typical, "uint8"
            )
        self._inputs = arrays
        self.rival = task.default.signature, self.built(task.default)
        self.expected = self.answer(self.rival[1])

    def built(self, point: Point) -> Built:
        function, trace = self._task.scheduled(point)
        types = [TensorType(array.shape, array.dtype.name) for array in self._outputs]
        results = opaque_calls(function.name, function, self._args, types)
        graph = Graph(tuple(self._inputs), {str(k): node for k, node in enumerate(results)})
        tensors = [*self._inputs.values(), *self._outputs]
        return self._bench.ready(self._bench.model(graph), tensors, trace.to_json())

    def answer(self, built: Built) -> list[Array]:
        for array in self._outputs:
            array.view(np.uint8)[:] = 0
        built.run()
        return [array.copy() for array in self._outputs]


def _empty(buffer: Buffer) -> Array:
    nbytes = arith.estimate(arith.product(buffer.outer_shape)) * primitives.itemsize(buffer.dtype)
    return system.allocate(nbytes).view(buffer.dtype)


def _values(count: int, dtype: str, rng: np.random.Generator) -> Array:
    """Integers are 0 or 1, which suits indices and masks alike."""
    uniform = rng.random(count, np.float32)
    return uniform - 0.45 if primitives.is_float(dtype) else uniform < 0.9
