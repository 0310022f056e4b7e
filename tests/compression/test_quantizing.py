"""Quantised models, against the float ones and against ONNX Runtime running their export."""

import numpy as np
import onnx
import pytest
from emulation import run_on_arm
from support import TARGETS, Net, assert_close, reference, small_cnn, small_transformer

import tilewright as tw
from tilewright.bench.timing import relative_error
from tilewright.compression.calibration import choose_range
from tilewright.compression.statistics import Statistics
from tilewright.tvm import relay


def cnn(count=12, shape=(1, 3, 20, 20), **sizes):
    net = Net()
    proto = net.model(small_cnn(net, net.input(shape)))
    return proto, [net.feed(**sizes) for _ in range(count)]


def transformer(count=12):
    net = Net()
    proto = net.model(small_transformer(net, net.input(["batch", "tokens"], "int64")))
    return proto, [{"x0": net.rng.integers(0, 50, (2, 5 + k))} for k in range(count)]


def error(model, proto, feed):
    return relative_error(list(model.run(feed).values()), reference(proto, feed))


@pytest.mark.parametrize(
    ("make", "options", "most"),
    [
        (cnn, {}, 0.01),
        (cnn, {"per_tensor": True, "calibration": "minmax"}, 0.01),
        (transformer, {}, 0.02),
        (transformer, {"per_tensor": True, "calibration": "percentile"}, 0.03),
        (transformer, {"quantize": "int8-weights"}, 0.01),
        (transformer, {"quantize": "int4-weights"}, 0.1),
    ],
)
def test_it_is_close_and_small_and_exports(make, options, most, tmp_path):
    proto, (fresh, *feeds) = make()
    small = tw.compress(proto, feeds, max_error=None, **options)
    assert 0 < (own := error(small, proto, fresh)) < most and small.report.error < most
    assert all(layer.precision != "float32" for layer in small.report.layers)
    assert small.report.compressed_bytes < small.report.original_bytes
    small.save(tmp_path / "small.tw")
    np.testing.assert_array_equal(tw.load(tmp_path / "small.tw")(**fresh), small(**fresh))
    small.export_onnx(tmp_path / "small.onnx")
    exported = onnx.load(tmp_path / "small.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert error(small, exported, fresh) < own / 2
    assert error(tw.compile(exported), exported, fresh) < own / 2


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_does_the_same_integer_arithmetic(target, tmp_path):
    net = Net()
    x = net.Relu(net.Conv(net.input([1, 5, 12, 12]), net.random(20, 5, 3, 3), pads=[1] * 4))
    y = net.Conv(
        net.Relu(net.Add(net.Conv(x, net.random(20, 20, 1, 1)), x)), net.random(9, 20, 3, 3)
    )
    feeds, plan = [net.feed() for _ in range(6)], tmp_path / "plan.json"
    host, other = (tw.compress(net.model(y), feeds, plan=plan, target=x) for x in ("cpu", target))
    results = [other(**feeds[0])] if other.runs_here else run_on_arm(other, feeds[0])
    # Without fused multiply-adds, a scale rounds once more, which can move a byte by one.
    assert_close(results, [host(**feeds[0])], 1e-6 if target != "sse4" else 1e-2)


def linear_layers(net, x, *weights):
    for w in weights:
        x = net.MatMul(x, w)
    return net.model(x)


def test_the_reported_error_is_that_on_samples_that_calibration_never_saw():
    net = Net()
    proto = linear_layers(net, net.input([8, 32]), net.random(32, 32))
    feeds = [net.feed() for _ in range(5)]
    feeds[4]["x0"] *= 10
    small = tw.compress(proto, feeds, per_tensor=True, max_error=None)
    assert small.report.held_out == 1 and error(small, proto, feeds[0]) < 0.03
    assert small.report.error == pytest.approx(error(small, proto, feeds[4]), rel=1e-3)
    assert small.report.error > 0.3


def with_an_outlier(net):
    """The second layer's input has a huge channel, which that layer ignores."""
    first, second = net.random(32, 32), net.random(32, 32)
    first[:, 0], second[0] = first[:, 0] * 300, 0
    proto = linear_layers(net, net.input([64, 32]), first, second, net.random(32, 32))
    return proto, [net.feed() for _ in range(10)]


def test_the_guard_raises_only_the_sensitive_layer_and_the_tracker_names_it():
    proto, feeds = with_an_outlier(Net())
    loose = tw.compress(proto, feeds, per_tensor=True, max_error=None, track=True)
    assert loose.report.error > 0.3 and loose.report.first_divergence == loose.report.layers[1].name
    held = tw.compress(proto, feeds, per_tensor=True, track=True)
    assert [x.precision for x in held.report.layers] == ["int8", "float32", "int8"]
    assert error(held, proto, feeds[0]) < 0.05 and held.report.first_divergence is None


def test_smoothing_tames_an_outlier():
    proto, feeds = with_an_outlier(Net())
    assert tw.compress(proto, feeds, max_error=None).report.error < 0.05


def test_the_guard_takes_four_bits_to_eight_and_can_use_a_metric():
    proto, feeds = transformer()

    def worst(expected, actual):
        return np.abs(expected - actual).max()

    small = tw.compress(proto, feeds, quantize="int4-weights", metric=worst, max_error=0.02)
    assert "int8-weights" in {x.precision for x in small.report.layers}
    held_out = [worst(reference(proto, x)[0], small(**x)) for x in feeds[4::5]]
    assert (
        small.report.error == pytest.approx(np.mean(held_out), rel=1e-3)
        and np.mean(held_out) <= 0.02
    )


def test_an_error_that_cannot_hold_is_refused_with_the_figures(tmp_path):
    proto, feeds = with_an_outlier(Net())
    with pytest.raises(tw.Error, match=r"max_error=1e-05: it is 0\.\d+ with all"):
        tw.compress(proto, feeds, max_error=1e-5, plan=tmp_path / "plan.json")
    with pytest.raises(tw.Error, match=r"is 0\.\d+ with no layer quantised"):
        tw.compress(proto, feeds, prune=0.5)
    assert not list(tmp_path.iterdir())


def test_rounding_cancels_errors_and_leaves_no_bias():
    net = Net()
    weights, mixing = net.random(64, 40), net.random(6, 64)
    proto = linear_layers(net, net.input([100, 64]), weights)
    feeds = [{"x0": net.random(100, 6) @ mixing + 0.1 * net.random(100, 64) + 2} for _ in range(11)]
    x, steps = feeds.pop()["x0"], np.abs(weights).max(0) / 127
    ours = tw.compress(proto, feeds, quantize="int8-weights")(x) - x @ weights
    nearest = x @ (np.rint(weights / steps) * steps - weights)
    assert np.linalg.norm(ours) < 0.3 * np.linalg.norm(nearest)
    assert np.linalg.norm(ours.mean(0)) < 0.02 * np.linalg.norm(nearest.mean(0))


def test_calibration_methods():
    values = np.random.default_rng(0).laplace(size=(40, 50_000, 1)).astype("float32")
    values[30, 0] = 40
    found = Statistics()
    for rows in values:
        found.add(rows)
    assert choose_range(found, "minmax") == (values.min(), 40)
    limit = np.percentile(np.abs(values), 99.99)
    assert choose_range(found, "percentile") == pytest.approx((-limit, limit), rel=0.01)

    def noise(low, high):
        step = (high - low) / 255
        return np.square(np.rint(values.clip(low, high) / step) * step - values).mean()

    assert noise(*choose_range(found, "mse")) < 1.05 * min(noise(-x, x) for x in range(6, 15))
    assert 5 < choose_range(found, "kl")[1] < 20


def test_tables_of_embeddings_shrink():
    net = Net()
    rows = net.Gather(net.random(2000, 64), net.input([1, "n"], "int64"))
    proto, feed = linear_layers(net, rows, net.random(64, 8)), {"x0": np.array([[1999, -5, 0]])}
    small = tw.compress(proto, [net.feed(n=9) for _ in range(4)])
    assert small.report.compressed_bytes < 0.3 * small.report.original_bytes
    assert error(small, proto, feed) < 0.03


def test_a_graph_built_by_hand():
    rng, x = np.random.default_rng(0), relay.var("x", shape=(1, 9, 9, 8))
    y = x
    for shape in ((3, 3, 8, 32), (1, 1, 32, 8)):
        weights = relay.const(rng.standard_normal(shape).astype("float32"))
        y = relay.nn.relu(relay.nn.conv2d(y, weights, data_layout="NHWC", kernel_layout="HWIO"))
    function, data = relay.Function([x], y), rng.standard_normal((10, 9, 9, 8))
    sample = data[:1].astype("float32")
    assert (
        relative_error([tw.compress(function, data)(sample)], [tw.compile(function)(sample)]) < 0.03
    )
