"""Gathers the scales, biases, residuals, clips and rounding after a layer into one `rescale`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, is_call
from tilewright.loop.evaluate import Array
from tilewright.ops import elementwise as ew
from tilewright.ops import quantized


@dataclass(frozen=True)
class Sum:
    """`shift` plus each term times its factor, clipped."""

    terms: tuple[Node, ...]
    factors: tuple[Array, ...]
    shift: Array
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(term: Node, factor: Array | float = 1) -> "Sum":
        return Sum((term,), (np.asarray(factor, np.float64),), np.zeros(()))

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.terms + other.terms, self.factors + other.factors, self.shift + other.shift)

    def scaled(self, gain: Array) -> "Sum":
        """Without its clip."""
        return Sum(self.terms, tuple(x * gain for x in self.factors), self.shift * gain)

    def node(self, dtype: str = "float32", odd: bool = False) -> Node:
        # A lone number would be written into the kernel, which no other layer could then share.
        arrays = np.broadcast_arrays(*self.factors, self.shift)
        *factors, shift = (Constant(x.astype(np.float32)) for x in arrays)
        pairs = [x for pair in zip(self.terms, factors, strict=True) for x in pair]
        return build.call(
            quantized.rescale, *pairs, shift, low=self.low, high=self.high, dtype=dtype, odd=odd
        )


def merge_rescaling(graph: Graph) -> Graph:
    uses = graph.use_counts()
    sums: dict[Node, Sum] = {}

    def rule(call: Call, args: list[Node]) -> Node:
        found = [sums.get(arg) for arg in call.args]
        if (
            call.op is quantized.quantize
            and found[0]
            and (rounded := _rounded(call, found[0], args))
        ):
            return rounded
        total = _extended(call, args, found) if call.dtype == "float32" else None
        # Going on from a value that has other users would keep its wide sums in memory.
        if total and uses[call] == 1:
            sums[call] = total
        return total.node() if total else build.recall(call, args)

    return graph.rebuild(rule)


def _known(node: Node) -> Array | None:
    """A constant of a size that cannot overflow when it is moved between factors."""
    if not isinstance(node, Constant) or node.array.size > max(node.array.shape, default=1):
        return None
    values = node.array.astype(np.float64)
    return values if np.abs(values).max(initial=0) < 1e12 else None


def _operand(node: Node) -> Sum:
    if (value := _known(node)) is not None:
        return Sum((), (), value)
    if is_call(node, quantized.dequantize) and node.args[0].dtype in ("uint8", "int8"):
        scale, zero = map(_known, node.args[1:])
        if scale is not None and zero is not None:
            return Sum((node.args[0],), (scale,), -zero * scale)
    return Sum.of(node)


def _extended(call: Call, args: list[Node], found: list[Sum | None]) -> Sum | None:
    if call.op is quantized.rescale:
        constants = [x.array.astype(np.float64) for x in args[1:] if isinstance(x, Constant)]
        is_fresh = len(args) == 3 and len(constants) == 2
        limits = call.attrs["low"], call.attrs["high"]
        if not is_fresh:
            return None
        term, (factor, shift) = args[0], constants
        # What a zero point owes joins the shift, while float32 still holds it to a fraction of 1.
        if is_call(term, ew.subtract) and term.dtype == "int32":
            if (owed := _known(term.args[1])) is not None and np.abs(owed).max() < 2**20:
                term, shift = term.args[0], shift - owed * factor
        return Sum((term,), (factor,), shift, *limits)
    parts = [_operand(x) for x in args] if call.op is ew.add else []
    if parts and not any(found) and all(x.terms and x.terms[0].dtype != "float32" for x in parts):
        return parts[0] + parts[1]
    at = next((k for k, x in enumerate(found) if x and args[k].shape == call.shape), None)
    if at is None or (total := found[at]) is None:
        return None
    if call.op is ew.add:
        # The first term is the one whose layer this will be fused with.
        return None if total.is_clipped else total + parts[1 - at]
    value = np.zeros(()) if call.op is ew.relu else _known(args[-1 - at % 2]) if args[1:] else None
    if value is None:
        return None
    if call.op is ew.multiply and not total.is_clipped:
        return total.scaled(value)
    if call.op in (ew.relu, ew.maximum) and value.size == 1 and value.item() <= total.high:
        return replace(total, low=max(total.low, value.item()))
    if call.op is ew.minimum and value.size == 1:
        return replace(total, high=min(total.high, value.item()))
    return None


def _rounded(call: Call, total: Sum, args: list[Node]) -> Node | None:
    scale, zero = map(_known, args[1:])
    if scale is None or zero is None or not (scale > 1e-20).all():
        return None
    if call.dtype != "uint8" or call.attrs["precision"] != "float32":
        return None
    # Rounding to a byte does most clips by itself. Any other must be the same in every channel.
    lows, highs = (np.unique(x / scale + zero).tolist() for x in (total.low, total.high))
    lows = lows if lows[-1] >= 0.5 else [-math.inf]
    highs = highs if highs[0] <= 254.5 else [math.inf]
    odd, *others = np.unique(zero % 2).tolist()
    if len(lows) > 1 or len(highs) > 1 or others:
        return None
    moved = total.scaled(1 / scale) + Sum((), (), zero - odd)
    return replace(moved, low=lows[0] - odd, high=highs[0] - odd).node("uint8", bool(odd))
