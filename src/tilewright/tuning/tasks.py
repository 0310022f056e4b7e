"""A task is one distinct kernel, with the space of its schedules."""

import copy
import json
import random
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from tilewright import pipeline
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.kernels.cpu.lines import with_chains
from tilewright.kernels.default import draft, finish
from tilewright.kernels.layers import Layer
from tilewright.loop.stmt import Function
from tilewright.program.records import workload_key
from tilewright.progress import untracked
from tilewright.runtime.program import Program
from tilewright.schedule import Trace
from tilewright.schedule.template import Site
from tilewright.target import Target
from tilewright.tuning.cpu_layers import cpu_space
from tilewright.tuning.gpu_layers import gpu_space
from tilewright.tuning.spaces import Decisions

_CHAIN = "chain"


@dataclass(frozen=True, eq=False)
class Point:
    """One schedule of a task. Points with equal `signature`s are the same schedule."""

    decisions: Decisions
    layers: list[Layer]
    cycles: float
    features: dict[str, float]

    @property
    def signature(self) -> str:
        return json.dumps([asdict(layer) for layer in self.layers])


class Task:
    """A knob is called by its layer's number and its own name. No decisions give the default."""

    def __init__(self, function: Function, target: Target, weight: int = 1) -> None:
        self.function, self.target, self.weight = function, target, weight
        self.key = workload_key(function)
        self.name = f"{function.name} {list(function.outputs[0].shape)}"
        self._draft, layers = draft(function, target)
        space_of = gpu_space if target.gpu else cpu_space
        self.spaces = [
            space_of(x, Site(self._draft.function, list(map(self._draft.block, x.blocks))), target)
            for x in layers
        ]
        self.knobs: dict[str, list[Any]] = {
            f"{number}.{name}": values
            for number, space in enumerate(self.spaces)
            for name, values in space.knobs.items()
        }
        if len(with_chains(self._draft, layers, target, 1)) < len(layers):
            self.knobs[_CHAIN] = [0, 1, *(target.threads * n for n in (1, 2, 4, 8))]
        default = self.point({})
        assert default is not None
        self.default = default

    def point(self, decisions: Decisions) -> Point | None:
        """None if the decisions are not in this space, or do not fit together."""
        if any(value not in self.knobs.get(name, ()) for name, value in decisions.items()):
            return None
        found, features = [], dict[str, float]()
        for number, space in enumerate(self.spaces):
            own = self.own(decisions, number)
            candidate = space.candidate(own)
            if candidate is None:
                return None
            found.append(candidate)
            features |= dict(candidate.features) if own or not features else {}
        layers = [candidate.layer for candidate in found]
        layers = with_chains(self._draft, layers, self.target, decisions.get(_CHAIN))
        features["bands"] = sum(layer.parameters.get("bands", 0) for layer in layers)
        return Point(decisions, layers, sum(candidate.cycles for candidate in found), features)

    @staticmethod
    def own(decisions: Decisions, layer: int) -> Decisions:
        prefix = f"{layer}."
        return {k.removeprefix(prefix): v for k, v in decisions.items() if k.startswith(prefix)}

    def sample(self, rng: random.Random, share: float = 1) -> Decisions:
        """Draws about that share of the knobs."""
        return {
            name: rng.choice(values) for name, values in self.knobs.items() if rng.random() < share
        }

    def mutate(self, decisions: Decisions, rng: random.Random) -> Decisions:
        changed = dict(decisions)
        for name in rng.choices(list(self.knobs), k=rng.choice((1, 1, 2, 3))):
            changed[name] = rng.choice(self.knobs[name])
            if name in decisions and rng.random() < 0.2:
                del changed[name]
        return changed

    def scheduled(self, point: Point) -> tuple[Function, Trace]:
        schedule = finish(copy.copy(self._draft), point.layers, self.target)
        return schedule.function, schedule.trace


def require_tunable(target: Target) -> None:
    if target.engine:
        raise Error(
            f"{target.engine} chooses its own kernels; tune for {target.device.kind} instead"
        )


def require_host(target: Target) -> None:
    require_tunable(target)
    target.device.require()
    if not (target.gpu or target.isa.runs_here):
        raise Error(f"tuning measures on this machine, which cannot run {target.isa.name} code")


def extract_tasks(graph: Graph, target: Target) -> tuple[list[Task], Program]:
    """The tasks of an optimised graph, and its program with default schedules."""
    uses: Counter[Function] = Counter()
    program = pipeline.build(graph, target, untracked, lambda function: uses.update([function]))
    tasks: dict[str, Task] = {}
    for function, count in uses.items():
        if (key := workload_key(function)) not in tasks:
            tasks[key] = Task(function, target, 0)
        tasks[key].weight += count
    return [task for task in tasks.values() if task.knobs], program
