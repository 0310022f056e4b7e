"""Random QDQ graphs against ONNX Runtime. With short binary fractions, both are exact."""

import numpy as np
import pytest
from support import EFFORT, Net, check


class Grower:
    """Values are 6 by 6 images, each with its count of channels. Layers get rounded inputs."""

    def __init__(self, seed):
        self.net = Net(seed, opset=21)
        self.rng = self.net.rng
        channels = self.pick(1, 3, 8, 20)
        self.values = [(self.rounded(self.net.input(["n", channels, 6, 6]), channels), channels)]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def fractions(self, *shape):
        return np.asarray(self.rng.integers(-12, 13, shape) / 4, "float32")

    def grid(self, shape, exponents):
        dtype = self.pick("uint8", "int8")
        zeros = self.pick(0, 128, self.rng.integers(100, 150, shape)) - 128 * (dtype == "int8")
        scales = np.asarray(2.0 ** -self.rng.integers(*exponents, shape), "float32")
        return scales, np.broadcast_to(zeros, shape).astype(dtype)

    def rounded(self, x, channels):
        axis, size = self.pick((1, ()), (1, ()), (1, ()), (1, (channels,)), (3, (6,)))
        grid = self.grid(size, (2, 4))
        levels = self.net.QuantizeLinear(x, *grid, axis=axis)
        return self.net.DequantizeLinear(levels, *grid, axis=axis)

    def weights(self, *shape):
        axis = self.pick(None, 0, 0, 1)
        scales, zeros = self.grid(() if axis is None else (shape[axis],), (3, 5))
        spread = zeros.reshape([-1 if k == axis else 1 for k in range(len(shape))])
        levels = spread + self.rng.integers(0, 7, shape) - 3 * (spread != np.iinfo(zeros.dtype).min)
        return self.net.DequantizeLinear(levels.astype(zeros.dtype), scales, zeros, axis=axis or 0)

    def layer(self, x, channels):
        net, outputs, size = self.net, self.pick(1, 8, 20), self.pick(1, 3)
        x, kind = (
            self.rounded(x, channels),
            self.pick("conv", "conv", "depthwise", "rows", "turned"),
        )
        if kind == "conv":
            return net.Conv(
                x, self.weights(outputs, channels, size, size), pads=[size // 2] * 4
            ), outputs
        if kind == "depthwise":
            return net.Conv(
                x, self.weights(channels, 1, 3, 3), group=channels, pads=[1] * 4
            ), channels
        if kind == "rows":
            return net.MatMul(x, self.weights(6, 6)), channels
        weights = net.Transpose(self.weights(outputs, channels))
        y = net.MatMul(net.Transpose(x, perm=[0, 2, 3, 1]), weights)
        return net.Transpose(y, perm=[0, 3, 1, 2]), outputs

    def grow(self):
        net = self.net
        x, channels = self.pick(*self.values[-2:])
        other = self.pick(*(y for y, count in self.values if count in (1, channels)))
        x, channels = self.layer(x, channels) if self.rng.random() < 0.7 else (x, channels)
        shapes = (), (channels, 1, 1), (6,)
        steps = [
            lambda: net.Relu(x),
            lambda: net.Clip(x, *self.fractions(2)),
            lambda: net.Add(x, self.fractions(*self.pick(*shapes))),
            lambda: net.Mul(np.sign(self.fractions(*self.pick(*shapes))), x),
            lambda: net.Add(*self.rng.permutation([x, other]).tolist()) if same(other) else x,
            lambda: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
            lambda: net.Transpose(x, perm=[0, 1, 3, 2]),
            lambda: self.rounded(x, channels),
        ]

        def same(y):
            return dict(self.values)[y] in (1, channels)

        for _ in range(self.rng.integers(5)):
            x = self.pick(*steps)()
        if self.rng.random() < 0.2:
            parts = self.rounded(x, channels), self.rounded(other, dict(self.values)[other])
            x, channels = net.Concat(*parts, axis=1), channels + dict(self.values)[other]
        self.values.append((x, channels))


@pytest.mark.parametrize("seed", range(30 * EFFORT))
def test_random_qdq_graphs(seed):
    grower = Grower(seed)
    for _ in range(4):
        grower.grow()
    outputs = dict.fromkeys(grower.net.Identity(x) for x, _ in grower.values[-2:])
    check(grower.net, list(outputs), [{"n": 2}], tolerance=0)
