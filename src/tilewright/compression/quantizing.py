"""Writes settings into a graph, as the quantise and dequantise calls that ONNX files have too."""

import functools
from typing import Any

import numpy as np

from tilewright.compression.layers import against_weights
from tilewright.compression.settings import (
    FLOAT,
    STATIC,
    TOKENS,
    WEIGHTS4,
    Setting,
    Settings,
    shortcuts,
)
from tilewright.graph import build, compose
from tilewright.graph.dataflow import Graph
from tilewright.graph.folding import fold
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import channel_shape, weight_axes
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, quantized
from tilewright.ops.indexing import take
from tilewright.ops.operator import Operator, with_item
from tilewright.ops.reduction import reduce
from tilewright.ops.window import max_pool

BLOCK = 32
_LEAST_SCALE = 1e-18
_ROUNDING = {"precision": "float32", "saturate": True}
# Rounding before these gives the same values as rounding after them.
_SELECTING = (max_pool, movement.concatenate, movement.reshape)
_TAKING_BYTES = (ew.add, *_SELECTING)

Range = tuple[float, float]


def widened(x: Node) -> Node:
    """A call on constants as a constant, however large. Weights that are being trained are not."""
    return fold(x, is_forced=True) if isinstance(x, Call) else x


def _now(op: Operator, *args: Node | float, **attributes: Any) -> Node:
    return widened(build.call(op, *args, **attributes))


def on_grid(x: Node, limits: Range) -> Node:
    low, high = limits
    step = max((high - low) / 255, _LEAST_SCALE)
    grid = Constant(step, "float32"), Constant(round(-low / step), "uint8")
    levels = build.call(quantized.quantize, x, *grid, dtype="uint8", **_ROUNDING)
    return build.call(quantized.dequantize, levels, *grid, dtype="float32")


def by_tokens(x: Node, gains: Constant) -> Node:
    """It gives about `x * gains`."""
    scales = build.call(quantized.row_scales, x, gains)
    levels = build.call(quantized.quantize_rows, x, gains, scales)
    zero = Constant(quantized.ROW_ZERO, "uint8")
    return build.call(quantized.dequantize, levels, scales, zero, dtype="float32")


def _by_channels(weights: Node, axis: int) -> Node:
    others = tuple(k for k in range(weights.rank) if k != axis)
    peaks = _now(reduce, _now(ew.absolute, weights), axes=others, combiner="max")
    grid = _now(ew.maximum, _now(ew.divide, peaks, 127), _LEAST_SCALE), Constant(0, "int8")
    levels = _now(quantized.quantize, weights, *grid, dtype="int8", **_ROUNDING)
    return build.call(quantized.dequantize, levels, *grid, dtype="float32")


def _by_blocks(weights: Node, axis: int) -> Node:
    shape = weights.type.concrete_shape
    count = -(-shape[axis] // BLOCK)
    padded = compose.pad_with(weights, {axis: (0, count * BLOCK - shape[axis])})
    blocks = build.reshape(padded, (*shape[:axis], count, BLOCK, *shape[axis + 1 :]))
    low, high = (
        build.reshape(
            _now(limit, _now(reduce, blocks, axes=(axis + 1,), combiner=combiner), 0),
            with_item(shape, axis, count),
        )
        for limit, combiner in ((ew.minimum, "min"), (ew.maximum, "max"))
    )
    scales = _now(ew.maximum, _now(ew.divide, _now(ew.subtract, high, low), 15), _LEAST_SCALE)
    parts = _now(ew.negative, low), scales, Constant(0, "uint4")
    zeros = _now(quantized.quantize, *parts, dtype="uint4", **_ROUNDING)
    cut = {"axis": axis, "block": BLOCK}
    levels = _now(
        quantized.quantize_blocks, weights, scales, zeros, dtype="uint4", **cut, **_ROUNDING
    )
    return build.call(quantized.dequantize_blocks, levels, scales, zeros, dtype="float32", **cut)


class Quantizer:
    """It remembers each layer's weights, since the guard writes one graph after another."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._rounded = functools.cache(self._round)
        self._weights: dict[tuple[Call, str], tuple[Node, Node | None]] = {}

    def graph(self, settings: Settings) -> Graph:
        active = {name: x for name, x in settings.items() if x.precision != FLOAT}
        sites, rounded = self._sites(active), functools.cache(on_grid)

        def rule(call: Call, args: list[Node]) -> Node:
            setting = active.get(str(call.source))
            if setting:
                return self._layer(call, args, setting, rounded)
            if call.op in _TAKING_BYTES:
                pairs = zip(call.args, args, strict=True)
                args = [rounded(x, sites[old]) if old in sites else x for old, x in pairs]
            return build.recall(call, args)

        return self._graph.rebuild(rule)

    def _sites(self, settings: Settings) -> dict[Node, Range]:
        """The tensors that are kept only as bytes, since no user needs more."""
        calls, uses = self._graph.calls(), self._graph.use_counts()
        grids = {x: y.input_range for x in calls if (y := settings.get(str(x.source)))}
        exact = {x for y in calls if not grids.get(y) and y.op not in _TAKING_BYTES for x in y.args}
        exact.update(self._graph.outputs.values())
        sites = {x.args[0]: limits for x, limits in grids.items() if limits}
        for name, result in shortcuts(self._graph).items():
            if name in settings and (limits := settings[name].output_range):
                sites[result] = limits
        for call in reversed(calls):
            if call.op in _SELECTING and call in sites and call not in exact:
                sites |= {x: sites[call] for x in call.args if uses[x] == 1}
        return {x: limits for x, limits in sites.items() if x not in exact}

    def _layer(self, layer: Call, args: list[Node], setting: Setting, rounded: Any) -> Node:
        weights, correction = self.weights(layer, setting)
        if layer.op is take:
            return build.recall(layer, [weights, args[1]])
        data = args[0]
        if setting.precision == TOKENS:
            data = by_tokens(data, Constant(setting.gains, "float32"))
        elif setting.precision == STATIC:
            data = rounded(data, setting.input_range)
        result = build.recall(layer, [data, weights])
        return build.call(ew.add, result, correction) if correction else result

    def weights(self, layer: Call, setting: Setting) -> tuple[Node, Node | None]:
        """The layer's narrow weights, and what to add for the mean error that they cause."""
        key = layer, setting.precision
        if layer.op is take:
            return self._rounded(layer.args[0], 0, False), None
        if key not in self._weights:
            exact, (outputs, inputs) = layer.args[1], weight_axes(layer)
            gains = np.array(setting.gains if setting.precision == TOKENS else 1, np.float32)
            has_blocks = setting.precision == WEIGHTS4
            if gains.ndim:
                exact = _now(ew.multiply, exact, Constant(against_weights(1 / gains, layer)))
            round_ = self._round if gains.ndim else self._rounded
            narrow, correction = round_(exact, inputs if has_blocks else outputs, has_blocks), None
            if setting.means:
                lost = _now(ew.subtract, exact, widened(narrow))
                means = Constant(against_weights(np.array(setting.means) * gains, layer))
                others = tuple(k for k in range(exact.rank) if k != outputs)
                sums = _now(reduce, _now(ew.multiply, lost, means), axes=others, combiner="add")
                correction = build.reshape_inferring(sums, channel_shape(layer))
            self._weights[key] = narrow, correction
        return self._weights[key]

    @staticmethod
    def _round(weights: Node, axis: int, has_blocks: bool) -> Node:
        return (_by_blocks if has_blocks else _by_channels)(weights, axis)
