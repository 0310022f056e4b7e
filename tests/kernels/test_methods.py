"""Paired and int16 products, on the data that would defeat a careless version."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from support import (
    EFFORT,
    HOST_TARGETS,
    TARGETS,
    Net,
    assert_close,
    check,
    numpy_conv,
    run_function,
    small_cnn,
)

import tilewright as tw
from tilewright.bench.tolerance import FAST_TOLERANCE
from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.codegen.llvm.machine import assembly
from tilewright.kernels.cpu import default_schedule
from tilewright.loop.expr import Buffer
from tilewright.loop.interpreter import interpret
from tilewright.loop.stmt import function_of
from tilewright.ops import elementwise as ew
from tilewright.ops.matmul import matmul
from tilewright.ops.window import Slide, conv
from tilewright.schedule import Schedule
from tilewright.target import parse_target

ERRORS = {"plain": 2e-6, "paired": 2e-6, "int16": 5e-4}
SCALED = ["paired", "int16"]
ZEN = "llvm -mcpu=znver5"


@pytest.mark.parametrize("method", ERRORS)
@pytest.mark.parametrize("seed", range(6 * EFFORT))
def test_blocked_at_random_parameters(method, seed):
    rng = random.Random(seed)
    groups, depth, columns = rng.randint(1, 2), rng.randint(1, 7), rng.randint(1, 5)
    window = tuple(Slide(rng.randint(1, 2), rng.randint(1, 2), 1, rng.randint(0, 1)) for _ in "hw")
    taps = [slide.taps for slide in window]
    shapes = (rng.randint(1, 2), 2, 3, groups * depth), (*taps, depth, groups * columns)
    x, w = (Buffer(name, shape, "float32") for name, shape in zip("xw", shapes, strict=True))
    y = ew.negative(conv(x, w, window=window, groups=groups, channels_last=True))
    schedule = Schedule(function_of("f", [x, w], [y], frozenset([w])))
    sizes = {name: rng.randint(1, 3) for name in ("rows", "vectors", "tiles", "panels")}
    chunk = rng.randint(1, depth) if taps == [1, 1] else depth * rng.randint(1, 3)
    choices = {name: rng.random() < 0.5 for name in ("rows_outer", "prefetch")}
    schedule.apply_template(
        "blocked", ["conv", "negative"], method=method, lanes=2, chunk=chunk, **sizes, **choices
    )
    arrays = [np.random.default_rng(seed).standard_normal(shape, "float32") for shape in shapes]
    expected = -numpy_conv(*arrays, window, groups)
    for run in (interpret, run_function):
        assert_close(run(schedule.function, arrays), [expected], ERRORS[method])


def product(method, x, w, target="cpu"):
    left, right = Buffer("x", x.shape, "float32"), Buffer("w", w.shape, "float32")
    schedule = Schedule(function_of("f", [left, right], [matmul(left, right)], frozenset([right])))
    sizes = {"rows": 3, "vectors": 2, "tiles": 2, "panels": 2, "chunk": min(len(w), 384)}
    schedule.apply_template(
        "blocked",
        ["T_matmul_NN"],
        method=method,
        lanes=parse_target(target).lanes(),
        rows_outer=True,
        prefetch=True,
        **sizes,
    )
    return run_function(schedule.function, [x.astype("float32"), w.astype("float32")], target)[0]


def operands(rows=11, depth=200, columns=70):
    rng = np.random.default_rng(0)
    shapes = (rows, depth), (depth, columns)
    return [rng.standard_normal(shape, "float32").astype("float64") for shape in shapes]


def errors_along(axis, result, exact):
    return np.linalg.norm(result - exact, axis=axis) / np.linalg.norm(exact, axis=axis)


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize("method", SCALED)
def test_rows_of_any_size_are_each_accurate(method, target):
    x, w = operands()
    x *= 10.0 ** np.array([-34, -25, -15, -8, -1, 0, 1, 8, 17, 25, 35])[:, None]
    assert errors_along(1, product(method, x, w, target), x @ w).max() < ERRORS[method]


@pytest.mark.parametrize("method", SCALED)
def test_columns_of_any_size_are_each_accurate(method):
    x, w = operands()
    w *= np.logspace(-12, 12, w.shape[1])
    assert errors_along(0, product(method, x, w), x @ w).max() < ERRORS[method]


@pytest.mark.parametrize("method", SCALED)
def test_features_in_different_units(method):
    x, w = operands()
    units = np.logspace(-3, 3, len(w))
    x, w = x * units, w / units[:, None]
    assert errors_along(1, product(method, x, w), x @ w).max() < ERRORS[method]


@pytest.mark.parametrize("method", SCALED)
def test_special_rows_stay_in_their_place(method):
    x, w = operands()
    usual = product(method, x, w)
    x[1], x[3, 5], x[4, 7], x[6, :2] = 0, np.nan, np.inf, (np.inf, -np.inf)
    with np.errstate(invalid="ignore"):
        exact = x @ w
    result, special = product(method, x, w), [1, 3, 4, 6]
    np.testing.assert_array_equal(result[special], exact[special])
    np.testing.assert_array_equal(np.delete(result, special, 0), np.delete(usual, special, 0))


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize("depth", [1, 2, 383, 384, 1000])
def test_int16_cannot_overflow(depth, target):
    """Rows parallel to columns give the largest sums that their lengths allow."""
    _, w = operands(depth=depth)
    w[:, 0], w[:, 1], w[:, 2] = 1, -1, np.eye(depth)[0]
    x = np.concatenate([w.T, -w.T])
    assert errors_along(1, product("int16", x, w, target), x @ w).max() < FAST_TOLERANCE


def test_paired_results_that_are_all_small_are_computed_again():
    x, w = operands()
    x[:, 0], w[0] = 1e5, 0
    assert errors_along(1, product("paired", x, w), x @ w).max() < ERRORS["paired"]


def linear(weights, rows=64):
    net = Net()
    return net, net.MatMul(net.input([rows, len(weights)]), weights.astype("float32"))


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_weights_that_select_are_exact(precision):
    net, y = linear(np.eye(256)[::-1])
    x = (net.random(64, 256) * np.logspace(-9, 9, 256)).astype("float32")
    np.testing.assert_array_equal(tw.compile(net.model(y), precision=precision)(x), x[:, ::-1])


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e30])
def test_extreme_weights(value):
    weights = operands(depth=256, columns=256)[1]
    weights[3, 4] = value
    check(*linear(weights), precision="fast")


@pytest.mark.parametrize("target", TARGETS)
def test_fast_models(target):
    net = Net()
    y = small_cnn(net, net.input(["n", 3, 45, 45]))
    check(net, y, [{"n": 1}, {"n": 3}], 2e-3, target=target, precision="fast")
    net, y = linear(operands(depth=500, columns=130)[1], "n")
    check(net, y, [{"n": 1}, {"n": 37}], 1e-3, target=target, precision="fast")


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_neither_threads_nor_other_items_change_a_result(precision):
    net = Net()
    model = net.model(small_cnn(net, net.input([3, 3, 64, 64])))
    one, many = (tw.compile(model, threads=n, precision=precision) for n in (1, 5))
    x = net.feed()["x0"]
    usual = one(x)
    np.testing.assert_array_equal(many(x), usual)
    x[0], x[2] = np.nan, x[2] * 1e6
    np.testing.assert_array_equal(many(x)[1], usual[1])


def test_an_unknown_precision_is_refused():
    net, y = linear(np.eye(2))
    with pytest.raises(tw.Error, match="'float32' or 'fast', not 'fp16'"):
        tw.compile(net.model(y), precision="fp16")


def scheduled_product(machine):
    inputs = Buffer("x", [128, 768], "float32"), Buffer("w", [768, 3072], "float32")
    weights = frozenset(inputs[1:])
    function = replace(function_of("f", inputs, [matmul(*inputs)], weights), dense=weights)
    return default_schedule(function, machine).function


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        (ZEN, "float32", r"(vfmadd\w+ps|vaddps).*zmm"),
        ("llvm -mcpu=znver4", "float32", r"(vfmadd\w+ps|vaddps).*zmm"),
        (ZEN, "fast", r"vpdpwssd.*zmm"),
        ("llvm -mcpu=icelake-server", "fast", r"vpdpwssd.*zmm"),
        ("llvm -mcpu=haswell", "fast", r"(vpmaddwd|vpaddd).*ymm"),
    ],
)
def test_hot_loops_have_no_spills(target, precision, instruction):
    machine = parse_target(target, 2, precision)
    text, _ = write_kernel(scheduled_product(machine), machine.isa)
    code = assembly(text, machine.isa.triple, machine.isa.llvm_cpu)
    loops = re.findall(r"\n(\.LBB\w+):((?:(?!\n\.LBB).)*?)\n\s+j\w+\s+\1\n", code, re.DOTALL)
    loop = max((body for _, body in loops), key=lambda body: len(re.findall(instruction, body)))
    useful = len(re.findall(instruction, loop))
    assert useful >= 12 and useful >= 0.55 * len(loop.strip().splitlines())
    assert ("vaddps" in loop) == (precision == "float32") and not re.search(r"mm.*%rsp", loop)
