"""The partitioner, with ONNX Runtime and TensorRT as its clients."""

import random

import numpy as np
import onnx
import pytest
from support import (
    EFFORT,
    Net,
    assert_close,
    check,
    need_module,
    reference,
    small_cnn,
    small_transformer,
)

import tilewright as tw
from tilewright import pipeline, tvm
from tilewright.graph.passes.optimize import optimize
from tilewright.graph.passes.partition import partition
from tilewright.runtime import saved
from tilewright.runtime.devices import device
from tilewright.runtime.model import Model
from tilewright.runtime.program import ONNX_FILE
from tilewright.target import parse_target


def owners(model):
    return [(x.manifest.engine or {"name": "own"})["name"] for x in model.program.parts]


def interrupted(net, rows):
    """A running sum has no ONNX form here, and a shortcut passes it by."""
    first = net.Relu(net.MatMul(net.input([rows, 16]), net.random(16, 16)))
    summed = net.CumSum(first, np.int64(1))
    return net.Add(net.MatMul(summed, net.random(16, 16)), first)


def test_only_a_target_asks_for_an_engine():
    net = Net()
    y = small_cnn(net, net.input([1, 3, 24, 24]))
    assert owners(check(net, y)) == []
    assert owners(check(net, y, target="onnxruntime")) == ["onnxruntime"]


def test_what_an_engine_lacks_stays_with_us(tmp_path):
    net = Net()
    y = interrupted(net, "rows")
    model = check(net, y, [{"rows": 3}, {"rows": 20}], target="onnxruntime")
    assert owners(model) == ["onnxruntime", "own", "onnxruntime"]
    model.save(tmp_path / "net.tw")
    feed = net.feed(rows=5)
    assert_close(tw.load(tmp_path / "net.tw").run(feed).values(), reference(net.model(y), feed))
    assert [step.kernel for step, _ in model.time_steps(feed)][::2] == ["onnxruntime"] * 2
    with pytest.raises(tw.Error, match=r"input 'x0' has shape \[5, 3\]"):
        model(np.zeros((5, 3), "float32"))


def test_a_type_that_it_has_no_kernel_for_stays_too():
    net = Net()
    x = net.Cast(
        net.MatMul(net.input([4, 8]), net.random(8, 8, scale=9)), to=onnx.TensorProto.INT16
    )
    y = net.MatMul(net.Cast(net.Relu(x), to=onnx.TensorProto.FLOAT), net.random(8, 8))
    proto, feed = net.model(y), net.feed()
    model = tw.compile(proto, target="onnxruntime")
    assert owners(model) == ["onnxruntime", "own", "onnxruntime"]
    assert_close(model.run(feed).values(), tw.compile(proto).run(feed).values())


def test_symbolic_transformer_and_sizes_from_data():
    net = Net()
    y = small_transformer(net, net.input(["n", "length"], "int64"))
    check(net, y, [{"n": 2, "length": 5}, {"n": 1, "length": 9}], target="onnxruntime")
    net = Net()
    y = net.Relu(net.MatMul(net.input(["n", 8]), net.random(8, 8)))
    results = [y, net.Cast(net.NonZero(y), to=onnx.TensorProto.FLOAT), "x0"]
    assert owners(check(net, results, [{"n": 3}, {"n": 6}], target="onnxruntime"))[-1] == "own"


@pytest.mark.parametrize("seed", range(8 * EFFORT))
def test_any_placement_gives_parts_in_order(seed):
    net, rng = Net(seed), random.Random(seed)
    values = [net.input(["n", 6]), net.input(["n", 6])]
    for _ in range(14):
        x, y = rng.choices(values, k=2)
        options = [net.Add, net.Max, lambda x, _: net.Tanh(net.MatMul(x, net.random(6, 6)))]
        values.append(rng.choice(options)(x, y))
    proto, feed = net.model(*values[-3:]), net.feed(n=4)
    graph = pipeline.read(proto, [None] * 3, None)[0]
    places = {call: rng.randrange(3) for call in graph.calls()}
    parts, results = partition(graph, lambda call: places.get(call, 0), 0)
    known = dict(enumerate([*feed.values(), np.empty((4, 0), "uint8")]))
    for part in parts:
        model = Model(pipeline.build(optimize(part.graph), parse_target()))
        names = [spec.name for spec in model.inputs]
        outputs = model.run({x: known[y] for x, y in zip(names, part.link.inputs, strict=True)})
        known.update(zip(part.link.outputs, outputs.values(), strict=True))
    assert_close([known[value] for value in results], reference(proto, feed))


def assert_engines(model, feed, expected, tolerance):
    """Each engine is a real one, and the ONNX that it was built from gives the right answers."""
    for part in model.program.parts:
        engines = [x for name, x in part.files.items() if name.endswith(".engine")]
        assert len(engines) == bool(part.manifest.engine) and all(x[1:4] == b"trt" for x in engines)
    if len(model.program.parts) == 1:
        proto = onnx.load_from_string(model.program.parts[0].files[ONNX_FILE])
        assert_close(reference(proto, {"input0": feed["x0"]}), expected, tolerance)
    if device("cuda").exist:
        assert_close(model.run(feed).values(), expected, tolerance)


@pytest.fixture
def tensorrt():
    if tvm.get_global_func("relax.ext.tensorrt", True) is None:
        need_module("tensorrt_rtx")


def test_tensorrt_builds_a_float_engine(tensorrt, tmp_path):
    net = Net()
    proto, feed = net.model(small_cnn(net, net.input([1, 3, 32, 32]))), net.feed()
    model = tw.compile(proto, target="tensorrt")
    assert owners(model) == ["tensorrt"]
    assert_engines(model, feed, reference(proto, feed), 1e-4)
    model.save(tmp_path / "net.tw")
    assert saved.read(tmp_path / "net.tw").parts[0].files == model.program.parts[0].files


def test_tensorrt_leaves_the_rest_to_cuda(tensorrt):
    net = Net()
    proto, feed = net.model(interrupted(net, 4)), net.feed()
    model = tw.compile(proto, target="tensorrt")
    assert owners(model) == ["tensorrt", "own", "tensorrt"]
    assert model.program.parts[1].manifest.device.kind == "cuda"
    assert_engines(model, feed, reference(proto, feed), 1e-4)
    net = Net()
    with pytest.raises(tw.Error, match=r"needs fixed sizes; pin \[rows\]"):
        tw.compile(net.model(interrupted(net, "rows")), target="tensorrt")
    with pytest.raises(tw.Error, match="chooses its own kernels"):
        tw.tune(proto, target="tensorrt", budget=1)


def test_tensorrt_builds_an_int8_engine(tensorrt):
    net = Net()
    proto, feed = net.model(small_cnn(net, net.input([1, 3, 32, 32]))), net.feed()
    model = tw.compress(proto, [net.feed() for _ in range(8)], target="tensorrt", max_error=None)
    assert owners(model) == ["tensorrt"]
    graph = onnx.load_from_string(model.program.parts[0].files[ONNX_FILE]).graph
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    zeros = [constants[x.input[2]] for x in graph.node if x.op_type == "QuantizeLinear"]
    assert len(zeros) >= 4 and all(x.dtype == "int8" and not x.any() for x in zeros)
    assert_engines(model, feed, reference(proto, feed), 0.05)


def test_programs_are_told_whether_tensorrt_can_run(tensorrt):
    assert (tvm.get_global_func("relax.ext.tensorrt", True) is not None) == device("cuda").exist
