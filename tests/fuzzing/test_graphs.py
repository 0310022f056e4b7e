"""Random graphs of every type, with special values, wherever two oracles agree on the answer."""

import itertools
import os
import random
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from fences import fence_every_buffer
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support import EFFORT, Net, assert_close, fenced, reference

import tilewright as tw
from tilewright.target import parse_target

COUNT = int(os.environ.get("TILEWRIGHT_FUZZED_GRAPHS", 100 * EFFORT))
FLOATS = ["float32", "float32", "float32", "float64", "float16"]
TYPES = [*FLOATS, *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), "bool"]
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 65)
TARGETS = [x for x in ("avx512", "avx2", "sse4", "neon") if parse_target(x).runs_here]
# After these a float may differ in its last digits, so nothing that jumps may follow.
ROUNDING = set(
    "Add Sub Mul Div Sum Sqrt Reciprocal Log Exp Tanh Sigmoid Sin Cos Erf Softplus LeakyRelu"
    " HardSigmoid Softmax LogSoftmax ReduceSum ReduceMean CumSum MatMul Conv AveragePool".split()
)
JUMPING = set(
    "Floor Ceil Round Sign Sqrt Reciprocal Log Exp Sin Cos Div Mod Less Equal GreaterOrEqual Cast"
    " ArgMax ArgMin TopK NonZero".split()
)
UNARY = (
    "Neg Abs Relu Sign Floor Ceil Round Sqrt Reciprocal Log Exp Tanh Sigmoid Sin Cos Erf Softplus"
    " LeakyRelu HardSigmoid IsNaN IsInf Not BitwiseNot NonZero"
).split()
BINARY = (
    "Add Sub Mul Add Mul Min Max Less Equal GreaterOrEqual And Or Xor BitwiseAnd BitwiseOr"
    " BitwiseXor"
).split()


class Fuzzer:
    """It tries a node on both oracles, and keeps it if they agree."""

    def __init__(self, seed):
        self.rng, self.net = random.Random(seed), Net(seed)
        self.pick, self.has_specials = self.rng.choice, self.rng.random() < 0.3
        self.feed, self.values, self.rounded = {}, {}, set()
        shape = [self.pick(SIZES) for _ in range(self.pick((1, 2, 2, 3, 3, 4)))]
        while np.prod(shape) > 5000:
            shape[int(np.argmax(shape))] //= 2
        self.is_symbolic = self.rng.random() < 0.35
        self.recent = [self.input(shape, self.pick(TYPES), self.is_symbolic)]

    def array(self, shape, dtype):
        rng, dtype = self.net.rng, np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.5)
        if dtype.kind == "f":
            plain, odd = rng.integers(-24, 25, shape) / 8, [0.0, -0.0, np.inf, -np.inf, np.nan]
        else:
            limits = np.iinfo(dtype)
            plain, odd = rng.integers(max(limits.min, -9), 10, shape), [limits.min, limits.max]
        odd = rng.choice(np.array(odd, dtype), shape)
        return np.where(rng.random(shape) < 0.05 * self.has_specials, odd, np.asarray(plain, dtype))

    def input(self, shape, dtype, is_symbolic=False):
        sizes = [f"n{n}" if is_symbolic and self.pick((0, 1)) else n for n in shape]
        name = self.net.input(sizes, dtype)
        self.feed[name] = self.values[name] = self.array(shape, dtype)
        return name

    def constant(self, value):
        self.values[name := self.net.constant(value)] = np.asarray(value)
        return name

    def operand(self, like, dtype=None):
        dtype = dtype or like.dtype
        twins = [k for k in self.recent if self.values[k].shape == like.shape]
        twins = [k for k in twins if self.values[k].dtype == dtype]
        if twins and self.rng.random() < 0.4:
            return self.pick(twins)
        # A fixed size would pin the symbol that it meets.
        shape = [self.pick((n, *[1] * 5) if self.is_symbolic else (n, n, 1)) for n in like.shape]
        shape = shape[self.rng.randint(0, like.ndim) :]
        return self.input(shape, dtype) if self.pick((0, 1)) else self.array(shape, dtype)

    def proposal(self, name, x):
        """An operator, its inputs and its attributes."""
        pick, axis = self.pick, self.rng.randrange(x.ndim)
        size, keeps, is_float = x.shape[axis], {"keepdims": pick((0, 1))}, x.dtype.kind == "f"

        def like(shape):
            return self.array(shape, x.dtype)

        def binary():
            return pick(BINARY), self.rng.sample([name, self.operand(x)], 2), {}

        def division():
            divisor = np.asarray(self.net.rng.choice([1, 2, 3, 7], x.shape[-1:]), x.dtype)
            divisor = divisor * np.asarray(pick((1, -2)) if x.dtype.kind != "u" else 1, x.dtype)
            op, fmod = pick(("Div", "Mod")), int(is_float or pick((0, 1)))
            return op, [name, divisor], {"fmod": fmod} if op == "Mod" else {}

        def cast():
            wanted = np.dtype(pick(TYPES))
            # A float that no integer of that type holds has no defined result.
            if is_float and wanted.kind in "iu" and not ((x >= 0) & (x < 100)).all():
                wanted = np.dtype("bool")
            return "Cast", [name], {"to": helper.np_dtype_to_tensor_dtype(wanted)}

        def window():
            rank, side = x.ndim - 2, pick((1, 2, 3, 3, 5))
            options = {"kernel_shape": [side] * rank, "strides": [pick((1, 1, 2))] * rank}
            options["pads"] = [self.rng.randint(0, side // 2) for _ in range(2 * rank)]
            if pick((0, 0, 1)):
                return pick(("MaxPool", "AveragePool")), [name], options
            groups = pick((1, 1, x.shape[1]))
            weights = like([groups * pick((1, 5, 17)), x.shape[1] // groups, *[side] * rank])
            # Engines differ on whether padding times infinity counts.
            weights[~np.isfinite(weights)] = 1
            return "Conv", [name, weights], options | {"group": groups}

        def product():
            shape = [x.shape[-1], pick(SIZES)]
            return "MatMul", [name, like(shape) if pick((0, 1)) else self.input(shape, x.dtype)], {}

        bounds = [[self.rng.randint(-size, size + 1)] for _ in range(2)]
        pads = [self.rng.randrange(min(max(n, 1), 3)) for n in x.shape * 2]
        places = self.net.rng.integers(-size, size, pick((1, 5, 18)))
        reductions = ("ReduceSum", "ReduceMax", "ReduceMin", *["ReduceMean"] * is_float)
        choices = [
            *[lambda: (pick(UNARY), [name], {}), binary] * 4,
            *[cast, cast, division, product, *[window] * (is_float and x.ndim > 2) * 2],
            lambda: ("Where", [self.operand(x, "bool"), name, self.operand(x)], {}),
            lambda: ("Clip", [name, np.array(1, x.dtype), np.array(2, x.dtype)], {}),
            lambda: (pick(reductions), [name, [axis]], keeps),
            lambda: (pick(("ArgMax", "ArgMin")), [name], {"axis": axis, **keeps}),
            lambda: (pick(("Softmax", "LogSoftmax")), [name], {"axis": axis}),
            lambda: ("CumSum", [name, np.int64(axis)], {"reverse": pick((0, 1))}),
            lambda: ("Transpose", [name], {"perm": self.rng.sample(range(x.ndim), x.ndim)}),
            lambda: ("Flatten", [name], {"axis": axis}),
            lambda: ("Unsqueeze", [name, [axis]], {}),
            lambda: ("Slice", [name, *bounds, [axis], [pick((1, 1, 2, -1, -3))]], {}),
            lambda: ("Concat", [name, pick(self.recent), name], {"axis": axis}),
            lambda: ("Pad", [name, pads], {"mode": pick(("constant", "edge", "reflect"))}),
            lambda: ("Gather", [name, places], {"axis": axis}),
            lambda: ("Tile", [name, [1 + (k == axis) for k in range(x.ndim)]], {}),
            lambda: ("Trilu", [name, np.int64(pick((-1, 0, 2)))], {"upper": pick((0, 1))}),
        ]
        return pick(choices)()

    def grow(self):
        name = self.pick(self.recent[-2:])
        if not (self.values[name].ndim and self.values[name].size):
            return
        op, inputs, attributes = self.proposal(name, self.values[name])
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        is_rounded = bool(self.rounded.intersection(names))
        # Beside an infinite logit both oracles give -inf, where we and torch give NaN.
        is_unsettled = op == "LogSoftmax" and np.isposinf(self.values[name]).any()
        # Both may drop a NaN from a window, which we and torch keep.
        is_unsettled |= op == "MaxPool" and np.isnan(self.values[name]).any()
        if is_unsettled or (is_rounded and op in JUMPING):
            return
        result = agreed(op, {x: self.values[x] for x in names}, names, attributes)
        # A window that is longer than its axis gives them nothing, and us and torch an error.
        if result is None or (op.endswith("Pool") and not result.size):
            return
        if result.size < 20_000 and result.ndim < 7:
            self.recent.append(made := getattr(self.net, op)(*names, **attributes))
            self.values[made] = result
            if result.dtype.kind == "f" and (is_rounded or op in ROUNDING):
                self.rounded.add(made)

    def resized_feed(self):
        """With another value for each symbol."""
        feed, sizes = dict(self.feed), {}
        first = self.net.inputs[0]
        shape = [
            x.dim_value or sizes.setdefault(x.dim_param, self.pick(SIZES[2:12]))
            for x in first.type.tensor_type.shape.dim
        ]
        feed[first.name] = self.array(shape, feed[first.name].dtype)
        return feed if sizes and np.prod(shape) < 5000 else None

    @property
    def tolerance(self):
        return 1e-2 if any(self.values[x].dtype == "float16" for x in self.recent) else 2e-5


def agreed(op, feed, names, attributes):
    net = Net()
    for name, array in feed.items():
        net.input(array.shape, array.dtype, name)
    results = agreed_on(net.model(getattr(net, op)(*names, **attributes)), feed)
    return results and results[0]


def agreed_on(proto, feed):
    try:
        results = reference(proto, feed)
        with warnings.catch_warnings(action="ignore"):
            others = ReferenceEvaluator(proto).run(None, feed)
        for first, second in zip(results, others, strict=True):
            assert_close([np.asarray(second)], [first], 2e-3 if first.dtype == "float16" else 1e-6)
    except Exception:  # One refuses it, or they differ.
        return None
    return results


@pytest.mark.parametrize("seed", range(COUNT))
def test_fuzzed_graph(seed, monkeypatch):
    fuzzer = Fuzzer(seed)
    while len(fuzzer.recent) < 2:
        fuzzer.grow()
    for _ in range(2 + seed % 14):
        fuzzer.grow()
    names = list(dict.fromkeys([fuzzer.recent[-1], fuzzer.pick(fuzzer.recent[1:])]))
    options = {"target": fuzzer.pick(TARGETS), "threads": fuzzer.pick((1, 2, 3))}
    options["precision"] = fuzzer.pick(("float32", "float32", "float32", "fast"))
    tolerance = max(fuzzer.tolerance, 2e-3 * (options["precision"] == "fast"))
    if side := fuzzer.pick(("start", "end", "end", None)):
        fence_every_buffer(monkeypatch, side == "end")
    model = tw.compile(proto := fuzzer.net.model(*names), **options)
    cases = [(fuzzer.feed, list(map(fuzzer.values.get, names)))]
    if not fuzzer.has_specials and (feed := fuzzer.resized_feed()):
        cases += [(feed, expected)] if (expected := agreed_on(proto, feed)) else []
    late = model.program.manifest.late_outputs
    for (feed, expected), at_end in itertools.product(cases, (True, False)):
        inputs = {name: fenced(x, at_end) for name, x in feed.items()}
        out = {x: fenced(np.zeros_like(y), at_end) for x, y in zip(names, expected, strict=True)}
        out = {x: out[x] for k, x in enumerate(names) if k not in late}
        try:
            assert_close(model.run(inputs, out=out).values(), expected, tolerance)
        except tw.Error as error:
            # At another size a window may not fit, or a symbol may have to broadcast.
            assert feed is not fuzzer.feed and re.search("a window of|broadcast", str(error))


@pytest.mark.parametrize("overrun", [0, 1])
def test_the_fences_stop_a_tensor_that_overruns_its_block(overrun):
    script = f"""
import numpy as np, pytest, tilewright
from dataclasses import replace
from fences import fence_every_buffer, storage
from support import Net
fence_every_buffer(pytest.MonkeyPatch(), at_end=True)
plan, net = storage.plan_arena, Net()
storage.plan_arena = lambda xs: plan([replace(x, nbytes=x.nbytes - {4 * overrun}) for x in xs])
hidden = net.CumSum(net.input([5, 7]), np.int64(0))
tilewright.compile(net.model(net.CumSum(hidden, np.int64(1))))(net.random(5, 7))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert done.returncode == -signal.SIGSEGV * overrun
