"""Small models that reach every GPU template and number format, at awkward sizes."""

import numpy as np
from support import Net, small_cnn, small_transformer


def _product(shape, columns, dtype="float32"):
    def build(n):
        weights = n.random(shape[-1], columns, scale=0.2).astype(dtype)
        y = n.MatMul(n.input(shape, dtype), weights)
        return n.Relu(n.Add(y, n.random(columns).astype(dtype)))

    return build


def _conv(shape, outputs, taps, dtype="float32", group=1, **attributes):
    def build(n):
        weights = n.random(outputs, shape[1] // group, *taps, scale=0.2).astype(dtype)
        x = n.Abs(n.input(shape, dtype))
        return n.Conv(x, weights, n.random(outputs).astype(dtype), group=group, **attributes)

    return build


def _bytes(shape, weights, zero, **attributes):
    def build(n):
        x = n.QuantizeLinear(n.input(shape), 0.02, np.uint8(zero))
        levels = n.rng.integers(-127, 128, weights).astype("int8")
        operands = n.DequantizeLinear(x, 0.02, np.uint8(zero)), n.DequantizeLinear(levels, 0.01)
        return n.Conv(*operands, **attributes) if attributes else n.MatMul(*operands)

    return build


def _narrow_weights(rows):
    def build(n):
        levels = n.rng.integers(-127, 128, (96, 40)).astype("int8")
        scales = np.abs(n.random(40, scale=0.01)) + 0.001
        return n.MatMul(n.input([rows, 96]), n.DequantizeLinear(levels, scales, axis=1))

    return build


def _attention(queries, keys, depth, width):
    def build(n):
        q, k, v = (n.input([2, *size]) for size in ((queries, depth), (depth, keys), (keys, width)))
        scores = n.Add(n.Mul(n.MatMul(q, k), depth**-0.5), n.input([queries, keys]))
        return n.MatMul(n.Softmax(scores, axis=-1), v)

    return build


CASES = {
    "cnn": lambda n: small_cnn(n, n.input([1, 3, 24, 24])),
    "transformer": lambda n: small_transformer(n, n.input([2, 19], "int64")),
    "product": _product([37, 200], 44),
    "ragged product": _product([3, 11, 67], 29),
    "thin product": _product([3, 300], 21),
    "two inputs": lambda n: n.MatMul(n.input([3, 20, 70]), n.input([3, 70, 36])),
    "float16 product": _product([37, 136], 24, "float16"),
    "thin float16 product": _product([2, 72], 24, "float16"),
    "float16 convolution": _conv([1, 16, 9, 9], 24, [3, 3], "float16", pads=[1] * 4),
    "byte product": _bytes([21, 208], [208, 40], 128),
    "thin byte product": _bytes([1, 203], [203, 9], 7),
    "byte convolution": _bytes([1, 32, 7, 7], [24, 32, 3, 3], 30, pads=[1] * 4),
    "narrow weights": _narrow_weights(19),
    "thin narrow weights": _narrow_weights(1),
    "convolution": _conv(
        [2, 12, 9, 7], 20, [3, 2], pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]
    ),
    "groups": _conv([1, 36, 6, 6], 48, [3, 3], group=3, pads=[1] * 4),
    "volume": _conv([1, 5, 4, 5, 6], 9, [2, 3, 3], pads=[1] * 6),
    "depthwise": _conv([1, 36, 16, 16], 36, [3, 3], group=36, pads=[1] * 4),
    "pool": lambda n: n.AveragePool(
        n.input([1, 32, 32, 32]), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    ),
    "long sums": lambda n: n.ReduceSum(n.input([3, 150_000]), [1]),
    "sums down": lambda n: n.ReduceMax(n.input([4000, 6]), [0]),
    "softmax": lambda n: n.LogSoftmax(n.input([5, 1003]), axis=1),
    "attention": _attention(21, 75, 24, 40),
}


def built(name):
    net = Net(opset=21)
    return net, CASES[name](net)
