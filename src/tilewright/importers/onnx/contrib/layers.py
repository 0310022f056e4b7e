"""Fused activations, products, norms and embeddings."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.graph import compose
from tilewright.graph.build import call, reshape, slice_axis, transpose
from tilewright.graph.ir import Constant, Node
from tilewright.importers.onnx.contrib.shared import contributed, plus, positions, refuse, with_axes
from tilewright.importers.onnx.node import CONVERTERS, OnnxNode
from tilewright.importers.routines import filled
from tilewright.ops import elementwise as ew
from tilewright.ops import indexing, normalization, reduction
from tilewright.ops.quantized import dequantize_blocks

# The names of each one's parameters.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid"), ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


def _standard(n: OnnxNode, op_type: str, *inputs: Node | None, **attrs: Any) -> Node:
    result = CONVERTERS[op_type](
        replace(n, op_type=op_type, inputs=inputs, attrs=attrs, output_count=1)
    )
    assert isinstance(result, Node)
    return result


contributed("Gelu")(lambda n: call(ew.gelu, n[0], approximate=False))
contributed("BiasGelu")(lambda n: call(ew.gelu, plus(n[0], n[1]), approximate=False))
contributed("FastGelu")(lambda n: call(ew.gelu, plus(n[0], n.optional(1)), approximate=True))
contributed("QuickGelu", alpha=1.702)(lambda n: _standard(n, "Swish", n[0], **n.attrs))


@contributed("FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def _fused_matmul(n: OnnxNode) -> Node:
    def arranged(x: Node, side: str) -> Node:
        order = list(range(x.rank))
        if n.attrs[f"transBatch{side}"] and x.rank > 2:
            order = [*order[1:-1], 0, order[-1]]
        if n.attrs[f"trans{side}"]:
            order[-2:] = reversed(order[-2:])
        return transpose(x, order)

    y = _standard(n, "MatMul", arranged(n[0], "A"), arranged(n[1], "B"))
    return y if n.attrs["alpha"] == 1 else call(ew.multiply, y, n.attrs["alpha"])


@contributed(
    "FusedConv",
    activation="",
    activation_params=[],
    auto_pad="NOTSET",
    group=1,
    **{name: [] for name in ("kernel_shape", "strides", "dilations", "pads")},
)
def _fused_conv(n: OnnxNode) -> Node:
    attrs = {name: value for name, value in n.attrs.items() if value != []}
    y = plus(_standard(n, "Conv", *n.inputs[:3], **attrs), n.optional(3))
    name, values = n.attrs["activation"], n.attrs["activation_params"]
    if not name:
        return y
    if name not in _ACTIVATIONS or len(values) != len(_ACTIVATIONS[name]):
        raise Error(f"the activation {name!r} with parameters {values} is not supported")
    return _standard(n, name, y, **dict(zip(_ACTIVATIONS[name], values, strict=True)))


def _last_axis(x: Node) -> tuple[int]:
    if x.rank == 0:
        raise Error("cannot normalise a scalar")
    return (x.rank - 1,)


def _layer_norm(n: OnnxNode, x: Node, gain: Node, bias: Node | None) -> Node:
    axes, epsilon = _last_axis(x), n.attrs["epsilon"]
    return call(normalization.normalize, x, gain, bias or 0, axes=axes, epsilon=epsilon)


def _inverse_rms(n: OnnxNode, x: Node, axes: tuple[int, ...]) -> Node:
    power = call(reduction.mean, call(ew.multiply, x, x), axes=axes)
    return compose.inverse_deviation(power, n.attrs["epsilon"])


def _at_least_single(x: Node) -> Node:
    return x if x.dtype == "float64" else call(ew.cast, x, dtype="float32")


def _rms_norm(n: OnnxNode, x: Node, gain: Node, axes: tuple[int, ...]) -> list[Node]:
    """The result, and the factor that gives it unit power."""
    wide = _at_least_single(x)
    factor = _inverse_rms(n, wide, axes)
    unit = call(ew.cast, call(ew.multiply, wide, factor), dtype=gain.dtype)
    return [call(ew.multiply, unit, gain), call(ew.cast, factor, dtype="float32")]


@contributed("SimplifiedLayerNormalization", "", axis=-1, epsilon=1e-5, stash_type=1)
def _simplified_layer_norm(n: OnnxNode) -> list[Node]:
    return _rms_norm(n, n[0], n[1], tuple(range(n.axis(), n[0].rank)))


@contributed("SkipLayerNormalization", epsilon=1e-12)
def _skip_layer_norm(n: OnnxNode) -> list[Node]:
    total = plus(plus(n[0], n.optional(4)), n[1])
    single, axes = call(ew.cast, total, dtype="float32"), _last_axis(total)
    mean = call(reduction.mean, single, axes=axes)
    factor = _inverse_rms(n, call(ew.subtract, single, mean), axes)
    return [_layer_norm(n, total, n[2], n.optional(3)), mean, factor, total]


@contributed("SkipSimplifiedLayerNormalization", epsilon=1e-12)
def _skip_simplified_layer_norm(n: OnnxNode) -> list[Node]:
    total = plus(plus(n[0], n.optional(3)), n[1])
    y, factor = _rms_norm(n, total, n[2], _last_axis(total))
    return [y, filled(0, factor.shape, factor.dtype), factor, total]


@contributed("EmbedLayerNormalization", epsilon=1e-12, mask_index_type=1)
def _embed_layer_norm(n: OnnxNode) -> list[Node]:
    def rows(table: int, ids: Node) -> Node:
        return call(indexing.take, with_axes(n[table], 2), ids, axis=0)

    batch, length = with_axes(n[0], 2).shape
    total = plus(rows(2, n[0]), rows(3, n.optional(8) or positions(length)))
    if segments := n.optional(1):
        total = plus(total, rows(4, segments))
    lengths = filled(0, (batch,), "int32")
    if mask := n.optional(7):
        ones = call(ew.cast, call(ew.equal, with_axes(mask, 2), 1), dtype="int32")
        lengths = reshape(call(reduction.reduce, ones, axes=(1,), combiner="add"), (batch,))
    return [_layer_norm(n, total, n[5], n[6]), lengths, total]


def _unpacked(packed: Node, rows: int, count: int, bits: int, dtype: str) -> Node:
    """Each row's `count` numbers, which fill bytes from the low bits up."""
    if packed.dtype != "uint8":
        raise Error(f"packed weights must be uint8, not {packed.dtype}")
    width, shifts = -(-count * bits // 8), Constant(np.arange(0, 8, bits), "uint8")
    fields = call(ew.right_shift, reshape(packed, (rows, width, 1)), shifts)
    fields = reshape(call(ew.bitwise_and, fields, 2**bits - 1), (rows, width * 8 // bits))
    return call(ew.cast, slice_axis(fields, 1, 0, count), dtype=dtype)


@contributed("MatMulNBits", K=int, N=int, bits=4, block_size=int, accuracy_level=0)
def _matmul_n_bits(n: OnnxNode) -> Node:
    refuse(n, {4: "g_idx"})
    depth, columns, bits, block = (n.attrs[name] for name in ("K", "N", "bits", "block_size"))
    if bits not in (2, 4, 8) or block < 1:
        raise Error(f"{bits} bits in blocks of {block} are not supported")
    blocks, dtype = -(-depth // block), n[0].dtype
    given = n.optional(3)
    if dtype == "float32" and (given is None or given.dtype == "uint8"):
        # As one step, the weights stay narrow.
        narrow = "uint8" if bits == 8 else "uint4"
        steps = slice_axis(_unpacked(n[1], columns, blocks * block, bits, narrow), 1, 0, depth)
        middle = Constant(2 ** (bits - 1), narrow)
        grid = (
            reshape(n[2], (columns, blocks)),
            _unpacked(given, columns, blocks, bits, narrow) if given else middle,
        )
        whole = call(dequantize_blocks, steps, *grid, axis=1, block=block, dtype=dtype)
        return plus(_standard(n, "MatMul", n[0], transpose(whole, (1, 0))), n.optional(5))
    levels = reshape(
        _unpacked(n[1], columns, blocks * block, bits, dtype), (columns, blocks, block)
    )
    zeros = n.optional(3) or filled(2 ** (bits - 1), (columns, blocks), dtype)
    if zeros.dtype != dtype:
        zeros = _unpacked(zeros, columns, blocks, bits, dtype)
    zeros, scales = (reshape(x, (columns, blocks, 1)) for x in (zeros, n[2]))
    weights = call(ew.multiply, call(ew.subtract, levels, zeros), scales)
    weights = slice_axis(reshape(weights, (columns, blocks * block)), 1, 0, depth)
    return plus(_standard(n, "MatMul", n[0], transpose(weights, (1, 0))), n.optional(5))
