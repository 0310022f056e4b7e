"""Products of bytes are exact on every instruction set, and narrow weights stay narrow."""

import platform

import ml_dtypes
import numpy as np
import pytest
from emulation import run_on_arm
from onnx import TensorProto
from support import (
    EFFORT,
    TARGETS,
    Net,
    assert_close,
    check,
    fenced,
    kernels,
    numpy_conv,
    reference,
)

import tilewright as tw
from tilewright.codegen.llvm import objects
from tilewright.codegen.llvm.machine import assembly
from tilewright.ops.window import Slide
from tilewright.runtime.system import cpu_features
from tilewright.target import parse_target

ARM_DOT = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
WITH_DOTS = {"AVX512VNNI": "llvm -mcpu=icelake-server", "AVXVNNI": "llvm -mcpu=alderlake"}
ALL = TARGETS + [x for feature, x in WITH_DOTS.items() if feature in cpu_features()]
ALL += [ARM_DOT] * (
    "ASIMDDP" in cpu_features() if platform.machine() == "aarch64" else "neon" in ALL
)


def run(proto, feed, target):
    model = tw.compile(proto, target=target)
    if not model.runs_here:
        return run_on_arm(model, feed)[0]
    return next(iter(model.run({k: fenced(x, True) for k, x in feed.items()}).values()))


def random_bytes(rng, dtype, *shape):
    """Many are extreme, which would saturate a narrower sum."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.integers(low - 60, high + 60, shape).clip(low, high).astype(dtype)


@pytest.mark.parametrize("target", ALL)
@pytest.mark.parametrize("seed", range(8 * EFFORT))
def test_convolutions_are_exact(seed, target):
    net = Net(seed)
    rng, rank = net.rng, [2, 2, 1, 2, 3][seed % 5]
    groups = int(rng.choice([1, 1, 1, 2]))
    inputs, outputs = int(rng.choice([1, 3, 4, 7, 18, 64, 70])), int(rng.choice([1, 5, 16, 33, 80]))
    window = [
        Slide(*(int(rng.choice(x)) for x in ([1, 2, 3], [1, 2], [1, 2], [0, 1], [0, 2])))
        for _ in range(rank)
    ]
    window = [Slide(1)] * rank if seed % 4 == 1 else window
    x = random_bytes(
        rng, ["uint8", "int8"][seed % 2], 2, inputs * groups, *rng.integers(5, 12, rank)
    )
    taps = [slide.taps for slide in window]
    w = random_bytes(rng, ["int8", "int8", "uint8"][seed % 3], outputs * groups, inputs, *taps)
    x_zero, w_zero = random_bytes(rng, x.dtype), random_bytes(rng, w.dtype) * (seed % 3 > 0)
    y = net.ConvInteger(
        *(net.input(x.shape, x.dtype), w, x_zero, w_zero),
        group=groups,
        strides=[s.stride for s in window],
        dilations=[s.dilation for s in window],
        pads=[s.before for s in window] + [s.after for s in window],
    )
    centred = (
        np.moveaxis(x.astype(int) - x_zero, 1, -1),
        np.moveaxis(w.astype(int) - w_zero, (0, 1), (-1, -2)),
    )
    expected = np.moveaxis(numpy_conv(*centred, window, groups), -1, 1)
    np.testing.assert_array_equal(run(net.model(y), {"x0": x}, target), expected)


@pytest.mark.parametrize("target", ALL)
@pytest.mark.parametrize(
    ("width", "slide"),
    [
        (7, Slide(3, 1, 1, 1, 1)),
        (28, Slide(3, 2, 1, 1, 1)),
        (6, Slide(3, 1, 2, 2, 2)),
        (12, Slide(5, 1, 1, 2, 2)),
        (2, Slide(2, 1, 1, 3, 2)),
    ],
)
def test_tiles_that_pass_over_the_padding(width, slide, target):
    net = Net()
    x = random_bytes(net.rng, "uint8", 2, 5, width, 16)
    w = random_bytes(net.rng, "int8", slide.taps, slide.taps, 16, 32)
    options = {"strides": [slide.stride] * 2, "dilations": [slide.dilation] * 2}
    options["pads"] = [slide.before] * 2 + [slide.after] * 2
    data = net.Transpose(net.input(["n", *x.shape[1:]], "uint8"), perm=[0, 3, 1, 2])
    y = net.Transpose(net.ConvInteger(data, w.transpose(3, 2, 0, 1), **options), perm=[0, 2, 3, 1])
    expected = numpy_conv(x.astype(int), w.astype(int), [slide] * 2, 1)
    np.testing.assert_array_equal(run(net.model(y), {"x0": x}, target), expected)


@pytest.mark.parametrize("target", ALL)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 2050, 70), (37, 64, 50), (20, 7, 3)])
def test_products_are_exact_with_symbolic_rows_and_zero_points(rows, depth, columns, target):
    net = Net()
    x, w = (
        random_bytes(net.rng, "uint8", rows, depth),
        random_bytes(net.rng, "int8", depth, columns),
    )
    zeros = random_bytes(net.rng, "int8", columns)
    y = net.MatMulInteger(net.input(["n", depth], "uint8"), w, net.input([], "uint8"), zeros)
    result = run(net.model(y), {"x0": x, "x1": np.array(77, "uint8")}, target)
    np.testing.assert_array_equal(result, (x.astype(int) - 77) @ (w.astype(int) - zeros))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "block", "rows"),
    [("int8", 0, 1), ("uint8", 16, 9), ("int4", 32, 1), ("uint4", 6, 21)],
)
def test_narrow_weights(dtype, block, rows, target):
    net, depth, columns = Net(opset=21), 301, 75
    info = ml_dtypes.iinfo(dtype)
    shape = (-(-depth // block), columns) if block else (columns,)
    levels, zeros = (net.rng.integers(info.min, info.max + 1, x) for x in ((depth, columns), shape))
    scales = np.abs(net.random(*shape))
    parts = levels.astype(dtype), scales, zeros.astype(dtype)
    weights = net.DequantizeLinear(*parts, axis=int(not block), block_size=block)
    proto, x = net.model(net.MatMul(net.input(["n", depth]), weights)), net.random(rows, depth)
    spread = (lambda v: v.repeat(block, 0)[:depth]) if block else (lambda v: v)
    expected = x @ ((levels - spread(zeros)) * spread(scales))
    assert_close([run(proto, {"x0": x}, target)], [expected.astype("float32")])


def test_four_bit_weights_take_half_a_byte():
    net = Net(opset=21)
    levels = net.rng.integers(-8, 8, (1024, 512)).astype("int4")
    weights = net.DequantizeLinear(levels, net.random(8, 512), axis=0, block_size=128)
    model = tw.compile(net.model(net.MatMul(net.input([1, 1024]), weights)))
    assert model.program.weights.nbytes < 0.6 * levels.size


def residual_block(net, dtype):
    """Scales are powers of two, so that every engine's arithmetic is exact."""
    lift = 128 * (dtype == "int8")

    def rounded(x, scale, zero):
        grid = np.float32(scale), np.array(zero - lift, dtype)
        return net.DequantizeLinear(net.QuantizeLinear(x, *grid), *grid)

    def conv(x, inputs, outputs, size, **attributes):
        levels = net.rng.integers(-9, 10, (outputs, inputs, size, size)).astype("int8")
        scales = (2.0 ** -net.rng.integers(5, 7, outputs)).astype("float32")
        weights = net.DequantizeLinear(levels, scales, axis=0)
        bias = (net.rng.integers(-40, 40, outputs) / 32).astype("float32")
        return net.Conv(x, weights, bias, pads=[size // 2] * 4, **attributes)

    x = rounded(net.Relu(conv(rounded(net.input([1, 3, 18, 18]), 2**-5, 120), 3, 24, 3)), 2**-6, 0)
    x = rounded(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 2**-6, 0)
    y = rounded(net.Clip(conv(x, 1, 24, 3, group=24), 0.0, 1.5), 2**-6, 10)
    y = rounded(net.Relu(net.Add(conv(y, 24, 24, 1), x)), 2**-5, 0)
    return net.model(conv(rounded(net.Concat(y, y, axis=1), 2**-5, 0), 48, 20, 3))


@pytest.mark.parametrize("target", ALL)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_qdq_file_gives_what_it_says(dtype, target):
    net = Net()
    proto, feed = residual_block(net, dtype), net.feed()
    np.testing.assert_array_equal(run(proto, feed, target), reference(proto, feed)[0])


def test_bytes_stay_bytes_between_layers():
    net = Net()
    model = tw.compile(residual_block(net, "int8"))
    steps = [step.kernel for step, _ in model.time_steps(net.feed())]
    assert all("-> uint8" in step for step in steps[:-2])
    assert not any("dequantize" in name for name in kernels(model, net.feed()))


@pytest.mark.parametrize(
    ("target", "instruction", "feature"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server", "vpdpbusd", "AVX512VNNI"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=alderlake", "vpdpbusd", "AVXVNNI"),
        ("avx2", "vpmaddwd", None),
        (ARM_DOT, "sdot", "ASIMDDP"),
    ],
)
def test_the_hot_loop_has_its_instruction_and_asks_for_it(
    target, instruction, feature, monkeypatch
):
    texts, submit, isa = [], objects.ObjectCompiler.submit, parse_target(target).isa
    monkeypatch.setattr(
        objects.ObjectCompiler, "submit", lambda c, x: texts.append(x) or submit(c, x)
    )
    net = Net()
    y = net.MatMulInteger(net.input([48, 256], "uint8"), random_bytes(net.rng, "int8", 256, 192))
    features = tw.compile(net.model(y), target=target).program.manifest.features
    assert set(features) - set(isa.features) == ({feature} if feature else set())
    blocks = assembly(texts[0], isa.triple, isa.llvm_cpu).split("LBB")
    hot = max(blocks, key=lambda block: block.count(instruction))
    assert hot.count(instruction) >= 8 and "Spill" not in hot
    floats = Net()
    plain = tw.compile(floats.model(floats.Relu(floats.input([4]))), target=target)
    assert plain.program.manifest.features == list(isa.features)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_rounding_takes_ties_to_even_and_saturates(dtype, target):
    x = np.concatenate([np.arange(-300, 300, 0.5), [np.inf, -np.inf, 1e20, -1e20, 3e9]]).astype(
        "f4"
    )
    net, info = Net(), np.iinfo(dtype)
    proto = net.model(net.QuantizeLinear(net.input(x.shape), 1.0, np.array(3, dtype)))
    expected = (np.rint(x) + 3).clip(info.min, info.max).astype(dtype)
    np.testing.assert_array_equal(run(proto, {"x0": x}, target), expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("code", [TensorProto.UINT8, TensorProto.INT16])
@pytest.mark.parametrize("columns", [1, 17])
def test_a_lone_narrowed_lane_leaves_its_neighbours_alone(columns, code, target):
    net = Net()
    weights = net.rng.integers(0, 5, (8, columns), "int32")
    check(net, net.Cast(net.MatMul(net.input([9, 8], "int32"), weights), to=code), target=target)
