"""Templates at random parameters, in the checking interpreter and as machine code."""

import random
import re

import numpy as np
import pytest
from support import EFFORT, HOST_TARGETS, assert_close, numpy_conv, run_function

from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.codegen.llvm.machine import assembly
from tilewright.kernels.cpu import default_schedule
from tilewright.loop.expr import Buffer
from tilewright.loop.interpreter import interpret
from tilewright.loop.stmt import function_of
from tilewright.ops import elementwise as ew
from tilewright.ops.matmul import matmul
from tilewright.ops.normalization import softmax
from tilewright.ops.window import Slide, conv
from tilewright.schedule import Schedule
from tilewright.target import parse_target


def random_conv(rng, groups, inputs, outputs):
    window = tuple(Slide(*(rng.randint(1, 2) for _ in "tsd"), rng.randint(0, 2), 1) for _ in "hw")
    shapes = (rng.randint(1, 3), 3, rng.randint(3, 6), groups * inputs)
    shapes = shapes, (window[0].taps, window[1].taps, inputs, groups * outputs)
    x, w = (Buffer(name, shape, "float32") for name, shape in zip("xw", shapes, strict=True))
    y = ew.relu(conv(x, w, window=window, groups=groups, channels_last=True))
    arrays = [np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes]
    function = function_of("f", [x, w], [y], frozenset(rng.choice(([w], [w], []))))
    return Schedule(function), arrays, np.maximum(numpy_conv(*arrays, window, groups), 0)


@pytest.mark.parametrize("seed", range(16 * EFFORT))
def test_contraction(seed):
    rng = random.Random(seed)
    schedule, arrays, expected = random_conv(
        rng, rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 7)
    )
    sizes = {name: rng.randint(1, 3) for name in ("rows", "vectors", "tiles", "panels", "chunk")}
    choices = {name: rng.random() < 0.5 for name in ("rows_outer", "prefetch", "copy_right")}
    schedule.apply_template("contraction", ["conv", "relu"], lanes=2, unroll=1, **sizes, **choices)
    for run in (interpret, run_function):
        assert_close(run(schedule.function, arrays), [expected])


@pytest.mark.parametrize("seed", range(16 * EFFORT))
def test_reduce_tiles(seed):
    rng = random.Random(seed)
    schedule, arrays, expected = random_conv(rng, rng.randint(2, 11), 1, 1)
    sizes = {name: rng.randint(1, 3) for name in ("rows", "vectors", "column_blocks")}
    schedule.apply_template("reduce_tiles", ["conv", "relu"], lanes=rng.choice((2, 4)), **sizes)
    for run in (interpret, run_function):
        assert_close(run(schedule.function, arrays), [expected])


def test_softmax_is_one_parallel_stage_and_its_trace_replays():
    x, values = (
        Buffer("x", [3, 21], "float32"),
        np.linspace(-3, 3, 63, dtype="float32").reshape(3, 21),
    )
    function = function_of("f", [x], [softmax(x, axes=(1,))])
    again = Schedule(function)
    again.replay(default_schedule(function, parse_target()).trace)
    assert [stage.kind for stage in again.function.body] == ["parallel"]
    assert_close(
        interpret(again.function, [values]), [np.exp(values) / np.exp(values).sum(1)[:, None]]
    )


def default_assembly(target, inputs, output):
    machine = parse_target(target, threads=2)
    function = function_of("f", inputs, [output], frozenset(inputs[1:]))
    text, _ = write_kernel(default_schedule(function, machine).function, machine.isa)
    return assembly(text, machine.isa.triple, machine.isa.llvm_cpu)


FMA = {"avx512": r"vfmadd\w+ps.*zmm", "avx2": r"vfmadd\w+ps.*ymm", "neon": r"fmla\s+v\d+\.4s"}


@pytest.mark.parametrize("target", FMA)
@pytest.mark.parametrize("kind", ["matmul", "conv", "winograd"])
def test_hot_loops_are_full_width_fmas_without_spills(target, kind):
    if kind == "matmul":
        inputs = Buffer("x", [128, 768], "float32"), Buffer("w", [768, 3072], "float32")
        y = matmul(*inputs)
    else:
        inputs = Buffer("x", [1, 28, 28, 128], "float32"), Buffer("w", [3, 3, 128, 128], "float32")
        y = conv(
            *inputs,
            window=(Slide(3, 1 + (kind == "conv"), 1, 1, 1),) * 2,
            groups=1,
            channels_last=True,
        )
    blocks = re.split(r"\n\.LBB\w+:", default_assembly(target, inputs, y))
    hottest = max(blocks, key=lambda block: len(re.findall(FMA[target], block)))
    loop = re.split(r"\n\s+(?:j\w+|b\.\w+|cbnz)\s", hottest)[0]
    multiplies = len(re.findall(FMA[target], loop))
    assert multiplies >= 8 and multiplies >= 0.45 * len(loop.strip().splitlines())
    assert not re.search(r"%rsp|\[sp", loop)


@pytest.mark.parametrize("target", FMA)
def test_activations_are_inline(target):
    x = Buffer("x", [4096], "float32")
    y = ew.FUNCTIONS["tanh"](ew.sigmoid(ew.gelu(x, approximate=False)))
    code = default_assembly(target, [x], y)
    assert re.search(FMA[target], code) and not re.search(r"\s(callq?|bl)\s", code)


@pytest.mark.parametrize("threads", [16, 64])
def test_work_divides_among_many_threads(threads):
    inputs = Buffer("x", [128, 768], "float32"), Buffer("w", [768, 3072], "float32")
    function = function_of("f", inputs, [matmul(*inputs)], frozenset(inputs[1:]))
    (stage,) = default_schedule(function, parse_target("avx512", threads)).function.body
    tasks = stage.var.extent
    assert tasks / (threads * -(-tasks // threads)) > 0.9


@pytest.mark.parametrize("seed", range(8 * EFFORT))
def test_winograd(seed):
    rng = random.Random(seed)
    window = tuple(Slide(3, 1, 1, rng.randint(0, 2), rng.randint(0, 1)) for _ in "hw")
    depth, columns = rng.randint(1, 5), rng.randint(1, 5)
    shapes = (
        (rng.randint(1, 2), rng.randint(3, 6), rng.randint(3, 6), depth),
        (3, 3, depth, columns),
    )
    x, w = (Buffer(name, shape, "float32") for name, shape in zip("xw", shapes, strict=True))
    y = ew.negative(conv(x, w, window=window, groups=1, channels_last=True))
    schedule = Schedule(function_of("f", [x, w], [y], frozenset([w])))
    sizes = {name: rng.randint(1, 2) for name in ("rows", "vectors", "tiles", "panels")}
    schedule.apply_template(
        "winograd", ["conv", "negative"], side=(2, 4)[seed % 2], lanes=2, **sizes
    )
    arrays = [np.random.default_rng(seed).standard_normal(shape, "float32") for shape in shapes]
    arrays[0][0, 1, 2, 0] = (1, 1, np.inf, np.nan)[seed // 2 % 4]
    for run in (interpret, run_function):
        assert_close(run(schedule.function, arrays), [-numpy_conv(*arrays, window, 1)])


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize(("side", "channels"), [(56, 64), (27, 130), (14, 256)])
def test_default_winograd_layers_are_accurate(side, channels, target):
    window, shapes = (
        (Slide(3, 1, 1, 1, 1),) * 2,
        [(1, side, side, channels), (3, 3, channels, channels)],
    )
    x, w = (Buffer(name, shape, "float32") for name, shape in zip("xw", shapes, strict=True))
    function = function_of(
        "f", [x, w], [conv(x, w, window=window, groups=1, channels_last=True)], frozenset([w])
    )
    schedule = default_schedule(function, parse_target(target))
    assert schedule.trace.steps[-1][1] == "winograd"
    data, weights = (np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes)
    exact = numpy_conv(np.abs(data).astype("float64"), weights, window, 1)
    (result,) = run_function(schedule.function, [np.abs(data), weights], target)
    assert np.linalg.norm(result - exact) < 5e-6 * np.linalg.norm(exact)
