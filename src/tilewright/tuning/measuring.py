"""Builds one kernel on its own, to be timed."""

import functools

import numpy as np

from tilewright import arith, pipeline
from tilewright.bench.racing import Built, Race, Result, made_up
from tilewright.bench.tracks import track_for
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.ir import Constant, Node, Var
from tilewright.graph.kernel import opaque_calls
from tilewright.loop.expr import Buffer
from tilewright.ops.operator import TensorType
from tilewright.runtime.program import Program
from tilewright.target import Target
from tilewright.tuning.tasks import Point, Task


def _flat(buffer: Buffer) -> TensorType:
    return TensorType((arith.estimate(arith.product(buffer.outer_shape)),), buffer.dtype)


class Harness:
    """Makes programs of one task's schedules. Tensors are passed flat, at typical sizes."""

    def __init__(self, task: Task) -> None:
        self._task, function, rng = task, task.function, np.random.default_rng(0)
        self._args: list[Node] = []
        for buffer in function.inputs:
            if buffer in function.constants:
                values = made_up(arith.estimate(buffer.size), buffer.dtype, rng)
                self._args.append(Constant(values.reshape(list(map(arith.estimate, buffer.shape)))))
            else:
                self._args.append(Var(buffer.name, _flat(buffer)))
        sizes = (size for buffer in function.params for size in buffer.shape + buffer.outer_shape)
        self._symbols = arith.symbols(leaf for size in sizes for leaf in arith.leaves(size))
        self._inputs = [x for x in self._args if isinstance(x, Var)]
        self._inputs += [
            Var(f"size{k}", TensorType((x,), "uint8")) for k, x in enumerate(self._symbols)
        ]

    def program(self, point: Point) -> tuple[Program, str]:
        """With it comes its trace."""
        function, trace = self._task.scheduled(point)
        results = opaque_calls(function.name, function, self._args, [*map(_flat, function.outputs)])
        credit(results, "tuning")
        graph = Graph(tuple(self._inputs), {str(k): node for k, node in enumerate(results)})
        return pipeline.build(graph, self._task.target), trace.to_json()

    def sizes(self, program: Program) -> dict[str, int]:
        return {
            name: x.typical for name, x in zip(program.manifest.symbols, self._symbols, strict=True)
        }


class _Stage:
    def __init__(self, bench: "Bench", task: Task) -> None:
        self.harness = Harness(task)
        default, trace = self.harness.program(task.default)
        self.race = Race(bench.track, default, self.harness.sizes(default))
        self.race.default.trace = trace
        self.rival = task.default.signature, self.race.default


class Bench:
    """Builds and measures in this process. `track_for` explains its arguments."""

    def __init__(self, target: Target, threads: int, other_bytes: int) -> None:
        self.track = track_for(target, threads, other_bytes)
        self._stage = functools.lru_cache(maxsize=4)(functools.partial(_Stage, self))

    def race(self, task: Task) -> Race:
        return self._stage(task).race

    def build(self, task: Task, point: Point) -> Built:
        program, trace = self._stage(task).harness.program(point)
        built = self.race(task).ready(program)
        built.trace = trace
        return built

    def build_rival(self, task: Task, point: Point) -> Built:
        stage = self._stage(task)
        if stage.rival[0] != point.signature:
            stage.rival = point.signature, self.build(task, point)
        return stage.rival[1]

    def measure(self, task: Task, built: Built, rival: Built) -> Result:
        return self.race(task).measure(built, rival)
