"""Writes settings into a graph, as the quantise and dequantise calls that ONNX files have too."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.compression.grids import (
    LEAST_SCALE,
    ROUNDING,
    by_channels,
    call_now,
    grid_of,
    widened,
)
from tilewright.compression.layers import against_weights, with_weights_by_name
from tilewright.compression.settings import (
    FLOAT,
    STATIC,
    TOKENS,
    WEIGHTS4,
    Setting,
    Settings,
    shortcuts,
)
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import channel_shape, weight_axes
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, quantized
from tilewright.ops.indexing import take
from tilewright.ops.reduction import reduce
from tilewright.ops.window import max_pool

# Rounding before these gives the same values as rounding after them.
_SELECTING = (max_pool, movement.concatenate, movement.reshape)
_TAKING_BYTES = (ew.add, *_SELECTING)


class Site(NamedTuple):
    """The bytes of a tensor cover `limits`, once each channel is multiplied by its gain."""

    limits: tuple[float, float]
    gains: tuple[float, ...]
    shape: tuple[int, ...]  # in which the gains broadcast

    @staticmethod
    def of(limits: tuple[float, float], gains: Sequence[float] | None, layer: Call) -> "Site":
        return Site(limits, tuple(gains or [1]), channel_shape(layer) if gains else ())

    def _grid(self, with_gains: bool) -> tuple[Constant, Constant]:
        low, high = self.limits
        step = max((high - low) / 255, LEAST_SCALE)
        # An even zero point can be added before rounding, which is quicker.
        zero = min(round(-low / step / 2) * 2, 254)
        scales = step / np.reshape(self.gains, self.shape) if with_gains else step
        return Constant(scales, "float32"), Constant(zero, "uint8")

    def levels(self, x: Node) -> Node:
        return build.call(quantized.quantize, x, *self._grid(True), dtype="uint8", **ROUNDING)

    def values(self, levels: Node, undoes_gains: bool = True) -> Node:
        return build.call(quantized.dequantize, levels, *self._grid(undoes_gains), dtype="float32")

    def before(self, call: Call) -> list["Site"]:
        """Those of the arguments of a call that only selects values, if they have any."""
        if not self.shape or (
            call.op is max_pool and call.attrs["channels_last"] == (len(self.shape) == 1)
        ):
            return [self] * len(call.args)
        if call.op is not movement.concatenate or call.attrs["axis"] != call.rank - len(self.shape):
            return []
        ends = np.cumsum([x.shape[call.attrs["axis"]] for x in call.args])
        return [
            self._replace(gains=tuple(x.tolist()))
            for x in np.split(np.array(self.gains), ends[:-1])
        ]


def input_site(layer: Call, setting: Setting) -> Site | None:
    limits = setting.input_range if setting.precision == STATIC else None
    return limits and Site.of(limits, setting.gains, layer)


def by_tokens(x: Node, setting: Setting) -> Node:
    """It gives about `x` times the gains."""
    gains, zero = Constant(setting.gains, "float32"), setting.token_zero
    scales = build.call(quantized.row_scales, x, gains, zero=zero)
    levels = build.call(quantized.quantize_rows, x, gains, scales, zero=zero)
    return build.call(
        quantized.dequantize, levels, scales, Constant(zero, "uint8"), dtype="float32"
    )


class Quantizer:
    """It remembers each layer's weights, since the guard writes one graph after another."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tables = functools.cache(lambda table: by_channels(table, 0).rounded())
        self._weights: dict[tuple[Call, str], tuple[Node, Node | None]] = {}

    def graph(self, settings: Settings) -> Graph:
        named = with_weights_by_name(self._graph)
        active = {named[name]: x for name, x in settings.items() if x.precision != FLOAT}
        sites, levels = self._sites(active), functools.cache(Site.levels)

        def rule(call: Call, args: list[Node]) -> Node:
            setting = active.get(call)
            if setting:
                return self._layer(call, args, setting, levels)
            if call.op in _TAKING_BYTES:
                pairs = zip(call.args, args, strict=True)
                args = [
                    sites[old].values(levels(sites[old], x)) if old in sites else x
                    for old, x in pairs
                ]
            return build.recall(call, args)

        return self._graph.rebuild(rule)

    def _sites(self, settings: dict[Call, Setting]) -> dict[Node, Site]:
        """The tensors that are kept only as bytes, since no user needs more."""
        calls, uses = self._graph.calls(), self._graph.use_counts()
        grids = {x: input_site(x, y) for x, y in settings.items()}
        exact = {x for y in calls if not grids.get(y) and y.op not in _TAKING_BYTES for x in y.args}
        exact.update(self._graph.outputs.values())
        sites = {x.args[0]: site for x, site in grids.items() if site}
        for layer, result in shortcuts(self._graph).items():
            if layer in settings and (limits := settings[layer].output_range):
                sites[result] = Site.of(limits, settings[layer].output_gains, layer)
        for call in reversed(calls):
            if call.op in _SELECTING and call in sites and call not in exact:
                pairs = zip(call.args, sites[call].before(call), strict=False)
                sites |= {x: site for x, site in pairs if uses[x] == 1}
        return {x: site for x, site in sites.items() if x not in exact}

    def _layer(self, layer: Call, args: list[Node], setting: Setting, levels: Any) -> Node:
        weights, correction = self.weights(layer, setting)
        if layer.op is take:
            return build.recall(layer, [weights, args[1]])
        data = args[0]
        if setting.precision == TOKENS:
            data = by_tokens(data, setting)
        elif site := input_site(layer, setting):
            data = site.values(levels(site, data), undoes_gains=False)
        result = build.recall(layer, [data, weights])
        return build.call(ew.add, result, correction) if correction else result

    def weights(self, layer: Call, setting: Setting) -> tuple[Node, Node | None]:
        """The layer's narrow weights, and what to add for the mean error that they cause."""
        if layer.op is take:
            return self._tables(layer.args[0]), None
        if (key := (layer, setting.precision)) not in self._weights:
            grid = grid_of(layer, setting.precision == WEIGHTS4, setting.gains)
            narrow, correction = grid.rounded(setting.nudges), None
            if setting.means:
                lost = call_now(ew.subtract, grid.exact, widened(narrow))
                means = against_weights(np.multiply(setting.means, setting.gains or 1), layer)
                others = tuple(k for k in range(lost.rank) if k != weight_axes(layer)[0])
                lost = call_now(ew.multiply, lost, Constant(means))
                sums = call_now(reduce, lost, axes=others, combiner="add")
                correction = build.reshape_inferring(sums, channel_shape(layer))
            self._weights[key] = narrow, correction
        return self._weights[key]
