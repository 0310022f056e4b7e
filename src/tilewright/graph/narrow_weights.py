"""Reads the integers, scales and zero points behind a quantised constant."""

from dataclasses import dataclass

import numpy as np

from tilewright.graph import build
from tilewright.graph.folding import is_narrow_weight
from tilewright.graph.ir import Call, Constant, Node
from tilewright.loop.evaluate import Array
from tilewright.ops import movement
from tilewright.ops.quantized import dequantize_blocks

_MOVES = (movement.reshape, movement.transpose, movement.strided_slice)


@dataclass(frozen=True)
class NarrowWeights:
    """The three arrays have one shape. `block` is 0 unless scales are given by blocks."""

    levels: Array
    scales: Array
    zeros: Array
    block: int

    @property
    def centred(self) -> Array:
        return self.levels.astype(np.int16) - self.zeros.astype(np.int16)


def narrow_weights(node: Node) -> NarrowWeights | None:
    moves = []
    while isinstance(node, Call) and node.op in _MOVES:
        moves.append(node)
        node = node.args[0]
    if not isinstance(node, Call) or not is_narrow_weight(node):
        return None
    levels, *others = (arg.array for arg in node.args if isinstance(arg, Constant))
    block = node.attrs["block"] if node.op is dequantize_blocks else 0
    if block:
        axis = node.attrs["axis"]
        owners = np.arange(levels.shape[axis]) // block
        others = [x.take(owners, axis) if x.ndim else x for x in others]
    parts: list[Node] = [Constant(x) for x in np.broadcast_arrays(levels, *others)]
    for move in reversed(moves):
        parts = [build.recall(move, [part]) for part in parts]
    arrays = [part.array for part in parts if isinstance(part, Constant)]
    return NarrowWeights(arrays[0], arrays[1], arrays[2], block) if arrays else None


def along_one_axis(values: Array, axis: int) -> Array | None:
    """One value for each position on `axis`, if they change along no other."""
    rows = np.moveaxis(values, axis, 0)
    rows = rows[(slice(None), *(slice(None if step else 1) for step in rows.strides[1:]))]
    rows = rows.reshape(len(rows), -1)
    return np.array(rows[:, 0]) if (rows == rows[:, :1]).all() else None
