"""Pruning channels that nothing reads must change nothing, whatever they pass through."""

import numpy as np
import pytest
from support import Net, assert_close, reference, small_cnn

import tilewright as tw
from tilewright.compression import measuring


def check(net, y, share=0.5, **sizes):
    proto, feeds = net.model(y), [net.feed(**sizes) for _ in range(6)]
    small = tw.compress(proto, feeds, quantize=None, prune=share, max_error=1e-5)
    fresh = net.feed(**sizes)
    assert_close(small.run(fresh).values(), reference(proto, fresh), 2e-5)
    return [layer.channels for layer in small.report.layers]


def half(net, count):
    return net.rng.permutation(np.arange(count) < count // 2)


def conv(net, x, is_read, outputs, size=1, **attributes):
    weights = net.random(outputs, len(is_read), size, size, scale=0.2) * is_read[:, None, None]
    return net.Conv(x, weights, net.random(outputs), pads=[size // 2] * 4, **attributes)


def every(count):
    return np.ones(count, bool)


def test_residuals_norms_depthwise_layers_and_gates():
    net = Net()
    trunk, inner, gate = half(net, 32), half(net, 64), half(net, 32)
    x = conv(net, net.input(["n", 3, 8, 8]), every(3), 32, 3)
    x = net.MaxPool(net.Relu(x), kernel_shape=[2, 2])
    y = net.BatchNormalization(x, *[net.random(32) for _ in range(3)], np.abs(net.random(32)) + 1)
    y = conv(net, net.Relu(conv(net, y, trunk, 64)), every(1), 64, 3, group=64)
    squeezed = net.Relu(conv(net, net.GlobalAveragePool(y), inner, 32))
    y = net.Mul(y, net.Sigmoid(conv(net, squeezed, gate, 64)))
    x = net.Add(x, conv(net, y, inner, 32))
    assert check(net, conv(net, x, trunk, 40), n=2) == [16, 32, 32, 16, 32, 16, 40]


def test_concatenation_groups_slices_and_flattening():
    net = Net()
    x, first, second = net.input([1, 3, 4, 4]), half(net, 32), half(net, 8).repeat(4)
    grouped = conv(net, conv(net, x, every(3), 64), every(8), 32, 3, group=8)
    joined = net.Concat(conv(net, x, every(3), 32), x, grouped, axis=1)
    joined = conv(net, joined, np.concatenate([first, every(3), second]), 64)
    left, right = net.Split(joined, axis=1, num_outputs=2, outputs=2)
    weights = net.random(32 * 16, 5) * first.repeat(16)[:, None]
    assert check(net, net.MatMul(net.Flatten(net.Mul(left, right)), weights)) == [16, 32, 16, 32, 5]


@pytest.mark.parametrize("is_fused", [False, True])
def test_attention_heads_and_mlp_widths(is_fused):
    net = Net()
    x, heads = net.input(["b", "t", 48]), np.array([0, 1, 1, 0], bool).repeat(16)

    def linear(x, is_read, outputs):
        weights = net.random(len(is_read), outputs, scale=0.2) * is_read[:, None]
        return net.Add(net.MatMul(x, weights), net.random(outputs))

    if is_fused:
        all_three = net.Reshape(linear(x, every(48), 192), [0, 0, 3, 4, 16])
        q, k, v = (net.Gather(all_three, np.int64(part), axis=2) for part in range(3))
    else:
        q, k, v = (net.Reshape(linear(x, every(48), 64), [0, 0, 4, 16]) for _ in range(3))
    q, k, v = (
        net.Transpose(y, perm=[0, 2, *p]) for y, p in ((q, [1, 3]), (k, [3, 1]), (v, [1, 3]))
    )
    mixed = net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.1), axis=-1), v)
    mixed = net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 64])
    x = net.LayerNormalization(linear(mixed, heads, 48), net.random(48), net.random(48))
    y = linear(net.Gelu(linear(x, every(48), 128)), half(net, 128), 48)
    assert check(net, y, b=2, t=7) == [96, 48, 64, 48]


def test_a_lost_channel_leaves_its_mean_behind():
    net = Net()
    weights = net.random(8, 32) * half(net, 32)
    hidden = net.Relu(net.Add(net.MatMul(net.input([4, 8]), weights), np.abs(net.random(32)) + 3))
    assert check(net, net.MatMul(hidden, net.random(32, 8))) == [16, 8]


@pytest.mark.parametrize("op", ["Softmax", "CumSum", "ReduceSum"])
def test_channels_that_an_operator_mixes_all_stay(op):
    net = Net()
    x = net.MatMul(net.input([4, 8]), net.random(8, 64))
    mixed = getattr(net, op)(x, *{"CumSum": [np.int64(1)], "ReduceSum": [[1]]}.get(op, []))
    proto = net.model(net.MatMul(net.Add(x, mixed), net.random(64, 8)))
    with pytest.raises(tw.Error, match="no channel can be pruned"):
        tw.compress(proto, [net.feed(), net.feed()], prune=0.5, max_error=None)


def test_a_latency_is_met_by_pruning_no_more_than_it_needs(monkeypatch):
    """The clock is replaced by a count of multiplies."""

    def seconds(judge, models, budget=0):
        return [sum(x.multiply_adds for x in m.program.manifest.steps) * 1e-9 for m in models]

    monkeypatch.setattr(measuring.Judge, "seconds", seconds)
    net = Net()
    x = net.input([64, 64])
    for shape in ((64, 512), (512, 256), (256, 8)):
        x = net.Relu(net.MatMul(x, net.random(*shape)))
    proto, feeds = net.model(x), [net.feed() for _ in range(3)]
    report = tw.compress(proto, feeds, latency=5e-3, max_error=None).report
    assert 4.2e-3 < report.compressed_seconds <= 5e-3 < report.original_seconds
    with pytest.raises(tw.Error, match="out of reach"):
        tw.compress(proto, feeds, quantize=None, latency=1e-6, max_error=None)


def test_pruned_tensors_are_tracked_by_the_channels_that_stay(tmp_path):
    net = Net()
    proto = net.model(small_cnn(net, net.input([1, 3, 16, 16])))
    options = {"prune": 0.4, "max_error": None, "track": "relu", "track_folder": tmp_path / "kept"}
    report = tw.compress(proto, [net.feed() for _ in range(5)], **options).report
    ((name, error),) = report.tracked[0].errors.items()
    before, after = (
        np.load(tmp_path / "kept" / f"{x}.npz")[name] for x in ("baseline", "optimize")
    )
    assert error < 0.03 and after.shape[1] < before.shape[1] == 24
