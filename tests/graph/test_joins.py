"""Concatenation, splitting and shuffling, with few or no copies."""

import random

import numpy as np
import pytest
from support import EFFORT, TARGETS, Net, check


def conv(net, x, inputs, outputs, size=1, **options):
    weights = net.random(outputs, inputs, size, size) / size / inputs**0.5
    return net.Relu(net.Conv(x, weights, pads=[size // 2] * 4, **options))


@pytest.mark.parametrize("target", TARGETS)
def test_a_dense_block_copies_nothing(target):
    net = Net()
    features = [conv(net, net.input(["n", 3, 9, "w"]), 3, 20)]
    for count in range(4):
        both = net.Mul(net.Concat(*features, axis=1), net.random(20 + 12 * count, 1, 1))
        features.append(conv(net, both, 20 + 12 * count, 12, 1 + 2 * (count % 2)))
    y = net.GlobalAveragePool(net.Concat(*features, axis=1))
    model = check(net, y, [{"n": 1, "w": 7}, {"n": 3, "w": 20}], target=target)
    names = [step.kernel for step in model.program.manifest.steps]
    assert not any("concatenate" in name or "copy" in name for name in names)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("groups", "channels"), [(2, 44), (2, 64), (3, 42), (4, 20)])
def test_channel_shuffle(target, groups, channels):
    net, half = Net(), channels // 2
    x = conv(net, net.input([2, 3, 7, 9]), 3, channels)
    for _ in range(2):
        kept, changed = net.Split(x, axis=1, num_outputs=2, outputs=2)
        x = net.Concat(kept, conv(net, changed, half, half), axis=1)
        x = net.Transpose(net.Reshape(x, [2, groups, -1, 7, 9]), perm=[0, 2, 1, 3, 4])
        x = net.Reshape(x, [2, channels, 7, 9])
    check(net, conv(net, x, channels, 5), target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
@pytest.mark.parametrize(("start", "step"), [(0, 2), (1, 2), (-1, -1)])
def test_slices_along_the_lanes(target, dtype, start, step):
    net = Net()
    y = net.Slice(net.input([3, "n"], dtype), [start], [step * 999], [1], [step])
    check(net, y, [{"n": 5}, {"n": 64}, {"n": 131}], target=target)


@pytest.mark.parametrize("seed", range(24 * EFFORT))
def test_random_uses_of_parts(seed):
    """Parts repeat, nest, and are reshaped, sorted and returned."""
    rng, net = random.Random(seed), Net(seed)
    values = [(net.input([2, 24, 24]), [2, 24, 24])]
    for _ in range(12):
        (x, shape), kind, axis = rng.choice(values[-4:]), rng.random(), rng.randrange(3)
        if kind < 0.4:
            y = net.Tanh(net.MatMul(x, net.random(shape[2], 24) / shape[2] ** 0.5))
            values.append((y, [*shape[:2], 24]))
        elif kind < 0.8 and np.prod(shape) < 20000:
            fits = [v for v in values if np.array_equal(*np.delete([v[1], shape], axis, 1))]
            parts = [(x, shape), *rng.choices(fits[-3:], k=rng.randint(1, 2))]
            joined = [sum(v[1][k] for v in parts) if k == axis else shape[k] for k in range(3)]
            values.append((net.Concat(*[v[0] for v in parts], axis=axis), joined))
        elif kind < 0.9:
            turned = [shape[0], shape[2], shape[1]]
            values.append((net.Softmax(net.Reshape(x, turned), axis=axis), turned))
        else:
            values.append((net.TopK(x, [shape[2]], outputs=2)[0], shape))
    check(net, [values[-1][0], *(x for x, _ in rng.sample(values[1:-1], 2))], tolerance=1e-4)
