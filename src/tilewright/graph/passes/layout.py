"""Puts convolutions and pools channels-last, and moves transposes until they cancel.

Each value is carried as a stored tensor and a pending transpose. Operators that can work in any
order of axes pass the transpose on; the others apply it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright import arith
from tilewright.arith import Index
from tilewright.graph import build
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.ir import Call, Node
from tilewright.ops import indexing, movement, normalization, reduction, sampling, window
from tilewright.ops.elementwise import POINTWISE

Order = tuple[int, ...]

_POOLS = (window.max_pool, window.max_pool_positions, window.sum_pool, window.average_pool)
_WINDOWED = (window.conv, *_POOLS, sampling.grid_sample)
_ALONG_AXES = (reduction.reduce, reduction.mean, reduction.arg_extreme)
_ALONG_ROWS = (normalization.softmax, normalization.log_softmax, normalization.normalize)
_PER_AXIS_ATTRIBUTES = {
    movement.strided_slice: ("starts", "steps", "shape"),
    movement.pad: ("before", "after"),
    movement.tile: ("repeats",),
}


@dataclass(frozen=True)
class _Value:
    """Axis `k` of `stored` is axis `order[k]` of the value."""

    stored: Node
    order: Order

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(sorted(self.order))


def _plain(node: Node) -> _Value:
    return _Value(node, tuple(range(node.rank)))


def choose_layouts(graph: Graph) -> Graph:
    values: dict[Node, _Value] = {}
    converter = _Converter()
    for call in graph.calls():
        args = [values.get(arg) or _plain(arg) for arg in call.args]
        values[call] = converter.convert(call, args)
        credit([values[call].stored], call.source)
    outputs = {
        name: converter.in_order(values.get(node) or _plain(node), _plain(node).order)
        for name, node in graph.outputs.items()
    }
    credit(outputs.values(), None)
    return replace(graph, outputs=outputs)


class _Converter:
    def __init__(self) -> None:
        self.in_order = functools.cache(_in_order)

    def convert(self, call: Call, args: list[_Value]) -> _Value:
        op, attrs = call.op, call.attrs
        if op is movement.transpose:
            return _Value(args[0].stored, tuple(map(attrs["order"].index, args[0].order)))
        if op is movement.reshape:
            return _reshaped(args[0], call) or _plain(
                build.reshape(self._logical(args[0]), call.shape)
            )
        if op is indexing.take and call.args[1].rank == 1 and not attrs.get("batch_axes"):
            operands = [args[0].stored, args[1].stored]
            taken = build.recall(call, operands, axis=args[0].order.index(attrs["axis"]))
            return _Value(taken, args[0].order)
        if op in _WINDOWED and not attrs.get("channels_last"):
            space = range(2, call.rank)
            last = (0, *space, 1)
            stored = map(self.in_order, args, [last, (*space, 1, 0) if op is window.conv else last])
            return _Value(build.recall(call, list(stored), channels_last=True), last)
        order = self._leading_order(call, args)
        if order is None:
            return _plain(build.recall(call, [self._logical(arg) for arg in args]))
        changes: dict[str, object] = {}
        for name in _PER_AXIS_ATTRIBUTES.get(op, ()):
            changes[name] = tuple(attrs[name][axis] for axis in order)
        if "axes" in attrs:
            changes["axes"] = tuple(sorted(map(order.index, attrs["axes"])))
        if "axis" in attrs:
            changes["axis"] = order.index(attrs["axis"])
        operands = [self.in_order(arg, order) if arg.order else arg.stored for arg in args]
        return _Value(build.recall(call, operands, **changes), order)

    def _logical(self, value: _Value) -> Node:
        return self.in_order(value, tuple(sorted(value.order)))

    @staticmethod
    def _leading_order(call: Call, args: list[_Value]) -> Order | None:
        """The order of the operand that `call` should follow, if it can follow one."""
        if call.op in POINTWISE:
            args = [v for v, arg in zip(args, call.args, strict=True) if arg.shape == call.shape]
        elif call.op in _ALONG_ROWS:
            args = [value for value in args[:1] if value.order[-1] in call.attrs["axes"]]
        elif call.op not in (*_ALONG_AXES, *_PER_AXIS_ATTRIBUTES, movement.concatenate):
            return None
        return next((value.order for value in args if value.is_permuted), None)


def _in_order(value: _Value, order: Order) -> Node:
    """The value stored in `order`, with the leading axes that broadcasting would give it."""
    added = len(order) - len(value.order)
    current = [*range(added), *(axis + added for axis in value.order)]
    return build.transpose(
        build.with_rank(value.stored, len(order)), list(map(current.index, order))
    )


def _reshaped(value: _Value, call: Call) -> _Value | None:
    """The reshape done on the stored tensor, if the axes that it merges are neighbours there."""
    old_shape = call.args[0].shape
    runs = matching_runs(old_shape, call.shape) if value.is_permuted else None
    if runs is None:
        return None
    stored = [axis for axis in value.order if old_shape[axis] != 1]
    placed = []
    for old_axes, new_axes in runs:
        start = min(map(stored.index, old_axes))
        if sorted(stored[start : start + len(old_axes)]) != old_axes:
            return None
        stored[start : start + len(old_axes)] = old_axes
        placed.append((start, new_axes))
    units = [axis for axis, size in enumerate(call.shape) if size == 1]
    moving = [axis for _, new_axes in sorted(placed) for axis in new_axes]
    order = tuple(range(call.rank)) if moving == sorted(moving) else (*units, *moving)
    # Neighbours in the wrong order, as in a channel shuffle, swap only among themselves.
    sorted_runs = _in_order(value, (*(k for k in value.order if k not in stored), *stored))
    return _Value(build.reshape(sorted_runs, [call.shape[axis] for axis in order]), order)


def matching_runs(
    old: Sequence[Index], new: Sequence[Index]
) -> list[tuple[list[int], list[int]]] | None:
    """Cuts both shapes, without their sizes of 1, into runs of axes with equal products."""
    old_axes, new_axes = ([k for k, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while old_axes and new_axes:
        products = [arith.product(new[k] for k in new_axes[: n + 1]) for n in range(len(new_axes))]
        for count in range(1, len(old_axes) + 1):
            if (size := arith.product(old[k] for k in old_axes[:count])) in products:
                other = products.index(size) + 1
                runs.append((old_axes[:count], new_axes[:other]))
                old_axes, new_axes = old_axes[count:], new_axes[other:]
                break
        else:
            return None
    return None if old_axes or new_axes else runs
