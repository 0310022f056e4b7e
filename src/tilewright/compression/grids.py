"""The levels that weights are rounded to. It is written in calls, so that it can be trained too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.compression.layers import against_weights, array_of, as_weights, in_groups
from tilewright.compression.rounding import Moments
from tilewright.graph import build, compose
from tilewright.graph.folding import fold
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.layers import weight_axes
from tilewright.loop.evaluate import Array
from tilewright.ops import elementwise as ew
from tilewright.ops import quantized
from tilewright.ops.operator import Operator, with_item
from tilewright.ops.reduction import reduce

BLOCK, LEAST_SCALE = 32, 1e-18
ROUNDING: dict[str, Any] = {"precision": "float32", "saturate": True}


def widened(x: Node) -> Node:
    """A call on constants as a constant, however large. Weights that are being trained are not."""
    return fold(x, is_forced=True) if isinstance(x, Call) else x


def call_now(op: Operator, *args: Node | float, **attributes: Any) -> Node:
    return widened(build.call(op, *args, **attributes))


@dataclass(frozen=True)
class Grid:
    """With a `block_axis`, it has a scale and a zero point for each block along that."""

    exact: Node
    scales: Node
    zeros: Node
    block_axis: int | None = None

    def _call(self, plain: Operator, blocked: Operator, x: Node, zeros: Node, **attrs: Any) -> Node:
        if self.block_axis is None:
            return build.call(plain, x, self.scales, zeros, **attrs)
        return build.call(
            blocked, x, self.scales, zeros, axis=self.block_axis, block=BLOCK, **attrs
        )

    def _levels(self, x: Node) -> Node:
        ops = quantized.quantize, quantized.quantize_blocks
        return widened(self._call(*ops, x, self.zeros, dtype=self.zeros.dtype, **ROUNDING))

    def _values(self, levels: Node, zeros: Node) -> Node:
        ops = quantized.dequantize, quantized.dequantize_blocks
        return self._call(*ops, levels, zeros, dtype="float32")

    def rounded(self, nudges: Array | None = None) -> Node:
        """Each weight goes to its nearest level, and then `nudges` levels further."""
        x = self.exact
        if nudges is not None:
            x = call_now(ew.add, x, widened(self._values(Constant(nudges), Constant(0, "int8"))))
        return self._values(self._levels(x), self.zeros)

    def nudges(self, layer: Call, moments: Moments, gains: Sequence[float] | None) -> Array:
        exact, scales, zeros = map(array_of, (self.exact, self.scales, self.zeros))
        low, high = np.array(-127), np.array(127)
        if (axis := self.block_axis) is not None:
            owners = np.arange(exact.shape[axis]) // BLOCK
            scales, low = scales.take(owners, axis), -zeros.astype(np.float32).take(owners, axis)
            high = low + 15
        parts = [in_groups(x, layer) for x in np.broadcast_arrays(exact, scales, low, high)]
        groups, _, inputs, taps = parts[0].shape
        spread = np.reshape(gains or np.ones(groups * inputs), (groups, 1, inputs, 1)).repeat(
            taps, 3
        )
        levels = as_weights(moments.round(parts[0], parts[1], parts[2], parts[3], spread), layer)
        return np.asarray((levels - np.rint(exact / scales)).clip(-127, 127), np.int8)


def grid_of(layer: Call, has_blocks: bool, gains: Sequence[float] | None) -> Grid:
    """For weights that make up for the `gains` of their inputs."""
    exact, (outputs, inputs) = layer.args[1], weight_axes(layer)
    if gains:
        exact = call_now(ew.multiply, exact, Constant(against_weights(1 / np.array(gains), layer)))
    return _by_blocks(exact, inputs) if has_blocks else by_channels(exact, outputs)


def by_channels(weights: Node, axis: int) -> Grid:
    others = tuple(k for k in range(weights.rank) if k != axis)
    peaks = call_now(reduce, call_now(ew.absolute, weights), axes=others, combiner="max")
    scales = call_now(ew.maximum, call_now(ew.divide, peaks, 127), LEAST_SCALE)
    return Grid(weights, scales, Constant(0, "int8"))


def _by_blocks(weights: Node, axis: int) -> Grid:
    shape = weights.type.concrete_shape
    count = -(-shape[axis] // BLOCK)
    padded = widened(compose.pad_with(weights, {axis: (0, count * BLOCK - shape[axis])}))
    blocks = build.reshape(padded, (*shape[:axis], count, BLOCK, *shape[axis + 1 :]))
    low, high = (
        build.reshape(
            call_now(limit, call_now(reduce, blocks, axes=(axis + 1,), combiner=combiner), 0),
            with_item(shape, axis, count),
        )
        for limit, combiner in ((ew.minimum, "min"), (ew.maximum, "max"))
    )
    scales = call_now(ew.divide, call_now(ew.subtract, high, low), 15)
    scales = call_now(ew.maximum, scales, LEAST_SCALE)
    parts = call_now(ew.negative, low), scales, Constant(0, "uint4")
    return Grid(
        weights, scales, call_now(quantized.quantize, *parts, dtype="uint4", **ROUNDING), axis
    )
