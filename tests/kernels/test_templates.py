"""Templates at random parameters, in the checking interpreter and as machine code."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from support import EFFORT, HOST_TARGETS, assert_close, numpy_conv, run_function

from tilewright import arith
from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.codegen.llvm.machine import assembly
from tilewright.kernels.cpu import default_schedule
from tilewright.loop.expr import Buffer
from tilewright.loop.interpreter import interpret
from tilewright.loop.stmt import function_of
from tilewright.ops import elementwise as ew
from tilewright.ops.matmul import matmul
from tilewright.ops.movement import transpose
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
@pytest.mark.parametrize("cpu", ["icelake-server", "znver5"])
@pytest.mark.parametrize(
    ("size", "taps", "depth", "columns", "least"),
    [
        (12, 1, 768, 3072, 0.9),
        (56, 1, 64, 256, 0.85),
        (7, 1, 512, 2048, 0.85),
        (56, 3, 64, 64, 0.75),
    ],
)
def test_work_divides_among_many_threads(threads, cpu, size, taps, depth, columns, least):
    x = Buffer("x", [1, size, size, depth], "float32")
    w = Buffer("w", [taps, taps, depth, columns], "float32")
    window = (Slide(taps, 1, 1, taps // 2, taps // 2),) * 2
    y = conv(x, w, window=window, groups=1, channels_last=True)
    function = replace(function_of("f", [x, w], [y], frozenset([w])), dense=frozenset([w]))
    (stage,) = default_schedule(function, parse_target(f"llvm -mcpu={cpu}", threads)).function.body
    tasks = stage.var.extent
    assert tasks / (threads * -(-tasks // threads)) > least


@pytest.mark.parametrize("cpu", ["icelake-server", "znver5"])
def test_one_row_of_a_symbolic_product_is_still_shared(cpu):
    x = Buffer("x", [arith.Symbol("n", 128), 1536], "float32")
    w = Buffer("w", [1536, 384], "float32")
    function = replace(
        function_of("f", [x, w], [matmul(x, w)], frozenset([w])), dense=frozenset([w])
    )
    (stage,) = default_schedule(function, parse_target(f"llvm -mcpu={cpu}", 2)).function.body
    assert arith.evaluate(stage.var.extent, lambda _: 1) >= 2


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


@pytest.mark.parametrize("seed", range(18 * EFFORT))
def test_winograd_with_any_window(seed):
    rng, rank, side = random.Random(seed), 1 + seed % 3, (2, 4)[seed // 3 % 2]
    window = [Slide(*(rng.randint(1, n) for n in (3, 2, 2, 2)), 1) for _ in range(rank - 1)]
    stride = rng.randint(1, 3)
    window.append(Slide(rng.randint(stride + 1, stride * (side + 1)), stride, 1, rng.randint(0, 2)))
    depth, space = rng.randint(1, 2), [x.span + rng.randint(0, 6 // rank) for x in window]
    shapes = (1, depth, *space), (*(x.taps for x in window), depth, rng.randint(1, 3))
    data, weights = (np.random.default_rng(seed).standard_normal(x, "float32") for x in shapes)
    data.flat[rng.randrange(data.size)] = rng.choice((1, np.inf, np.nan))
    expected = -numpy_conv(np.moveaxis(data, 1, -1), weights, window, 1)
    is_planar = rng.random() < 0.5
    data = data if is_planar else np.moveaxis(data, 1, -1).copy()
    x, w = Buffer("x", data.shape, "float32"), Buffer("w", weights.shape, "float32")
    last = transpose(x, order=(0, *range(2, rank + 2), 1)) if is_planar else x
    y = ew.negative(conv(last, w, window=tuple(window), groups=1, channels_last=True))
    schedule = Schedule(function_of("f", [x, w], [y], frozenset([w])))
    sizes = {name: rng.randint(1, 2) for name in ("rows", "vectors", "tiles", "panels")}
    method = rng.choice(("plain", "paired"))
    names = [block.name for block in schedule.blocks]
    schedule.apply_template("winograd", names, side=side, lanes=2, method=method, **sizes)
    for run in (interpret, run_function):
        assert_close(run(schedule.function, [data, weights]), [expected])


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize(
    ("space", "channels", "taps", "stride"),
    [
        ((56, 56), 64, 3, 1),
        ((27, 27), 130, 3, 1),
        ((28, 28), 256, 3, 1),
        ((40, 40), 128, 2, 1),
        ((27, 27), 96, 5, 1),
        ((60, 60), 32, 5, 2),
        ((4, 20, 20), 64, 3, 1),
    ],
)
def test_default_winograd_layers_are_accurate(space, channels, taps, stride, target):
    window = (Slide(taps, stride, 1, 1, 1),) * len(space)
    shapes = (1, *space, channels), (*[taps] * len(space), channels, channels)
    x, w = (Buffer(name, shape, "float32") for name, shape in zip("xw", shapes, strict=True))
    y = conv(x, w, window=window, groups=1, channels_last=True)
    function = replace(function_of("f", [x, w], [y], frozenset([w])), dense=frozenset([w]))
    schedule = default_schedule(function, parse_target(target))
    assert schedule.trace.steps[-1][1] == "winograd"
    data, weights = (np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes)
    exact = numpy_conv(np.abs(data).astype("float64"), weights, window, 1)
    (result,) = run_function(schedule.function, [np.abs(data), weights], target)
    assert np.linalg.norm(result - exact) < 5e-6 * np.linalg.norm(exact)
