"""Builds small ONNX models, and checks compiled ones against ONNX Runtime."""

import ctypes
import importlib
import mmap
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from emulation import ARM_PYTHON, run_on_arm
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.codegen.llvm.linker import Linker
from tilewright.codegen.llvm.machine import compile_object
from tilewright.loop.evaluate import evaluate
from tilewright.runtime import system
from tilewright.runtime.devices import device
from tilewright.target import INSTRUCTION_SETS, parse_target

HOST_TARGETS = [name for name, isa in INSTRUCTION_SETS.items() if isa.runs_here]
TARGETS = HOST_TARGETS + ["neon"] * bool(ARM_PYTHON)
# Multiplies the number of random cases, for a longer search than the default.
EFFORT = int(os.environ.get("TILEWRIGHT_TEST_EFFORT", "1"))
# The back ends that must be here. A test of any other is skipped if it is missing.
REQUIRED = os.environ.get("TILEWRIGHT_TEST_REQUIRE", "").split()


def need_device(name):
    if name in REQUIRED:
        device(name).require()
    elif not device(name).exist:
        pytest.skip(f"needs a {name} device")


def need_module(name):
    return importlib.import_module(name) if name in REQUIRED else pytest.importorskip(name)


def each_gpu(test):
    """Gives a test each kind of `gpu` that is here."""
    return pytest.mark.parametrize("gpu", ["opencl", "cuda"], indirect=True)(test)


class Net:
    """`net.Relu(x)` adds a node. Arrays and lists of integers become initializers."""

    def __init__(self, seed=0, opset=20):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.inputs, self.initializers = [], [], []

    def input(self, shape, dtype="float32", name=None):
        name = name or f"x{len(self.inputs)}"
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def random(self, *shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def constant(self, value):
        array = np.asarray(value, np.float32 if type(value) is float else None)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            results = [f"v{len(self.nodes)}_{k}" for k in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feed(self, **sizes):
        """Random inputs, with `sizes` for the symbolic ones."""
        feed = {}
        for value in self.inputs:
            tensor = value.type.tensor_type
            shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = self.random(*shape) if dtype.kind == "f" else self.rng.integers(0, 5, shape)
            feed[value.name] = np.asarray(values, dtype)
        return feed


def single(op_type, *inputs, opset=20, target="cpu", **attributes):
    """One operator. Arrays are run-time inputs; lists and numbers are constants."""
    net = Net(opset=opset)
    arrays = [x for x in inputs if isinstance(x, np.ndarray)]
    args = [net.input(x.shape, x.dtype) if isinstance(x, np.ndarray) else x for x in inputs]
    model = net.model(getattr(net, op_type)(*args, **attributes))
    compiled = tw.compile(model, target=target)
    if parse_target(target).isa.runs_here:
        return compiled(*arrays)
    return run_on_arm(
        compiled, {spec.name: x for spec, x in zip(compiled.inputs, arrays, strict=True)}
    )[0]


def reference(model, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_close(results, expected, tolerance=1e-5):
    """Every element is within `tolerance` of the largest expected one."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted)
            continue
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * scale)


def numpy_conv(x, w, window, groups):
    """Channels last, over any number of axes."""
    x = np.pad(x, [(0, 0), *[(slide.before, slide.after) for slide in window], (0, 0)])
    total = 0
    for taps in np.ndindex(w.shape[:-2]):
        ranges = [
            slice(tap * s.dilation, size - s.span + 1 + tap * s.dilation, s.stride)
            for tap, s, size in zip(taps, window, x.shape[1:], strict=False)
        ]
        under = x[(slice(None), *ranges)]
        under = under.reshape(*under.shape[:-1], groups, -1)
        with np.errstate(invalid="ignore"):
            total += np.einsum("...gc,cgo->...go", under, w[taps].reshape(len(w[taps]), groups, -1))
    return total.reshape(*total.shape[:-2], -1)


def forbid_page(address):
    size = ctypes.c_size_t(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), size, 0) == 0


def fenced(array, at_end):
    """A copy that touches a forbidden page, so that reaching past that side of it crashes."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        forbid_page(memory.ctypes.data + page * mmap.PAGESIZE)
    start = (pages + 1) * mmap.PAGESIZE - array.nbytes if at_end else mmap.PAGESIZE
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def check(net, outputs, sizes=({},), tolerance=1e-5, **options):
    """Compiles once, and compares with ONNX Runtime at each set of symbolic sizes."""
    proto = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    model = tw.compile(proto, **options)
    for chosen in sizes:
        feed = net.feed(**chosen)
        expected = reference(proto, feed)
        if not parse_target(options.get("target", "cpu")).isa.runs_here:
            assert_close(run_on_arm(model, feed), expected, tolerance)
            continue
        for at_end in (True, False):
            inputs = {name: fenced(array, at_end) for name, array in feed.items()}
            out = {
                spec.name: fenced(np.full_like(array, 77), at_end)
                for position, (spec, array) in enumerate(zip(model.outputs, expected, strict=True))
                if position not in model.program.manifest.late_outputs
            }
            assert_close(model.run(inputs, out=out).values(), expected, tolerance)
    return model


def kernels(model, feed):
    """The name of each step's kernel."""
    return [step.kernel.split()[0].removeprefix("fused_") for step, _ in model.time_steps(feed)]


def small_cnn(net, x, channels=3):
    """A stem, a residual block with depthwise convolution and squeeze-and-excite, and a head."""

    def conv(x, inputs, outputs, size, **attributes):
        weights = net.random(outputs, inputs, size, size, scale=(inputs * size * size) ** -0.5)
        return net.Conv(x, weights, net.random(outputs), pads=[size // 2] * 4, **attributes)

    x = conv(x, channels, 24, 3, strides=[2, 2])
    x = net.BatchNormalization(x, *[net.random(24) for _ in range(3)], np.abs(net.random(24)) + 1)
    x = net.MaxPool(net.Relu(x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.Clip(conv(conv(x, 24, 72, 1), 1, 72, 3, group=72), 0.0, 6.0)
    y = net.Mul(y, net.Sigmoid(conv(net.GlobalAveragePool(y), 72, 72, 1)))
    x = net.Add(x, conv(y, 72, 24, 3))
    return net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.random(10, 24), transB=1)


def small_transformer(net, ids, width=48, heads=3):
    """An embedding and an encoder layer, with the shape arithmetic that exporters write."""

    def linear(x, inputs, outputs):
        return net.Add(
            net.MatMul(x, net.random(inputs, outputs, scale=inputs**-0.5)), net.random(outputs)
        )

    def norm(x):
        return net.LayerNormalization(x, net.random(width), net.random(width))

    shape = net.Shape(ids)
    positions = net.Range(np.int64(0), net.Gather(shape, np.int64(1)), np.int64(1))
    x = norm(
        net.Add(
            net.Gather(net.random(50, width), ids), net.Gather(net.random(300, width), positions)
        )
    )
    split = net.Concat(shape, [heads, -1], axis=0)
    q, k, v = (net.Reshape(linear(x, width, width), split) for _ in range(3))
    scores = net.MatMul(net.Transpose(q, perm=[0, 2, 1, 3]), net.Transpose(k, perm=[0, 2, 3, 1]))
    weights = net.Softmax(net.Mul(scores, 0.1), axis=-1)
    mixed = net.Transpose(
        net.MatMul(weights, net.Transpose(v, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3]
    )
    x = norm(net.Add(x, linear(net.Reshape(mixed, [0, 0, width]), width, width)))
    return norm(net.Add(x, linear(net.Gelu(linear(x, width, 100)), 100, width)))


def python(script, *args, **options):
    """Runs a script in a fresh interpreter, and gives what it printed."""
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run_function(function, inputs, target="cpu"):
    """Compiles a function of the loop IR with fixed sizes, and runs its stages on one thread."""
    isa = parse_target(target).isa
    text, stages = write_kernel(function, isa)
    linker = Linker(isa.machine)
    entries = linker.add(compile_object(text, isa.triple, isa.llvm_cpu))
    code = system.load_code(linker.image().code, linker.image().imports)
    arrays = dict(zip(function.inputs, inputs, strict=True))
    arrays |= {buffer: evaluate(tensor, arrays) for buffer, tensor in function.packed.items()}
    made = {x for stage in stages for x in stage.buffers} - arrays.keys()
    unset = {x: np.full(x.shape, np.nan, x.dtype) for x in made}
    arrays = {buffer: fenced(array, at_end=True) for buffer, array in (unset | arrays).items()}
    for stage in stages:
        operands = np.array([1, *(arrays[buffer].ctypes.data for buffer in stage.buffers)])
        scratch = fenced(np.full(stage.scratch_bytes, 255, np.uint8), at_end=True)
        kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(
            code.ctypes.data + entries[stage.entry]
        )
        kernel(operands.ctypes.data, 0, stage.tasks, scratch.ctypes.data, 0)
    return [arrays[buffer] for buffer in function.outputs]
