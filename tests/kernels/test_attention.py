"""Attention in the forms that exporters write, against ONNX Runtime and NumPy."""

import random

import numpy as np
import pytest
from support import EFFORT, TARGETS, Net, assert_close, check, kernels, reference, run_function

import tilewright as tw
from tilewright.loop.expr import Buffer
from tilewright.loop.interpreter import interpret
from tilewright.loop.stmt import function_of
from tilewright.ops import elementwise as ew
from tilewright.ops.attention import Step, attention
from tilewright.schedule import Schedule

HEADS_FIRST = [0, 2, 1, 3]


def attend(net, batch, heads, queries, keys, depth, width, change=str, zeroes_nan=False):
    shapes = (queries, depth), (keys, depth), (keys, width)
    q, k, v = (net.input([batch, length, heads, size]) for length, size in shapes)
    scores = net.MatMul(net.Transpose(q, perm=HEADS_FIRST), net.Transpose(k, perm=[0, 2, 3, 1]))
    weights = net.Softmax(change(net.Mul(scores, depth**-0.5)), axis=-1)
    if zeroes_nan:
        weights = net.Where(net.IsNaN(weights), 0.0, weights)
    mixed = net.MatMul(weights, net.Transpose(v, perm=HEADS_FIRST))
    return net.Transpose(mixed, perm=HEADS_FIRST)


def is_fused(model, feed):
    return not any("softmax" in name for name in kernels(model, feed))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(4 * EFFORT))
def test_random_sizes_and_masks(target, seed):
    rng, net = random.Random(seed), Net(seed)
    shape = [rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 150), rng.randint(1, 300)]

    def change(scores):
        bias = net.input([rng.choice((1, size)) for size in shape])
        hidden = net.rng.random([rng.choice((1, size)) for size in shape[2:]]) < 0.3
        return net.Where(hidden, -1e4, net.Add(bias, net.Tanh(scores)))

    check(net, attend(net, *shape, rng.randint(1, 70), rng.randint(1, 70), change), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_symbolic_sizes(target):
    net = Net()
    y = attend(net, "b", 2, "m", "n", 24, 40, lambda x: net.Add(x, net.input(["b", 1, "m", "n"])))
    sizes = [(1, 1, 1), (2, 17, 129), (1, 70, 5), (3, 1, 300)]
    check(net, y, [dict(zip("bmn", size, strict=True)) for size in sizes], target=target)


def test_no_keys_give_zeros():
    net = Net()
    model = tw.compile(net.model(attend(net, 1, 2, 3, "n", 4, 5)))
    np.testing.assert_array_equal(model(**net.feed(n=0)), np.zeros((1, 3, 2, 5), "float32"))


def test_a_mask_for_each_window():
    net = Net()

    def change(scores):
        masked = net.Add(net.Reshape(scores, [2, 3, 2, 9, 9]), net.random(1, 3, 1, 9, 9))
        return net.Reshape(masked, [6, 2, 9, 9])

    assert is_fused(check(net, attend(net, 6, 2, 9, 9, 8, 8, change)), net.feed())


def test_weights_that_are_also_an_output_are_still_right():
    net = Net()
    weights = net.Softmax(net.MatMul(net.input([2, 5, 8]), net.input([8, 7])), axis=-1)
    check(net, [net.MatMul(weights, net.input([7, 3])), weights])


def test_heads_share_keys_and_values():
    net = Net()
    weights = net.Softmax(net.MatMul(net.input([2, 3, 20, 8]), net.input([2, 1, 8, 33])), axis=-1)
    y = net.Relu(net.MatMul(weights, net.input([33, 5])))
    assert is_fused(check(net, y), net.feed())


@pytest.mark.parametrize("zeroes_nan", [False, True])
def test_rows_that_are_masked_or_not_finite(zeroes_nan):
    net = Net()
    y = attend(net, 2, 1, 6, 200, 8, 8, lambda x: net.Add(x, net.input([6, 200])), zeroes_nan)
    feed, proto = net.feed(), net.model(y)
    queries, _, values, mask = feed.values()
    mask[0], mask[1, :150], mask[2], mask[3, 199] = -np.inf, -np.inf, np.finfo("f").min, np.inf
    queries[0, 4, 0, 0], values[1, 7, 0, 3] = np.nan, np.nan
    with np.errstate(invalid="ignore"):
        scores = queries[:, :, 0] @ feed["x1"][:, :, 0].transpose(0, 2, 1) * np.float32(8**-0.5)
        powers = np.exp((scores + mask) - (scores + mask).max(-1, keepdims=True))
        weights = powers / powers.sum(-1, keepdims=True)
    weights = np.nan_to_num(weights) if zeroes_nan else weights
    model = tw.compile(proto)
    assert is_fused(model, feed)
    assert_close([model(**feed)[:, :, 0]], [weights @ values[:, :, 0]])


def test_queries_keys_and_values_come_from_one_product():
    net = Net()
    x = net.input([2, 10, 24])
    q, k, v = (net.MatMul(x, net.random(24, n) / 5) for n in (16, 16, 6))
    q, v = net.Add(q, net.random(16)), net.Add(net.random(1, 6), v)
    q, k, v = (net.Reshape(y, [2, 10, 2, -1]) for y in (q, k, v))
    scores = net.MatMul(net.Transpose(q, perm=HEADS_FIRST), net.Transpose(k, perm=[0, 2, 3, 1]))
    y = net.MatMul(net.Softmax(scores, axis=-1), net.Transpose(v, perm=HEADS_FIRST))
    assert len(kernels(check(net, y), net.feed())) == 2


def test_threads_do_not_change_the_result():
    net = Net()
    proto, feed = net.model(attend(net, 1, 3, 100, 300, 32, 32)), net.feed()
    one, many = (tw.compile(proto, threads=n)(**feed) for n in (1, 7))
    np.testing.assert_array_equal(one, many)
    assert_close([one], reference(proto, feed))


@pytest.mark.parametrize("seed", range(8 * EFFORT))
def test_the_template_at_random_parameters(seed):
    rng = random.Random(seed)
    queries, keys, depth, width = (rng.randint(1, 6) for _ in range(4))
    shapes = (2, queries, depth), (2, keys, depth), (2, keys, width), (keys, queries)
    inputs = [Buffer(f"x{n}", shape, "float32") for n, shape in enumerate(shapes)]
    y = attention(*inputs, steps=(Step(ew.add, (), (0, 1)),), zeroes_nan=True, order=(1, 0, 2))
    schedule = Schedule(function_of("f", inputs, [y]))
    schedule.compute_inline("add")
    names = "queries keys score_rows score_vectors mix_rows mix_vectors".split()
    sizes = {name: rng.randint(1, 3) for name in names}
    schedule.apply_template("attention", [x.name for x in schedule.blocks], lanes=2, **sizes)
    q, k, v, bias = (np.random.default_rng(seed).standard_normal(x, "float32") for x in shapes)
    powers = np.exp(q @ k.transpose(0, 2, 1) + bias.T)
    expected = (powers / powers.sum(-1, keepdims=True) @ v).transpose(1, 0, 2)
    for run in (interpret, run_function):
        assert_close(run(schedule.function, [q, k, v, bias]), [expected])


def test_a_step_before_the_heads_are_merged_adds_no_kernel():
    net = Net()
    q, k, v = (net.input([2, 3, 9, 8]) for _ in range(3))
    mixed = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))), v)
    zeroed = net.Where(net.Less(net.input([2, 1, 9, 1]), 0.0), 0.0, mixed)
    model = check(net, net.Transpose(zeroed, perm=HEADS_FIRST))
    assert kernels(model, net.feed())[1:] == ["attention_where"]
