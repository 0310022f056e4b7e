"""Finds which channels of which tensors can only be removed together.

Each output channel of a layer gets a number, and each tensor carries those numbers along one axis.
Numbers that meet are tied into one unit. A unit that meets anything unknown is tied to `FIXED`.
"""

import math
from typing import NamedTuple

import numpy as np

from tilewright import arith
from tilewright.compression.layers import groups_of, is_layer, weights_of
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import channel_axis
from tilewright.graph.passes.layout import matching_runs
from tilewright.loop.evaluate import Array
from tilewright.ops import indexing, movement, normalization, reduction, window
from tilewright.ops.elementwise import POINTWISE
from tilewright.ops.matmul import matmul

FIXED = 0
_POOLS = (window.max_pool, window.sum_pool, window.average_pool)
_ALONG_AXES = (
    *(reduction.reduce, reduction.mean),
    *(normalization.softmax, normalization.log_softmax, normalization.normalize),
)


class Channels(NamedTuple):
    axis: int
    units: Array


def find_channels(graph: Graph) -> dict[Node, Channels]:
    """For each tensor that has any."""
    tracer = _Tracer()
    for call in graph.calls():
        tracer.visit(call)
    tracer.fix(*graph.outputs.values())
    roots = np.array(list(map(tracer.root, range(len(tracer.parents)))))
    return {node: Channels(axis, roots[units]) for node, (axis, units) in tracer.found.items()}


def aligned_axis(operand: Node, axis: int, rank: int) -> int | None:
    """The operand's axis under `axis` of a broadcast result, unless it is the same all along it."""
    own = axis - rank + operand.rank
    return own if own >= 0 and operand.shape[own] != 1 else None


class _Tracer:
    def __init__(self) -> None:
        self.parents = [FIXED]
        self.found: dict[Node, Channels] = {}

    def root(self, unit: int) -> int:
        while self.parents[unit] != unit:
            self.parents[unit] = unit = self.parents[self.parents[unit]]
        return unit

    def _tie(self, first: Array, second: Array | int) -> None:
        pairs = np.stack(np.broadcast_arrays(first, second), -1).reshape(-1, 2)
        for pair in np.unique(pairs, axis=0).tolist():
            low, high = sorted(map(self.root, pair))
            self.parents[high] = low

    def fix(self, *nodes: Node) -> None:
        for node in nodes:
            if node in self.found:
                self._tie(self.found[node].units, FIXED)

    def visit(self, call: Call) -> None:
        found = None
        if is_layer(call):
            found = self._layer(call)
        elif any(arg in self.found for arg in call.args):
            found = self._follow(call)
            if found is None:
                self.fix(*call.args)
        if found is not None:
            self.found[call] = found

    def _layer(self, layer: Call) -> Channels:
        axis, groups, start = channel_axis(layer), groups_of(layer), len(self.parents)
        self.parents += range(start, start + math.prod(weights_of(layer).shape[:2]))
        units, data = np.arange(start, len(self.parents)), self.found.get(layer.args[0])
        if data and data.axis != axis:
            self.fix(layer.args[0])
        if groups > 1:
            # Only whole groups go, so that the rest keep the shape that their kernel suits.
            firsts = units.reshape(groups, -1)[:, :1]
            self._tie(units.reshape(groups, -1), firsts)
            self._tie(
                firsts, data.units.reshape(groups, -1) if data and data.axis == axis else FIXED
            )
        return Channels(axis, units)

    def _follow(self, call: Call) -> Channels | None:
        op, attrs = call.op, call.attrs
        if op in POINTWISE or op in _ALONG_AXES or op in (matmul, movement.broadcast_to):
            found = self._broadcast(call)
            mixed = (call.rank - 2, call.rank - 1) if op is matmul else attrs.get("axes", ())
            return None if found is None or found.axis in mixed else found
        if op is movement.concatenate:
            return self._joined(call)
        first = self.found.get(call.args[0])
        if first is None or any(arg in self.found for arg in call.args[1:]):
            return None
        axis, units = first
        if op in _POOLS:
            return first if axis == (call.rank - 1 if attrs["channels_last"] else 1) else None
        if op is movement.transpose:
            return Channels(attrs["order"].index(axis), units)
        if op is movement.reshape:
            return self._reshaped(call, first)
        if op is movement.pad:
            return first if attrs["before"][axis] == attrs["after"][axis] == 0 else None
        if op is movement.strided_slice:
            start, count = attrs["starts"][axis], call.shape[axis]
            is_plain = (
                isinstance(start, int) and isinstance(count, int) and attrs["steps"][axis] == 1
            )
            return Channels(axis, units[start : start + count]) if is_plain else None
        if op is indexing.take and attrs["axis"] != axis and not attrs.get("batch_axes"):
            return Channels(axis + (call.rank - call.args[0].rank) * (axis > attrs["axis"]), units)
        return None

    def _broadcast(self, call: Call) -> Channels | None:
        known = {x: self.found[x] for x in call.args if x in self.found}
        axes = {found.axis + call.rank - x.rank for x, found in known.items()}
        axis, units = axes.pop(), next(iter(known.values())).units
        if axes or any(len(found.units) != call.shape[axis] for found in known.values()):
            return None
        for x in call.args:
            if x in known:
                self._tie(units, known[x].units)
            elif aligned_axis(x, axis, call.rank) is not None and not isinstance(x, Constant):
                return None
        return Channels(axis, units)

    def _joined(self, call: Call) -> Channels | None:
        axis = call.attrs["axis"]
        if not any(self.found[x].axis == axis for x in call.args if x in self.found):
            return self._broadcast(call)
        parts = []
        for x in call.args:
            found, count = self.found.get(x), x.shape[axis]
            if not isinstance(count, int) or (found and found.axis != axis):
                return None
            parts.append(found.units if found else np.full(count, FIXED))
        return Channels(axis, np.concatenate(parts))

    def _reshaped(self, call: Call, source: Channels) -> Channels | None:
        runs = matching_runs(call.args[0].shape, call.shape) or []
        old, new = next((run for run in runs if source.axis in run[0]), ([], []))
        sizes = [[call.args[0].shape[k] for k in old], [call.shape[k] for k in new]]
        if not old or not all(isinstance(size, int) for run in sizes for size in run):
            return None
        before, after = ([arith.estimate(size) for size in run] for run in sizes)
        spread = source.units.reshape([-1 if k == source.axis else 1 for k in old])
        units = np.broadcast_to(spread, before).reshape(after)
        roots = np.vectorize(self.root)(units)
        lines = [np.moveaxis(roots, k, 0).reshape(after[k], -1) for k in range(len(after))]
        # If no axis has them yet, heads do, which come just before the width of a head.
        own = next((k for k, x in enumerate(lines) if (x == x[:, :1]).all()), len(after) - 2)
        self._tie(lines[own], lines[own][:, :1])
        return Channels(new[own], lines[own][:, 0])
