"""Trains a compressed graph's weights, so that it gives the original's results again."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tilewright import arith
from tilewright.compression import measuring
from tilewright.compression.quantizing import Quantizer
from tilewright.compression.settings import Settings
from tilewright.compression.trainable import trainable, with_weights
from tilewright.errors import Error
from tilewright.exporters.pytorch import TorchGraph
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, Var
from tilewright.loop.evaluate import Array
from tilewright.target import Target

# The share of a tensor's typical size that one step may move it by. The best is found by trial.
_RATES = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4)
_TRIAL_STEPS, _WARM_STEPS, _LEAST_SIZE = 6, 6, 0.05
_MOST_BATCH, _BATCH_ELEMENTS = 32, 1 << 27
_VALIDATED_EVERY, _MOST_VALIDATED = 8, 64


@dataclass(frozen=True)
class Distilled:
    """The losses are relative squared errors, on samples that were not trained on."""

    weights: dict[str, Array]
    first_loss: float
    last_loss: float
    steps: int


def distil(
    graph: Graph, settings: Settings, epochs: int, judge: measuring.Judge, target: Target
) -> Distilled:
    """It keeps the weights of the best epoch, which may be those that it began with."""
    student = _Student(graph, settings, judge, target)
    numbers = judge.samples.calibration
    checked = numbers[::_VALIDATED_EVERY][:_MOST_VALIDATED]
    trained = sorted({*numbers} - {*checked}) or numbers
    rng = np.random.default_rng(0)
    with torch.enable_grad():
        best, kept = (first := student.loss(checked)), student.copy()
        trial = list(student.batches(trained, rng))[:_TRIAL_STEPS]
        losses: dict[float, float] = {}
        for rate in _RATES:
            optimizer = student.optimizer()
            for step in range(_TRIAL_STEPS):
                student.step(optimizer, trial[step % len(trial)], rate * (step + 1) / _TRIAL_STEPS)
            losses[rate] = student.loss(checked)
            student.restore(kept)
            if min(losses.values()) < min(losses[rate], first):
                break
        rate, optimizer, steps = min(losses, key=losses.__getitem__), student.optimizer(), 0
        for epoch in range(epochs):
            batches = list(student.batches(trained, rng))
            for number, batch in enumerate(batches):
                steps += 1
                fading = (1 + math.cos(math.pi * (epoch + number / len(batches)) / epochs)) / 2
                student.step(optimizer, batch, rate * fading * min(steps / _WARM_STEPS, 1))
            if (loss := student.loss(checked)) < best:
                best, kept = loss, student.copy()
    return Distilled({name: x.numpy() for name, x in kept.items()}, first, best, steps)


class _Student:
    """Compiled code computes whatever no weight affects, such as masks, and torch does the rest."""

    def __init__(self, graph: Graph, settings: Settings, judge: measuring.Judge, target: Target):
        constants = trainable(graph)
        variables = {name: Var(name, x.type) for name, x in constants.items()}
        graph = Quantizer(with_weights(graph, variables)).graph(settings)
        moving: set[Node] = {*variables.values()}
        calls: list[Call] = []
        for call in graph.calls():
            if moving.intersection(call.args):
                moving.add(call)
                calls.append(call)
        self._outputs = {
            k: x for k, x in graph.results.items() if x in moving and "float" in x.dtype
        }
        if not self._outputs:
            raise Error("distilling needs a floating-point output that the weights affect")
        given = [x for call in calls for x in call.args if x not in moving]
        self._given = [
            x for x in dict.fromkeys([*graph.inputs, *given]) if not isinstance(x, Constant)
        ]
        self._probe = measuring.build(graph, target, {str(k): x for k, x in enumerate(self._given)})
        inputs = [*variables.values(), *self._given]
        self._forward = TorchGraph(inputs, list(self._outputs.values()))
        self._weights = {k: torch.tensor(x.array, requires_grad=True) for k, x in constants.items()}
        self._judge = judge
        elements = sum(arith.estimate(call.type.size) for call in calls if call.rank)
        self._batch = min(max(_BATCH_ELEMENTS // elements, 1), _MOST_BATCH)

    def copy(self) -> dict[str, Any]:
        return {name: x.detach().clone() for name, x in self._weights.items()}

    def restore(self, weights: Mapping[str, Any]) -> None:
        for name, x in self._weights.items():
            x.detach().copy_(weights[name])

    def optimizer(self) -> Any:
        groups = []
        for x in self._weights.values():
            is_bias = x.numel() == max(x.shape)
            size = max(float(x.detach().square().mean().sqrt()), _LEAST_SIZE * is_bias)
            groups.append({"params": [x], "size": size})
        return torch.optim.Adam(groups, fused=True, eps=1e-12)

    def batches(self, numbers: Sequence[int], rng: np.random.Generator) -> Iterator[list[int]]:
        """Each of samples with equal shapes."""
        waiting = defaultdict(list)
        for number in rng.permutation(numbers).tolist():
            shapes = self._judge.samples.shapes(number)
            waiting[shapes].append(number)
            rows = shapes[0][0] if len(shapes[0]) > 1 else 1
            if len(waiting[shapes]) * rows >= self._batch:
                yield waiting.pop(shapes)
        yield from waiting.values()

    def _loss(self, batch: Sequence[int]) -> Any:
        judge = self._judge
        given = [self._probe.run(judge.samples[k]).values() for k in batch]
        stacks = [torch.from_numpy(np.stack(arrays)) for arrays in zip(*given, strict=True)]
        results = torch.vmap(lambda *x: self._forward(*self._weights.values(), *x))(*stacks)
        expected, total = list(map(judge.expected, batch)), 0
        for name, result in zip(self._outputs, results, strict=True):
            wanted = torch.from_numpy(np.stack([each[name] for each in expected]))
            is_finite = wanted.isfinite()
            off, size = (x.where(is_finite, 0).square().sum() for x in (result - wanted, wanted))
            total = total + off / size.clamp(min=1e-30)
        return total

    def loss(self, numbers: Sequence[int]) -> float:
        with torch.no_grad():
            batches = list(self.batches(numbers, np.random.default_rng(0)))
            mean = sum(float(self._loss(batch)) * len(batch) for batch in batches) / len(numbers)
        return mean if math.isfinite(mean) else math.inf

    def step(self, optimizer: Any, batch: Sequence[int], rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = rate * group["size"]
        optimizer.zero_grad()
        self._loss(batch).backward()
        optimizer.step()
