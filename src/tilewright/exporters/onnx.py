"""Writes a graph of core operators as an ONNX model. Quantised layers come out in QDQ form."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilewright import arith
from tilewright.arith import Index
from tilewright.arith.expr import Binary, terms_of
from tilewright.errors import Error
from tilewright.exporters.scalars import spell_out
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.rewrite import walk
from tilewright.ops import elementwise as ew
from tilewright.ops import indexing, movement, normalization, quantized, reduction, window
from tilewright.ops.matmul import matmul
from tilewright.runtime.files import replacing

OPSET = 22
_MOST_BYTES = 2**31 - 2**20
_PRIMITIVES = {
    **{x: x.title() for x in "add sub mul div max min neg abs floor ceil round sqrt".split()},
    **{x: x.title() for x in primitives.TRANSCENDENTAL if x not in ("expm1", "log1p")},
    **{"lt": "Less", "le": "LessOrEqual", "eq": "Equal", "select": "Where"},
}


def _code(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class _Writer:
    """`w.Relu(x)` adds a node and gives its result's name. Whatever is not a name is a constant."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._graph, self._sizes = graph, dict[Index, str]()
        taken = {*(x.name for x in graph.inputs), *graph.outputs}
        self._names = (name for k in itertools.count() if (name := f"t{k}") not in taken)

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        def add(*inputs: Any, **attributes: Any) -> str:
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, names, [next(self._names)], **attributes))
            return str(self.nodes[-1].output[0])

        return add

    def constant(self, value: Any) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return str(self.initializers[-1].name)

    def sizes(self, sizes: Sequence[Index]) -> str:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        return self.Concat(*map(self._size, sizes), axis=0)

    def _size(self, size: Index) -> str:
        """As a vector of one element."""
        if size not in self._sizes:
            self._sizes[size] = (
                self.sizes([size]) if isinstance(size, int) else self._symbolic(size)
            )
        return self._sizes[size]

    def _symbolic(self, size: Index) -> str:
        for x in self._graph.inputs:
            if size in x.shape:
                return self.Shape(x.name, start=x.shape.index(size), end=x.shape.index(size) + 1)
        if isinstance(size, arith.Symbol):
            raise Error("sizes that come from data cannot be exported")
        if not isinstance(size, Binary):
            factors = (
                [self._size(n), *map(self._size, atoms)] for atoms, n in terms_of(size).items()
            )
            return functools.reduce(self.Add, [functools.reduce(self.Mul, x) for x in factors])
        left, right = self._size(size.left), self._size(size.right)
        if size.op == "//":
            return self.Div(self.Sub(left, self.Mod(left, right)), right)
        return {"%": self.Mod, "min": self.Min, "max": self.Max}[size.op](left, right)

    def scalar(self, root: ex.Expr) -> str:
        """Of an expression of sizes."""
        done: dict[ex.Expr, str] = {}
        for node in walk(root):
            if isinstance(node, ex.Apply):
                done[node] = self.primitive(node, [done[x] for x in node.operands])
            elif isinstance(node, ex.Const):
                done[node] = self.constant(node.value)
            elif isinstance(node, ex.IndexValue | ex.NonNegative):
                done[node] = self.Squeeze(self._size(node.index))
                if node.dtype == "bool":
                    done[node] = self.LessOrEqual(np.int64(0), done[node])
        return done[root]

    def primitive(self, node: ex.Apply, args: list[str]) -> str:
        op, dtype = node.op, node.operands[-1].dtype
        if op in ("and", "or", "xor", "not"):
            return getattr(self, "Bitwise" * (dtype != "bool") + op.title())(*args)  # type: ignore[no-any-return]
        if op in _PRIMITIVES:
            return getattr(self, _PRIMITIVES[op])(*args)  # type: ignore[no-any-return]
        one = np.ones((), dtype)
        others: dict[str, Callable[..., str]] = {
            "cast": lambda x: self.Cast(x, to=_code(node.dtype)),
            "fma": lambda x, y, z: self.Add(self.Mul(x, y), z),
            "ne": lambda x, y: self.Not(self.Equal(x, y)),
            "rem": lambda x, y: self.Mod(x, y, fmod=1),
            "exp2": lambda x: self.Pow(one + one, x),
            "expm1": lambda x: self.Sub(self.Exp(x), one),
            "log1p": lambda x: self.Log(self.Add(x, one)),
        }
        if op not in others:
            raise Error(f"ONNX has no form of {op}")
        return others[op](*args)


def _windowed(w: _Writer, call: Call, x: str, *weights: str) -> str:
    attrs, slides, last = call.attrs, call.attrs["window"], call.rank - 1
    pads = [slide.before for slide in slides] + [slide.after for slide in slides]
    if not all(isinstance(size, int) for size in pads):
        raise Error("symbolic padding cannot be exported")
    options: dict[str, Any] = {"pads": pads, "kernel_shape": [slide.taps for slide in slides]}
    options |= {f"{name}s": [getattr(s, name) for s in slides] for name in ("stride", "dilation")}
    if attrs["channels_last"]:
        x = w.Transpose(x, perm=[0, last, *range(1, last)])
        weights = tuple(w.Transpose(y, perm=[last, last - 1, *range(last - 1)]) for y in weights)
    if weights:
        y = w.Conv(x, *weights, group=attrs["groups"], **options)
    elif call.op is window.max_pool:
        y = w.MaxPool(x, ceil_mode=slides[0].ceil_mode, **options)
    else:
        counted = attrs["count_padding"]
        y = w.AveragePool(x, ceil_mode=slides[0].ceil_mode, count_include_pad=counted, **options)
    return w.Transpose(y, perm=[0, *range(2, call.rank), 1]) if attrs["channels_last"] else y


def _matmul(w: _Writer, call: Call, x: str, y: str) -> str:
    if call.attrs.get("transposed"):
        rank = call.args[1].rank
        y = w.Transpose(y, perm=[*range(rank - 2), rank - 1, rank - 2])
    return w.MatMul(x, y)


def _linear(w: _Writer, call: Call, x: str, scale: str, zero: str) -> str:
    """ONNX wants a zero point of the scale's shape, and of the levels' type."""
    is_back = call.op in (quantized.dequantize, quantized.dequantize_blocks)
    (levels, scales, zeros), options = call.args, {}
    shape = scales.shape
    changing = [k + call.rank - len(shape) for k, size in enumerate(shape) if size != 1]
    if "block" in call.attrs:
        options = {"axis": call.attrs["axis"], "block_size": call.attrs["block"]}
    elif not isinstance(scales, Constant) and shape:
        options = {"axis": -1, "block_size": call.shape[-1]}
    else:
        options, shape = ({"axis": changing[0]}, (scales.type.size,)) if changing else ({}, ())
    dtype = levels.dtype if is_back else call.dtype
    if isinstance(scales, Constant) and isinstance(zeros, Constant):
        sizes = list(map(arith.estimate, shape))
        grid = [
            x.reshape(sizes) for x in np.broadcast_arrays(scales.array, zeros.array.astype(dtype))
        ]
        scale, zero = map(w.constant, grid)
    else:
        zero = w.Expand(w.Cast(zero, to=_code(dtype)), w.Shape(scale))
    return (w.DequantizeLinear if is_back else w.QuantizeLinear)(x, scale, zero, **options)


def _row_scales(w: _Writer, call: Call, x: str, gains: str) -> str:
    values, zero = w.Mul(x, gains), call.attrs["zero"]
    above = w.Mul(w.ReduceMax(values, [-1]), np.float32(1 / (255 - zero)))
    below = w.Mul(w.ReduceMin(values, [-1]), np.float32(-1 / min(zero, 127)))
    return w.Max(above, below, np.float32(quantized.LEAST_ROW_SCALE))


def _quantize_rows(w: _Writer, call: Call, x: str, gains: str, scales: str) -> str:
    zeros = w.Expand(np.uint8(call.attrs["zero"]), w.Shape(scales))
    return w.QuantizeLinear(w.Mul(x, gains), scales, zeros, axis=-1, block_size=call.shape[-1])


def _reduce(w: _Writer, call: Call, x: str) -> str:
    names = {"add": "Sum", "mul": "Prod", "max": "Max", "min": "Min", None: "Mean"}
    add: Callable[..., str] = getattr(w, "Reduce" + names[call.attrs.get("combiner")])
    return add(x, w.sizes(call.attrs["axes"]), noop_with_empty_axes=1)


def _softmax(w: _Writer, call: Call, x: str) -> str:
    axes, is_log = call.attrs["axes"], call.op is normalization.log_softmax
    if len(axes) == 1:
        return (w.LogSoftmax if is_log else w.Softmax)(x, axis=axes[0])
    logs = w.Sub(x, w.ReduceLogSumExp(x, w.sizes(axes)))
    return logs if is_log else w.Exp(logs)


def _normalize(w: _Writer, call: Call, x: str, gain: str, bias: str) -> str:
    axes, epsilon = call.attrs["axes"], call.attrs["epsilon"]
    is_trailing = axes == tuple(range(call.rank - len(axes), call.rank))
    if is_trailing and all(arg.shape == call.shape[axes[0] :] for arg in call.args[1:]):
        return w.LayerNormalization(x, gain, bias, axis=axes[0], epsilon=epsilon)
    centred = w.Sub(x, w.ReduceMean(x, w.sizes(axes)))
    variance = w.ReduceMean(w.Mul(centred, centred), w.sizes(axes))
    deviation = w.Sqrt(w.Add(variance, np.array(epsilon, call.dtype)))
    return w.Add(w.Mul(w.Div(centred, deviation), gain), bias)


def _slice(w: _Writer, call: Call, x: str) -> str:
    starts, steps = call.attrs["starts"], call.attrs["steps"]
    parts = zip(starts, steps, call.shape, call.args[0].shape, strict=True)
    # An end before the front can only be counted from the back.
    ends = [
        at + step * n if step > 0 else at + step * (n - 1) - 1 - size for at, step, n, size in parts
    ]
    return w.Slice(x, *map(w.sizes, (starts, ends, range(call.rank), steps)))


def _pad(w: _Writer, call: Call, x: str, fill: str) -> str:
    attrs = call.attrs
    if attrs["mode"] == "symmetric":
        raise Error("ONNX has no symmetric padding")
    return w.Pad(x, w.sizes(attrs["before"] + attrs["after"]), fill, mode=attrs["mode"])


def _arange(w: _Writer, call: Call, start: str, step: str) -> str:
    counting = w.Range(np.int64(0), w.scalar(ex.index_value(call.shape[0])), np.int64(1))
    return w.Add(start, w.Mul(w.Cast(counting, to=_code(call.dtype)), step))


def _literal(w: _Writer, call: Call) -> str:
    parts = [w.Unsqueeze(w.scalar(value), [0]) for value in call.attrs["values"]]
    return w.Reshape(w.Concat(*parts, axis=0), w.sizes(call.shape))


def _arg_extreme(w: _Writer, call: Call, x: str) -> str:
    add = w.ArgMax if call.attrs["combiner"] == "max" else w.ArgMin
    return add(x, axis=call.attrs["axes"][0], select_last_index=call.attrs["last"])


def _plain(op_type: str, **renamed: str) -> Callable[..., str]:
    def rule(w: _Writer, call: Call, *args: str) -> str:
        add: Callable[..., str] = getattr(w, op_type)
        return add(*args, **{name: call.attrs[own] for name, own in renamed.items()})

    return rule


_RULES: dict[Any, Callable[..., str]] = {
    **dict.fromkeys((window.conv, window.max_pool, window.average_pool), _windowed),
    matmul: _matmul,
    **dict.fromkeys((quantized.quantize, quantized.quantize_blocks), _linear),
    **dict.fromkeys((quantized.dequantize, quantized.dequantize_blocks), _linear),
    quantized.row_scales: _row_scales,
    quantized.quantize_rows: _quantize_rows,
    **dict.fromkeys((reduction.reduce, reduction.mean), _reduce),
    reduction.arg_extreme: _arg_extreme,
    **dict.fromkeys((normalization.softmax, normalization.log_softmax), _softmax),
    normalization.normalize: _normalize,
    ew.copy: _plain("Identity"),
    ew.relu: _plain("Relu"),
    ew.sigmoid: _plain("Sigmoid"),
    ew.is_nan: _plain("IsNaN"),
    ew.hard_swish: _plain("HardSwish"),
    ew.hard_sigmoid: _plain("HardSigmoid", alpha="alpha", beta="beta"),
    ew.silu: lambda w, call, x: w.Mul(x, w.Sigmoid(x)),
    ew.gelu: lambda w, call, x: w.Gelu(
        x, approximate="tanh" if call.attrs["approximate"] else "none"
    ),
    movement.reshape: lambda w, call, x: w.Reshape(x, w.sizes(call.shape), allowzero=1),
    movement.broadcast_to: lambda w, call, x: w.Expand(x, w.sizes(call.shape)),
    movement.tile: lambda w, call, x: w.Tile(x, w.sizes(call.attrs["repeats"])),
    movement.transpose: _plain("Transpose", perm="order"),
    movement.concatenate: _plain("Concat", axis="axis"),
    movement.strided_slice: _slice,
    movement.pad: _pad,
    indexing.take: _plain("Gather", axis="axis"),
    indexing.take_along_axis: _plain("GatherElements", axis="axis"),
    indexing.gather_nd: _plain("GatherND", batch_dims="batch_axes"),
    indexing.triangle: _plain("Trilu", upper="upper"),
    indexing.arange: _arange,
    indexing.literal: _literal,
}


def to_onnx(graph: Graph) -> onnx.ModelProto:
    w = _Writer(graph)
    names: dict[Node, str] = {x: x.name for x in graph.inputs}
    for node in graph.nodes():
        if isinstance(node, Constant):
            names[node] = w.constant(node.array)
        elif isinstance(node, Call):
            try:
                names[node] = _written(w, node, [names[arg] for arg in node.args])
            except Error as error:
                raise Error(f"{node.source}: {error}") from None
    for name, node in graph.results.items():
        w.nodes += [helper.make_node("Identity", [names[node]], [name])] * (names[node] != name)

    def described(name: str, node: Node) -> onnx.ValueInfoProto:
        shape = [int(size) if isinstance(size, int) else str(size) for size in node.shape]
        return helper.make_tensor_value_info(name, _code(node.dtype), shape)

    used = {name for node in w.nodes for name in node.input}
    body = helper.make_graph(
        w.nodes,
        "main",
        [described(x.name, x) for x in graph.inputs],
        [described(*pair) for pair in graph.results.items()],
        [x for x in w.initializers if x.name in used],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(body, opset_imports=opsets, ir_version=10, producer_name="tilewright")


def _written(w: _Writer, call: Call, args: list[str]) -> str:
    if call.op in _RULES and not (call.op is indexing.take and call.attrs.get("batch_axes")):
        return _RULES[call.op](w, call, *args)
    if call.op not in ew.POINTWISE:
        raise Error(f"{call.op.name} cannot be exported to ONNX")
    return spell_out(call, args, w.constant, w.primitive)


def onnx_bytes(graph: Graph) -> bytes:
    sizes = (
        x.array.size * primitives.bits(x.dtype) for x in graph.nodes() if isinstance(x, Constant)
    )
    if sum(sizes) // 8 > _MOST_BYTES:
        raise Error("the weights are over 2 GB, which one ONNX file cannot hold")
    return bytes(to_onnx(graph).SerializeToString())


def save_onnx(graph: Graph, path: str | os.PathLike[str]) -> None:
    data = onnx_bytes(graph)
    try:
        with replacing(Path(path).expanduser()) as file:
            file.write(data)
    except OSError as error:
        raise Error(f"{path}: cannot write the file: {error.strerror}") from None
