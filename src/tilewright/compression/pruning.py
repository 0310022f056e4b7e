"""Chooses the channels that matter least, and takes them out of every tensor that has them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.compression.channels import FIXED, aligned_axis, find_channels
from tilewright.compression.layers import array_of, groups_of, is_layer, layers_of, weights_of
from tilewright.compression.statistics import Statistics
from tilewright.errors import Error
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import channel_axis, channel_shape, weight_axes
from tilewright.loop.evaluate import Array
from tilewright.ops import movement
from tilewright.ops.elementwise import add
from tilewright.ops.operator import with_item


@dataclass(frozen=True)
class Pruning:
    """`shares` replace `share` for some layers, by name.

    Channels stay a `multiple`, or with 0 a multiple of the target's vector.
    """

    share: float = 0
    latency: float | None = None
    shares: dict[str, float] = field(default_factory=dict)
    multiple: int = 0
    rounds_up: bool = False
    by_weights: bool = False


@dataclass(frozen=True)
class Cut:
    """The channels that a layer keeps. `shift` stands in for the mean of its lost inputs."""

    in_indices: list[int]
    out_indices: list[int]
    shift: list[float] | None = None


@dataclass(frozen=True, eq=False)
class Cell:
    """Units that lie in the same tensors, most important first. It keeps one of `counts`."""

    units: Array
    importance: Array
    counts: list[int]
    layers: list[str]  # that make them


class Pruner:
    """Until `found` has the statistics of the layers' data, it goes by the size of weights."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.found = graph, dict[Node, Statistics]()
        self.layers, self.channels = layers_of(graph), find_channels(graph)
        self._size = 1 + max(int(x.units.max(initial=0)) for x in self.channels.values())

    def inputs(self, layer: Call) -> Array:
        """The units of its input channels."""
        found = self.channels.get(layer.args[0])
        if found and found.axis == channel_axis(layer):
            return found.units
        return np.full(weights_of(layer).shape[2] * groups_of(layer), FIXED)

    def _importance(self) -> Array:
        """The share of their results' variance that a unit gives the layers that read it."""
        total = np.zeros(self._size)
        for layer in self.layers.values():
            weights = weights_of(layer)
            if not self.found:
                units, sizes = self.channels[layer].units, np.abs(weights).sum((2, 3)).ravel()
            elif groups_of(layer) == 1:
                units = self.inputs(layer)
                sizes = np.einsum("goit,goit->i", weights, weights)
                sizes = sizes * self.found[layer.args[0]].variances
            else:
                continue
            np.add.at(total, units, sizes / (sizes.sum() or 1))
        return total

    def cells(self, multiple: int) -> list[Cell]:
        """Each tensor is made of whole cells, so its channels stay a multiple of `multiple`."""
        marks, rng = np.zeros(self._size, np.int64), np.random.default_rng(0)
        widths, is_free = np.full(self._size, np.inf), np.arange(self._size) != FIXED
        for node, (_, units) in self.channels.items():
            counts = np.bincount(units, minlength=self._size)
            marks += counts * rng.integers(2**40)
            if isinstance(node, Call) and is_layer(node):
                widths = np.where(counts, np.minimum(widths, counts), widths)
        members = defaultdict(list)
        for unit in np.flatnonzero(is_free & (widths < np.inf)):
            members[marks[unit]].append(unit)
        importance, cells = self._importance(), []
        for units in map(np.array, members.values()):
            units = units[np.argsort(-importance[units], kind="stable")]
            step = multiple // math.gcd(multiple, int(widths[units[0]]))
            makers = [k for k, x in self.layers.items() if units[0] in self.channels[x].units]
            cells.append(
                Cell(units, importance[units], [*range(step, len(units), step), len(units)], makers)
            )
        return cells

    def cuts(self, counts: Mapping[Cell, int]) -> dict[str, Cut]:
        is_kept, cuts = np.ones(self._size, bool), {}
        for cell, count in counts.items():
            is_kept[cell.units[count:]] = False
        for name, layer in self.layers.items():
            inputs, outputs = is_kept[self.inputs(layer)], is_kept[self.channels[layer].units]
            shift = None
            if self.found and groups_of(layer) == 1 and not inputs.all():
                lost = self.found[layer.args[0]].means * ~inputs
                shift = (weights_of(layer)[0].sum(2) @ lost)[outputs].tolist()
            if not (inputs.all() and outputs.all()):
                cuts[name] = Cut(*(np.flatnonzero(x).tolist() for x in (inputs, outputs)), shift)  # type: ignore[call-arg, arg-type]
        return cuts

    def kept(self, cuts: Mapping[str, Cut]) -> dict[Node, Array]:
        """For each tensor with channels, whether each stays."""
        is_kept = np.ones(self._size, bool)
        for name, cut in cuts.items():
            is_kept[np.delete(self.channels[self.layers[name]].units, cut.out_indices)] = False
        masks = {node: is_kept[units] for node, (_, units) in self.channels.items()}
        for name, layer in self.layers.items():
            stays = masks[layer]
            wanted = cuts[name].out_indices if name in cuts else list(range(len(stays)))
            if np.flatnonzero(stays).tolist() != wanted or not wanted or not is_kept[FIXED]:
                raise Error(f"the channels of {name} do not agree with those that it is tied to")
        return masks

    def graph(self, cuts: Mapping[str, Cut]) -> Graph:
        masks = {node: mask for node, mask in self.kept(cuts).items() if not mask.all()}

        def rule(call: Call, args: list[Node]) -> Node:
            if is_layer(call):
                cut = cuts.get(str(call.source))
                return _layer(call, args[0], masks, cut.shift if cut else None)
            if call not in masks and not any(arg in masks for arg in call.args):
                return build.recall(call, args)
            axis = self.channels[call].axis
            mask = masks.get(call, np.ones(len(self.channels[call].units), bool))
            if call.op is movement.concatenate and axis == call.attrs["axis"]:
                return build.recall(call, args)
            changes = {}
            if "shape" in call.attrs:
                changes["shape"] = with_item(call.shape, axis, int(mask.sum()))
            if call.op is movement.strided_slice:
                starts = call.attrs["starts"]
                start = int(masks[call.args[0]][: starts[axis]].sum())
                changes["starts"] = with_item(starts, axis, start)
            for k, x in enumerate(args):
                own = aligned_axis(x, axis, call.rank)
                if isinstance(x, Constant) and x.dtype != "int64" and own is not None:
                    args[k] = Constant(x.array.compress(mask, own))
            return build.recall(call, args, **changes)

        return self._graph.rebuild(rule)


def _layer(layer: Call, data: Node, masks: Mapping[Node, Array], shift: list[float] | None) -> Node:
    weights = whole = array_of(layer.args[1])
    (outputs, inputs), changes = weight_axes(layer), {}
    if layer in masks:
        weights = weights.compress(masks[layer], outputs)
    if groups_of(layer) > 1:
        changes["groups"] = groups_of(layer) * weights.shape[outputs] // whole.shape[outputs]
    elif layer.args[0] in masks:
        weights = weights.compress(masks[layer.args[0]], inputs)
    narrower = layer.args[1] if weights is whole else Constant(weights)
    result = build.recall(layer, [data, narrower], **changes)
    if not shift:
        return result
    return build.call(add, result, Constant(np.reshape(shift, channel_shape(layer)), "float32"))


def counts_for_share(cells: list[Cell], options: Pruning) -> dict[Cell, int]:
    def count(cell: Cell) -> int:
        share = min(options.shares.get(name, options.share) for name in cell.layers)
        wanted = len(cell.units) * (1 - share)
        allowed = [n for n in cell.counts if n >= wanted - 1e-9 or not options.rounds_up]
        return min(reversed(allowed), key=lambda n: abs(n - wanted))

    return {cell: count(cell) for cell in cells}
