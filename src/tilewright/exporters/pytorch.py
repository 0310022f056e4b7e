"""Runs core operators in torch, so that autograd can train their weights.

Quantised numbers are held as floats, and gradients pass straight through their rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tilewright import arith
from tilewright.errors import Error
from tilewright.exporters.scalars import spell_out
from tilewright.graph.ir import Call, Constant, Node
from tilewright.loop import primitives
from tilewright.loop.expr import Apply
from tilewright.ops import elementwise as ew
from tilewright.ops import indexing, movement, normalization, quantized, reduction, window
from tilewright.ops.matmul import matmul
from tilewright.traversal import post_order

_RENAMED = {"max": "maximum", "min": "minimum", "select": "where", "rem": "fmod"}
_RENAMED |= {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}


def _tensor(value: Any) -> Any:
    array = np.asarray(value)
    is_held_as_float = array.dtype.name in (*primitives.WIDE, "int8", "uint8")
    return torch.tensor(array.astype(np.float32) if is_held_as_float else array)


def _rounded(x: Any, dtype: str) -> Any:
    return (x + (x.round() - x).detach()).clamp(*primitives.finite_limits(dtype))


def _primitive(node: Apply, args: list[Any]) -> Any:
    if node.op == "fma":
        return torch.addcmul(args[2], *args[:2])
    if node.op == "to_byte":
        return _rounded(args[0], "uint8")
    if node.op == "cast":
        return args[0].to(getattr(torch, node.dtype))
    return getattr(torch, _RENAMED.get(node.op, node.op))(*args)


def _spread(values: Any, x: Any, axis: int | None, block: int) -> Any:
    if axis is None or not values.ndim:
        return values
    return values.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])


def _quantize(
    x: Any, *grid: Any, dtype: str, axis: int | None = None, block: int = 0, **_: Any
) -> Any:
    scale, zero = (_spread(part, x, axis, block).detach() for part in grid)
    return _rounded(x / scale + zero, dtype)


def _dequantize(x: Any, *grid: Any, dtype: str, axis: int | None = None, block: int = 0) -> Any:
    scale, zero = (_spread(part, x, axis, block).detach() for part in grid)
    return (x - zero) * scale


def _windowed(run: Callable[..., Any], fill: float) -> Callable[..., Any]:
    """`run` gets padded, channels-first data."""

    def layer(
        x: Any, *others: Any, window: window.Window, channels_last: bool, **attrs: Any
    ) -> Any:
        if channels_last:
            x, others = x.movedim(-1, 1), tuple(w.movedim((-1, -2), (0, 1)) for w in others)
        amounts: list[int] = []
        for slide, size in zip(window, x.shape[2:], strict=True):
            reach = (slide.positions(size) - 1) * slide.stride + slide.span - size - slide.before
            amounts[:0] = arith.estimate(slide.before), max(arith.estimate(reach), 0)
        sizes = [[getattr(s, name) for s in window] for name in ("taps", "stride", "dilation")]
        padded = functional.pad(x, amounts, value=fill) if any(amounts) else x
        y = run(padded, *others, *sizes, **attrs)
        return y.movedim(1, -1) if channels_last else y

    return layer


def _conv(x: Any, weights: Any, taps: Any, strides: Any, dilations: Any, groups: int) -> Any:
    return getattr(functional, f"conv{len(taps)}d")(x, weights, None, strides, 0, dilations, groups)


def _sum_pool(x: Any, *sizes: Any) -> Any:
    return _conv(x, x.new_ones(x.shape[1], 1, *sizes[0]), *sizes, x.shape[1])  # type: ignore[call-arg]


def _max_pool(x: Any, taps: Any, strides: Any, dilations: Any) -> Any:
    return getattr(functional, f"max_pool{len(taps)}d")(x, taps, strides, 0, dilations)


def _average_pool(
    x: Any, *, window: window.Window, count_padding: bool, channels_last: bool
) -> Any:
    counts, first = np.ones((), np.float32), 1 if channels_last else 2
    for slide, size in zip(window, x.shape[first:], strict=False):
        limits = (-slide.before, size + slide.after) if count_padding else (0, size)
        positions = range(arith.estimate(slide.positions(size)))
        counts = counts[..., None] * np.array(
            [slide.taps_between(k, *limits) for k in positions], "f4"
        )
    total = _windowed(_sum_pool, 0)(x, window=window, channels_last=channels_last)
    return total / _tensor(counts[..., None] if channels_last else counts)


def _reduce(x: Any, *, axes: tuple[int, ...], combiner: str) -> Any:
    name = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[combiner]
    return functools.reduce(lambda y, axis: getattr(y, name)(axis, keepdim=True), axes, x)


def _log_softmax(x: Any, *, axes: tuple[int, ...]) -> Any:
    return x - x.logsumexp(axes, keepdim=True)


def _normalize(x: Any, gain: Any, bias: Any, *, axes: tuple[int, ...], epsilon: float) -> Any:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) * (variance + epsilon).rsqrt() * gain + bias


def _slice(x: Any, *, starts: Any, steps: Any, shape: Any) -> Any:
    for axis, (start, step, count) in enumerate(zip(starts, steps, shape, strict=True)):
        positions = start + step * torch.arange(count)
        x = x.narrow(axis, start, count) if step == 1 else x.index_select(axis, positions)
    return x


def _pad(x: Any, fill: Any, *, before: Any, after: Any, mode: str) -> Any:
    if mode == "constant":
        amounts = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
        return functional.pad(x, amounts, value=float(fill))
    for axis, pair in enumerate(zip(before, after, strict=True)):
        x = x.index_select(axis, _tensor(np.pad(np.arange(x.shape[axis]), pair, mode)))  # type: ignore[call-overload]
    return x


def _take(x: Any, positions: Any, *, axis: int) -> Any:
    taken = x.index_select(axis, positions.flatten() % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]))


def _row_scales(x: Any, gains: Any, *, zero: int) -> Any:
    least, most = (x * gains).detach().aminmax(dim=-1, keepdim=True)
    return torch.maximum(most / (255 - zero), least / -min(zero, 127)).clamp(min=1e-30)


_RULES: dict[Any, Callable[..., Any]] = {
    window.conv: _windowed(_conv, 0),
    window.max_pool: _windowed(_max_pool, -math.inf),
    window.sum_pool: _windowed(_sum_pool, 0),
    window.average_pool: _average_pool,
    matmul: lambda x, y, transposed=False: x @ (y.mT if transposed else y),
    ew.relu: torch.relu,
    ew.sigmoid: torch.sigmoid,
    ew.silu: functional.silu,
    ew.gelu: lambda x, approximate: functional.gelu(
        x, approximate="tanh" if approximate else "none"
    ),
    reduction.reduce: _reduce,
    reduction.mean: lambda x, axes: x.mean(axes, keepdim=True) if axes else x,
    normalization.softmax: lambda x, axes: _log_softmax(x, axes=axes).exp(),
    normalization.log_softmax: _log_softmax,
    normalization.normalize: _normalize,
    movement.reshape: lambda x, shape: x.reshape(shape),
    movement.transpose: lambda x, order: x.permute(order),
    movement.broadcast_to: lambda x, shape: x.expand(torch.broadcast_shapes(shape, x.shape)),
    movement.tile: lambda x, repeats: x.tile(repeats),
    movement.strided_slice: _slice,
    movement.concatenate: lambda *parts, axis: torch.cat(parts, axis),
    movement.pad: _pad,
    indexing.take: _take,
    indexing.take_along_axis: lambda x, at, axis: x.gather(axis, at.long() % x.shape[axis]),
    quantized.row_scales: _row_scales,
    **dict.fromkeys((quantized.quantize, quantized.quantize_blocks), _quantize),
    **dict.fromkeys((quantized.dequantize, quantized.dequantize_blocks), _dequantize),
}


class TorchGraph:
    """The calls from `inputs` to `outputs`, as a function of tensors."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._inputs, self._outputs, given = inputs, outputs, set(inputs)
        nodes = post_order(outputs, lambda node: () if node in given else node.args)
        self._constants = {x: _tensor(x.array) for x in nodes if isinstance(x, Constant)}
        self._calls = [x for x in nodes if isinstance(x, Call) and x not in given]
        self._last_users = {arg: call for call in self._calls for arg in call.args}
        for call in self._calls:
            if (call.op not in _RULES and call.op not in ew.POINTWISE) or call.attrs.get(
                "batch_axes"
            ):
                raise Error(f"{call.source}: cannot train through {call.op.name}")

    def __call__(self, *tensors: Any) -> tuple[Any, ...]:
        values = dict(zip(self._inputs, tensors, strict=True))
        sizes = {n: m for x, y in values.items() for n, m in zip(x.shape, y.shape, strict=True)}

        def known(value: Any) -> Any:
            if isinstance(value, window.Slide):
                return window.Slide(*map(known, vars(value).values()))
            if isinstance(value, arith.IntExpr):
                return int(arith.evaluate(value, sizes.__getitem__))
            return tuple(map(known, value)) if isinstance(value, tuple) else value

        values |= self._constants.items()
        for call in self._calls:
            args = [values[arg] for arg in call.args]
            if call.op in _RULES:
                values[call] = _RULES[call.op](*args, **{k: known(x) for k, x in call.attributes})
            else:
                values[call] = spell_out(call, args, _tensor, _primitive)
            for arg in set(call.args).difference(self._outputs):
                if self._last_users[arg] is call:
                    del values[arg]
        return tuple(values[node] for node in self._outputs)
