"""Random layers, with fixed and symbolic sizes, on every instruction set that this host can run."""

import random

import numpy as np
import pytest
from support import EFFORT, TARGETS, Net, check, small_cnn, small_transformer

AWKWARD = (1, 2, 3, 5, 7, 8, 13, 16, 17, 24, 31, 33, 48, 64, 70, 130)


def seeds(count):
    return pytest.mark.parametrize("seed", range(count * EFFORT))


class Case:
    def __init__(self, seed):
        self.rng, self.net = random.Random(seed), Net(seed)
        self.options = {"target": TARGETS[seed % len(TARGETS)]}
        self.options["threads"] = self.rng.choice((1, 2, 3, 8))
        self.symbolic, self.sizes = self.rng.random() < 0.35, ({}, {}, {})

    def size(self, choices):
        """One of `choices`, or a symbol that takes several of them."""
        if not self.symbolic or self.rng.random() < 0.3:
            return self.rng.choice(choices)
        name = f"s{len(self.sizes[0])}"
        for chosen in self.sizes:
            chosen[name] = self.rng.choice(choices)
        return name

    def window(self, rank):
        pick = self.rng.choice
        kernel = [pick((1, 1, 2, 3, 3, 5, 8) if rank < 3 else (1, 2, 3)) for _ in range(rank)]
        attributes = {"kernel_shape": kernel, "strides": [pick((1, 1, 2, 3)) for _ in kernel]}
        dilations = [pick((1, 1, 1, 2)) for _ in kernel]
        if self.rng.random() < 0.15 and all(map(int.__ge__, kernel, attributes["strides"])):
            attributes["auto_pad"], dilations = (
                pick(("SAME_UPPER", "SAME_LOWER", "VALID")),
                [1] * rank,
            )
        else:
            attributes["pads"] = [self.rng.randrange(taps) for taps in kernel * 2]
        spans = [
            (taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)
        ]
        extra = (0, 1, 2, 5, 9, 14, 30) if rank < 3 else (0, 1, 3, 6)
        space = [self.size([span + more for more in extra]) for span in spans]
        return {**attributes, "dilations": dilations}, space

    def check(self, y, tolerance=1e-5):
        check(self.net, y, self.sizes if self.symbolic else ({},), tolerance, **self.options)

    def channels_last(self, batch, channels, space):
        """An input that is channels-first, or one that only a transpose makes so."""
        if self.rng.random() < 0.4:
            return self.net.input([batch, channels, *space]), None
        x, rank = self.net.input([batch, *space, channels]), len(space)
        return self.net.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)]), [
            0,
            *range(2, rank + 2),
            1,
        ]


@seeds(60)
def test_convolution(seed):
    case = Case(seed)
    net, pick, rank = case.net, case.rng.choice, case.rng.choice((1, 2, 2, 2, 3))
    groups = pick((1, 1, 1, 2, 3, 20, 33))
    inputs, outputs = (
        (pick(AWKWARD), pick(AWKWARD)) if groups < 4 else pick(((1, 1), (1, 1), (1, 2), (4, 4)))
    )
    attributes, space = case.window(rank)
    x, back = case.channels_last(case.size((1, 1, 2, 3)), inputs * groups, space)
    x = pick((x, x, net.Relu(x), net.Add(x, 1.0), net.Tanh(x)))
    shape = [outputs * groups, inputs, *attributes["kernel_shape"]]
    weights = net.input(shape) if case.rng.random() < 0.15 else net.random(*shape)
    y = net.Conv(x, weights, net.random(outputs * groups), group=groups, **attributes)
    y = pick((y, net.Relu(y), net.Mul(y, net.Sigmoid(y))))
    case.check(net.Transpose(y, perm=back) if back else y)


@seeds(24)
def test_weights_that_are_inputs_in_torchs_order(seed):
    case = Case(seed)
    net, pick, side = case.net, case.rng.choice, case.rng.choice((0, 0, 1, 3))
    depth, columns = case.size((*AWKWARD, 300)), case.size((*AWKWARD, 257))
    if side:
        x = net.input([1, depth, pick((3, 7)), 9])
        case.check(net.Conv(x, net.input([columns, depth, side, side]), pads=[side // 2] * 4))
    else:
        weights = net.Transpose(net.input([columns, depth]))
        case.check(net.MatMul(net.input([case.size(AWKWARD), depth]), weights))


@pytest.mark.parametrize("target", TARGETS)
def test_weights_whose_rows_are_chosen_by_data(target):
    net = Net()
    rows = net.Gather(net.input([70, 40]), net.input([37], "int64"))
    check(net, net.MatMul(net.input([19, 40]), net.Transpose(rows)), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_weights_whose_rows_are_chosen_by_a_range(target):
    net = Net()
    table, x = net.input(["n", 40]), net.input([19, 40])
    places = net.Range(np.int64(0), net.Squeeze(net.Shape(table, end=1)), np.int64(2))
    y = net.MatMul(x, net.Transpose(net.Gather(table, places)))
    check(net, y, [{"n": 74}, {"n": 5}], target=target)


@seeds(30)
def test_pooling(seed):
    case = Case(seed)
    net, pick = case.net, case.rng.choice
    attributes, space = case.window(pick((1, 2, 2, 3)))
    attributes["ceil_mode"] = pick((0, 1)) if "pads" in attributes else 0
    x, back = case.channels_last(case.size((1, 2)), case.size(AWKWARD), space)
    if seed % 2:
        y = net.MaxPool(x, **attributes)
    else:
        y = net.AveragePool(x, count_include_pad=pick((0, 1)), **attributes)
    case.check(net.Transpose(y, perm=back) if back else y)


@seeds(45)
def test_matmul(seed):
    case = Case(seed)
    net, pick = case.net, case.rng.choice
    is_constant = case.rng.random() < 0.5
    choose = pick if is_constant else case.size
    rows, depth, columns = (
        case.size(AWKWARD),
        choose((*AWKWARD, 1031, 3000)),
        choose((*AWKWARD, 257)),
    )
    batch = [choose((1, 2, 3)) for _ in range(pick((0, 0, 1, 2)))]

    def operand(shape, may_be_constant):
        own = [pick((size, size, 1)) for size in batch][pick((0, 0, 1, 2)) :]
        if may_be_constant:
            return net.random(*own, *shape)
        if case.rng.random() < 0.6:
            return pick((lambda x: x, net.Neg))(net.input([*own, *shape]))
        rank = len(own)
        return net.Transpose(net.input([*own, *shape[::-1]]), perm=[*range(rank), rank + 1, rank])

    y = net.MatMul(operand([rows, depth], False), operand([depth, columns], is_constant))
    case.check(
        pick((y, net.Gelu(y), net.Add(y, net.input([columns])), net.Add(y, net.input([rows, 1]))))
    )


@seeds(45)
def test_reduction(seed):
    case = Case(seed)
    net, pick, rank = case.net, case.rng.choice, case.rng.randint(1, 4)
    large = case.rng.randrange(rank)
    shape = [case.size((*AWKWARD, 700, 5000) if k == large else AWKWARD[:9]) for k in range(rank)]
    x = pick((lambda x: x, net.Abs))(net.input(shape))
    axes, axis = case.rng.sample(range(rank), case.rng.randint(1, rank)), case.rng.randrange(rank)
    kind = pick("Sum Mean Max Min L2 LogSumExp ArgMax Softmax LogSoftmax Norm".split())
    if kind in ("ArgMax", "Softmax", "LogSoftmax"):
        y = getattr(net, kind)(x, axis=axis)
    elif kind == "Norm":
        y = net.LayerNormalization(x, net.input(shape[axis:]), axis=axis, epsilon=0.1)
    else:
        y = getattr(net, f"Reduce{kind}")(x, axes, keepdims=pick((0, 1)))
    # The oracle's own long float32 sums drift by this much.
    case.check(y, tolerance=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_one_compile_serves_every_size(target):
    net = Net()
    y = small_cnn(net, net.input(["n", 3, "h", "w"]))
    sizes = [{"n": 1, "h": 1, "w": 1}, {"n": 3, "h": 37, "w": 90}, {"n": 2, "h": 64, "w": 5}]
    check(net, y, sizes, target=target)
    net = Net()
    y = small_transformer(net, net.input(["n", "t"], "int64"))
    check(net, y, [{"n": 1, "t": 1}, {"n": 4, "t": 19}, {"n": 1, "t": 290}], target=target)


def test_rounding_does_not_depend_on_threads():
    net = Net()
    y = small_cnn(net, net.input([2, 3, 150, 150]))
    feed = net.feed()
    results = [check(net, y, threads=threads).run(feed)[y] for threads in (1, 2, 16)]
    assert all(np.array_equal(result, results[0]) for result in results)


@seeds(12)
def test_wide_3x3_convolution(seed):
    case = Case(seed)
    net, pick = case.net, case.rng.choice
    inputs, outputs = pick((32, 50, 96)), pick((32, 70, 128))
    space = [case.size((3, 13, 30, 41)) for _ in "hw"]
    x = net.Transpose(net.input([case.size((1, 2)), *space, inputs]), perm=[0, 3, 1, 2])
    x = pick((x, net.Add(x, 1.0)))
    y = net.Conv(x, net.random(outputs, inputs, 3, 3), pads=[pick((0, 1, 2)) for _ in range(4)])
    case.check(net.Transpose(net.Relu(y), perm=[0, 2, 3, 1]))
