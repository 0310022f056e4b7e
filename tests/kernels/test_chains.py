"""Layers that share lines or rows."""

import random
from dataclasses import asdict

import numpy as np
import pytest
from support import EFFORT, TARGETS, Net, assert_close, check, kernels, numpy_conv, run_function

import tilewright as tw
from tilewright.graph.passes import chains
from tilewright.kernels.cpu import lines
from tilewright.kernels.cpu.blocked import Blocking
from tilewright.kernels.cpu.contraction import Tiling
from tilewright.loop.expr import Buffer
from tilewright.loop.interpreter import interpret
from tilewright.loop.stmt import function_of
from tilewright.ops import elementwise as ew
from tilewright.ops.window import Slide, conv
from tilewright.runtime import system
from tilewright.schedule import Schedule
from tilewright.schedule.tree import ScheduleError


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(system, "l2_cache_bytes", lambda: 1 << 19)


def steps(net, y, threads=1):
    """How many the model takes on one fixed kind of processor."""
    model = tw.compile(net.model(y), target="llvm -mcpu=skylake-avx512", threads=threads)
    return len(model.program.manifest.steps)


def bottleneck(seed):
    rng = random.Random(seed)
    window = tuple(Slide(*(rng.randint(1, 3) for _ in "ts"), rng.randint(1, 2), 2, 1) for _ in "hw")
    shapes = [(rng.randint(1, 2), rng.randint(6, 8), 6, 2), (1, 1, 2, 3)]
    shapes += [(window[0].taps, window[1].taps, 1, 3), (1, 1, 3, 2)]
    inputs = [Buffer(f"x{n}", shape, "float32") for n, shape in enumerate(shapes)]
    arrays = [np.random.default_rng(seed).standard_normal(shape, "float32") for shape in shapes]
    y, expected, widths = inputs[0], arrays[0], []
    for n, (slides, groups) in enumerate([((Slide(1),) * 2, 1), (window, 3), ((Slide(1),) * 2, 1)]):
        y = ew.absolute(conv(y, inputs[n + 1], window=slides, groups=groups, channels_last=True))
        expected = np.abs(numpy_conv(expected, arrays[n + 1], slides, groups))
        widths.append(y.shape[2])
    tile = [2, rng.randint(1, 4), rng.randint(1, 2), 1, rng.randint(1, 2)]
    layers = [
        ["contraction", 2, widths[0], asdict(Tiling(*tile, 2, 1, True, False, True, widths[0]))],
        ["reduce_tiles", 2, widths[1], {"lanes": 2, "rows": 2, "vectors": 1, "column_blocks": 1}],
        ["blocked", 2, widths[2], asdict(Blocking("paired", *tile, 3, True, False, widths[2]))],
    ]
    function = function_of("f", inputs, [y], frozenset(inputs[1:]))
    return Schedule(function), layers, arrays, expected


@pytest.mark.parametrize("seed", range(12 * EFFORT))
def test_the_template_at_random_parameters(seed):
    schedule, layers, arrays, expected = bottleneck(seed)
    again = Schedule(schedule.function)
    names = [block.name for block in schedule.blocks]
    schedule.apply_template("chain", names, layers=layers, bands=1 + seed % 4)
    again.replay(schedule.trace.from_json(schedule.trace.to_json()))
    for run in (interpret, run_function):
        assert_close(run(again.function, arrays), [expected])


def test_lines_that_do_not_fit_are_refused():
    schedule, layers, _, _ = bottleneck(0)
    layers[0][2] = 3
    with pytest.raises(ScheduleError, match="the lines do not fit"):
        schedule.apply_template("chain", [x.name for x in schedule.blocks], layers=layers, bands=1)


def layer(net, x, inputs, outputs, size=1, stride=1, group=1):
    weights = net.random(outputs, inputs // group, size, size) / size / (inputs / group) ** 0.5
    options = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
    return net.Relu(net.Conv(x, weights, net.random(outputs), **options))


def channels_last(net, shape, body):
    x = net.Transpose(net.input(shape), perm=[0, 3, 1, 2])
    return net.Transpose(body(x), perm=[0, 2, 3, 1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("size", "stride", "group"), [(3, 1, 96), (5, 2, 96), (3, 1, 24)])
def test_expand_depthwise_and_project(target, size, stride, group):
    net = Net()

    def body(x):
        y = layer(net, layer(net, layer(net, x, 12, 96), 96, 96, size, stride, group), 96, 12)
        return net.Add(x, y) if stride == 1 else y

    y = channels_last(net, ["n", 61 * stride, 47, 12], body)
    check(net, y, [{"n": 1}, {"n": 2}], target=target, threads=1)
    assert steps(net, y) == 1


@pytest.mark.parametrize("seed", range(16 * EFFORT))
def test_random_layers_that_are_all_offered_a_chain(seed, monkeypatch):
    monkeypatch.setattr(chains, "_LEAST_HANDED_BYTES", 0)
    monkeypatch.setattr(lines, "_HANDING_RATE", 1e-9)
    monkeypatch.setattr(lines, "_SHORTEST_LINE", 2)
    rng, net = random.Random(seed), Net(seed)
    channels, height, width = rng.choice((3, 8, 20)), rng.randint(20, 40), rng.randint(20, 40)
    x = net.input([rng.choice((1, 2, "n")), channels, rng.choice((height, "h")), width])
    for kind in rng.choices(("pointwise", "window", "depthwise", "pool"), (4, 1, 2, 1), k=4):
        size, stride, outputs = rng.randint(1, 3), rng.randint(1, 2), rng.choice((8, 20, 48))
        if kind == "pool":
            pool = rng.choice((net.MaxPool, net.AveragePool))
            x = pool(x, kernel_shape=[size, 2], strides=[stride, 1], pads=[size // 2, 1, 0, 0])
        elif kind == "depthwise":
            x = layer(net, x, channels, channels, 2 * size - 1, stride, channels)
        else:
            shape = (1, 1) if kind == "pointwise" else (size, stride)
            x, channels = layer(net, x, channels, outputs, *shape), outputs
    sizes = [{"n": 1, "h": height}, {"n": 3, "h": height + 5}]
    check(net, x, sizes, target=rng.choice(TARGETS), threads=rng.randint(1, 4))


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_stem_and_its_pool(pool):
    net = Net()
    y = layer(net, net.input([1, 3, 145, 191]), 3, 48, 3, 2)
    y = getattr(net, pool)(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    y = net.Transpose(y, perm=[0, 2, 3, 1])
    check(net, y, threads=1)
    assert steps(net, y) == 1


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_a_chain_rounds_as_its_layers_would_apart(precision):
    net = Net()
    y = channels_last(
        net,
        [1, 48, 48, 64],
        lambda x: layer(net, layer(net, layer(net, x, 64, 192), 192, 192, 3, 1, 192), 192, 64),
    )
    feed = net.feed()
    chained, apart = (tw.compile(net.model(y), threads=n, precision=precision) for n in (1, 64))
    assert steps(net, y) == 1 < steps(net, y, 64)
    np.testing.assert_array_equal(chained(**feed), apart(**feed))


def test_the_two_products_of_a_perceptron():
    net = Net()
    x = net.input([3, 500, 48])
    y = net.MatMul(net.Gelu(net.MatMul(x, net.random(48, 192) / 7)), net.random(192, 48))
    y = net.Add(x, y)
    check(net, y, threads=1)
    assert steps(net, y) == 1


def test_a_tensor_that_is_also_an_output_is_stored():
    net = Net()
    hidden = net.Relu(net.MatMul(net.input([1500, 48]), net.random(48, 192)))
    check(net, [hidden, net.MatMul(hidden, net.random(192, 48))], threads=1)


@pytest.mark.parametrize("is_centred", [False, True])
def test_norms_that_are_spelt_out_take_one_step(is_centred):
    net = Net()
    x = net.Add(net.input([2, "n", 70]), net.input([2, "n", 70]))
    x = net.Sub(x, net.ReduceMean(x, [-1])) if is_centred else x
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), [-1]), 1e-5))
    y = net.Add(net.Mul(net.Div(x, deviation), net.random(70)), net.random(70))
    assert len(kernels(check(net, y, [{"n": 1}, {"n": 33}]), net.feed(n=3))) == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 2), (4, 4), (8, 8), (1, 2), (1, 4), (4, 8)])
def test_small_groups(target, inputs, outputs):
    net = Net()
    y = layer(net, net.input([2, 11 * inputs, 5, 10]), 11 * inputs, 11 * outputs, 3, 1, 11)
    check(net, y, target=target)
