"""Values that engines often get wrong."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import HOST_TARGETS, TARGETS, Net, check, single

import tilewright as tw

nan, inf = np.nan, np.inf
pytestmark = pytest.mark.filterwarnings("error")


def floats(*values):
    return np.array(values, "float32")


def folded(op_type, *inputs, **attributes):
    net = Net()
    return tw.compile(net.model(getattr(net, op_type)(*inputs, **attributes)))()


both_ways = pytest.mark.parametrize(
    "run", [folded, *(partial(single, target=name) for name in TARGETS)], ids=["folded", *TARGETS]
)


@both_ways
def test_nan_survives(run):
    assert_array_equal(run("Relu", floats(nan, -1)), [nan, 0])
    assert_array_equal(run("Clip", floats(nan, -1, 9), 0.0, 6.0), [nan, 0, 6])
    assert_array_equal(run("Max", floats(nan, 1), floats(1, nan)), [nan, nan])
    assert_array_equal(run("ReduceMax", floats(2, nan, *range(40))), [nan])
    assert_array_equal(run("ArgMax", floats(2, nan, 7)), [1])
    assert_array_equal(
        run("MaxPool", floats(1, nan, 3, 4)[None, None], kernel_shape=[2]), [[[nan, nan, 4]]]
    )
    assert_array_equal(run("Softmax", floats(-inf, -inf)), [nan, nan])
    assert_array_equal(run("Softmax", floats(-inf, 3)), [0, 1])


@both_ways
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_truncates_and_never_traps(run, dtype):
    least = np.iinfo(dtype).min
    x, y = np.array([[8, -8, 7, -7, 5, least], [-3, 3, -2, 2, 0, -1]], dtype)
    assert_array_equal(run("Div", x, y), [-2, -2, -3, -3, 0, least])
    assert_array_equal(run("Mod", x, y), [-1, 1, -1, 1, 0, 0])


@both_ways
def test_casts(run):
    assert_array_equal(
        run("Cast", floats(-1.9, 1e20, -inf, nan), to=6), [-1, 2**31 - 1, -(2**31), 0]
    )
    assert_array_equal(run("Cast", floats(0, -0.0, nan, 1e-40), to=9), [False, False, True, True])
    net = Net()
    y = net.Cast(net.Cast(net.input([2]), to=6), to=9)
    assert_array_equal(tw.compile(net.model(y))(floats(-0.2, 0.1)), [False, False])


@both_ways
def test_integer_powers_are_exact(run):
    x, y = np.array([[3, -1, 2, 0, -2], [39, -3, -1, 0, 5]])
    assert_array_equal(run("Pow", x, y), [3**39, -1, 0, 1, -32])


@both_ways
def test_functions_from_the_c_library(run):
    x = np.linspace(0.1, 3, 19)
    assert_allclose(run("Exp", x), np.exp(x), rtol=1e-14)
    assert_allclose(run("Sin", x.astype("float32")), np.sin(x), atol=1e-6)


@both_ways
def test_edges(run):
    ramp = np.arange(10, dtype="float32")
    assert_array_equal(run("Slice", ramp, [9], [0], [0], [-3]), [9, 6, 3])
    assert_array_equal(run("Slice", ramp, [-1], [-(2**63)], [0], [-4]), [9, 5, 1])
    pooled = run("AveragePool", ramp[None, None, :4], kernel_shape=[1], strides=[2], ceil_mode=1)
    assert_array_equal(pooled, [[[0, 2]]])
    normal = run("LayerNormalization", ramp[:4] + 80000, np.ones(4, "float32"))
    assert_allclose(normal, [-1.342, -0.447, 0.447, 1.342], atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_long_sums_do_not_drift(target):
    x = np.full((2_000_000, 4), 0.1, "float32")
    assert_allclose(single("ReduceMean", x, target=target), [[0.1]], rtol=1e-5)
    assert_allclose(single("ReduceMean", x, [0], target=target), [[0.1] * 4], rtol=1e-5)


def test_empty_tensors():
    net = Net()
    x, w = net.input(["rows", "depth"]), net.input(["depth", 5])
    model = tw.compile(net.model(net.Add(net.MatMul(x, w), 1.0), net.ReduceSum(x), net.Softmax(x)))
    for rows, depth in ((0, 3), (3, 0), (0, 0)):
        product, total, soft = model(*net.feed(rows=rows, depth=depth).values())
        assert_array_equal(product, np.ones((rows, 5)))
        assert total.tolist() == [[0]] and soft.shape == (rows, depth)


def test_padding_is_not_passed_through_a_fused_producer():
    net = Net()
    y = net.Conv(net.Add(net.input([1, 20, 6, 6]), 3.0), net.random(8, 20, 3, 3), pads=[1] * 4)
    check(net, [y, net.Pad(net.Sigmoid("x0"), [0, 0, 1, 1] * 2)])


def test_rows_past_two_to_the_31():
    table = np.zeros((2**21 + 2, 1024), "int8")  # Untouched pages take no memory.
    table[-1] = np.arange(1024) % 100
    assert_array_equal(single("Gather", table, np.array([2**21 + 1])), table[-1:])


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize("columns", [1, 40])
def test_an_index_out_of_range_is_an_error_and_the_model_lives_on(target, columns):
    net = Net()
    table = net.random(3, columns)
    model = tw.compile(
        net.model(net.Relu(net.Gather(table, net.input(["n"], "int64")))), target=target
    )
    for bad in (3, -4, 2**62, -(2**63)):
        with pytest.raises(tw.Error, match=rf"Gather node 'v0_0': index {bad} is out .* size 3"):
            model(np.array([0] * 9000 + [bad, 1]))
    assert_array_equal(model(np.array([0, -1])), np.maximum(table[[0, 2]], 0))
    with pytest.raises(tw.Error, match="index 3 is out of range"):
        folded("Gather", table, [0, 3])


def test_resize_uses_the_given_scale():
    x = np.arange(9, dtype="float32").reshape(1, 1, 3, 3)
    net = Net()
    y = net.Resize(net.input(x.shape), "", floats(1, 1, 2.5, 2.5), mode="linear")
    at = np.clip((np.arange(7) + 0.5) / 2.5 - 0.5, 0, 2)
    assert_allclose(tw.compile(net.model(y))(x)[0, 0], 3 * at[:, None] + at, atol=1e-6)


def test_repacking_blocked_channels():
    net, x = Net(), np.arange(160, dtype="float32").reshape(2, 5, 2, 2, 4)
    halves = net.Transpose(
        net.Reshape(net.input(x.shape), [2, 5, 2, 2, 2, 2]), perm=[0, 1, 4, 2, 3, 5]
    )
    y = tw.compile(net.model(net.Reshape(halves, [2, 10, 2, 2, 2])))(x)
    assert_array_equal(y, x.reshape(2, 5, 2, 2, 2, 2).transpose(0, 1, 4, 2, 3, 5).reshape(y.shape))


@pytest.mark.parametrize("target", TARGETS)
def test_every_other_lane_of_a_row_that_ends_in_the_first_vector(target):
    n = Net()
    rows = n.Gather(n.input([9, 7, "n"], "bool"), np.arange(18) % 7, axis=1)
    column = n.Cast(n.Unsqueeze(n.Gather(rows, [1], axis=2), [1]), to=1)
    pooled = n.MaxPool(column, kernel_shape=[1, 1], strides=[2, 2])
    least = n.ArgMin(n.Cast(pooled, to=3), axis=1)
    check(n, [n.Cast(least, to=6), least], [{"n": 33}], target=target)
