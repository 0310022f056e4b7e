"""Graphs whose values are placed on devices and in textures."""

import json

import numpy as np
import pytest
from support import Net, assert_close, each_gpu
from tilewright.tvm.contrib import graph_executor

from tilewright import Error, tvm
from tilewright.tvm import relay

X, W = Net().random(6, 8), Net(1).random(8, 8)


def run(lib, devices, **inputs):
    module = graph_executor.GraphModule(lib["default"](*devices))
    module.run(**inputs)
    return [module.get_output(k).numpy() for k in range(module.get_num_outputs())]


def mixed(gpu, rows=6):
    x, on = relay.var("x", shape=(rows, 8)), relay.annotation.on_device
    first = relay.nn.dense(relay.exp(x), relay.const(W))
    second = relay.tanh(on(first, tvm.device(gpu)))
    third = on(relay.nn.softmax(on(second, tvm.cpu()) * first), tvm.device(gpu))
    return tvm.IRModule.from_expr(relay.Function([x], relay.Tuple([third + second, second])))


def mixed_answer(x):
    first = np.exp(x) @ W.T
    powers = np.exp(np.tanh(first) * first)
    return [powers / powers.sum(1, keepdims=True) + np.tanh(first), np.tanh(first)]


@each_gpu
@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("is_planned", [False, True])
def test_parts_run_where_they_are_placed(gpu, level, is_planned, tmp_path):
    module, targets = mixed(gpu), ["llvm", gpu]
    with tvm.transform.PassContext(level) as context:
        if is_planned:
            config = tvm.target.make_compilation_config(context, targets)
            module = relay.transform.PlanDevices(config)(relay.transform.InferType()(module))
        lib = relay.build(module, targets)
    parts = lib.lib.model.program.parts
    assert [part.device.kind for part in parts] == [gpu, "cpu", gpu, "cpu"]
    indices = json.loads(lib.get_graph_json())["attrs"]["device_index"][1]
    assert set(indices) == {1, tvm.device(gpu).device_type}
    lib.export_library(tmp_path / "net.so")
    for each in (lib, tvm.runtime.load_module(tmp_path / "net.so")):
        assert_close(run(each, [tvm.cpu(), tvm.device(gpu)], x=X), mixed_answer(X))
    # Other weights mean another compile, from the saved text.
    assert_close(run(each, [tvm.cpu(), tvm.device(gpu)], x=X, p0=0 * W)[1:], [0 * X])


@each_gpu
def test_parts_with_symbolic_sizes(gpu):
    lib = relay.build(mixed(gpu, relay.Any()), [gpu, "llvm"])
    for x in (X, X[:2]):
        assert_close(run(lib, [tvm.device(gpu)], x=x), mixed_answer(x))


def test_a_device_needs_its_target():
    with pytest.raises(Error, match="placed on opencl; add that to the list of targets"):
        relay.build(mixed("opencl"), "llvm")


@each_gpu
def test_the_executor_keeps_its_arrays_on_the_device(gpu):
    x, dev = relay.var("x", shape=X.shape), tvm.device(gpu)
    lib = relay.build(relay.Function([x], relay.nn.dense(x, relay.const(W))), gpu)
    module = graph_executor.GraphModule(lib["default"](dev))
    module.run(x=tvm.nd.array(X, dev))
    assert module.get_output(0).device == module.get_input("x").device == dev
    assert_close([module.get_output(0, tvm.nd.empty(X.shape)).numpy()], [X @ W.T])
    given, result = tvm.nd.array(2 * X, dev), tvm.nd.empty(X.shape, device=dev)
    module.set_input_zero_copy("x", given)
    module.set_output_zero_copy(0, result)
    given[0] = 0
    module.run()
    assert_close([result.numpy()], [given.numpy() @ W.T])
    assert not result.numpy()[0].any() and module.benchmark(dev, end_to_end=True, x=X).mean > 0
    with pytest.raises(Error, match=f"needs an array on {gpu}"):
        module.set_input_zero_copy("x", tvm.nd.array(X))
    with pytest.raises(Error, match=f"built for {gpu}, so it cannot run on cpu"):
        lib["default"](tvm.cpu())


def primitive(body, scope, *args):
    params = [relay.var(f"p{k}") for k in range(len(args))]
    place = tvm.target.VirtualDevice(memory_scope=scope)
    function = relay.Function(params, body(*params)).with_attr(
        {"Primitive": 1, "virtual_device": place}
    )
    return function(*args)


@pytest.mark.parametrize("gpu", ["opencl"], indirect=True)
def test_textures_are_images(gpu, tmp_path):
    x, texture = relay.var("x", shape=(1, 8, 5, 6)), "global.texture"
    y = primitive(lambda a: relay.layout_transform(a, "NCHW", "NCHW4c"), texture, x)
    for _ in range(4):
        y = primitive(lambda a: a * a, texture, y)
    sums = primitive(lambda a: relay.sum(a, axis=2), texture, y)
    odd = primitive(lambda a: relay.sum(a, axis=-1), texture, y)
    back = primitive(lambda a: relay.layout_transform(a, "NCHW4c", "NCHW"), texture, y)
    lib = relay.build(relay.Function([x], relay.Tuple([back, sums, odd, -y])), gpu)
    sizes = [image[1:] for image in lib.lib.model.program.manifest.device.images]
    assert sorted(sizes) == [(6, 2), (6, 10), (6, 10)]
    assert texture in json.loads(lib.get_graph_json())["attrs"]["storage_scope"][1]
    data = 1 + Net().random(1, 8, 5, 6, scale=0.05)
    blocked = (data**16).reshape(1, 2, 4, 5, 6).transpose(0, 1, 3, 4, 2)
    lib.export_library(tmp_path / "net.so")
    for each in (lib, tvm.runtime.load_module(tmp_path / "net.so")):
        expected = [data**16, blocked.sum(2), blocked.sum(-1), -blocked]
        assert_close(run(each, [tvm.device(gpu)], x=data), expected)
    assert_close(run(relay.build(lib.ir_mod, "llvm"), [tvm.cpu()], x=data), expected)


@each_gpu
def test_each_device_gets_its_own_copy_of_a_weight(gpu):
    x, w, on = relay.var("x", shape=X.shape), relay.const(W), relay.annotation.on_device
    first = relay.nn.dense(x, on(w, tvm.cpu()))
    lib = relay.build(
        relay.Function([x], relay.nn.dense(on(first, tvm.device(gpu)), w)), ["llvm", gpu]
    )
    assert [part.device.kind for part in lib.lib.model.program.parts] == [gpu, "cpu"]
    assert_close(run(lib, [tvm.cpu(), tvm.device(gpu)], x=X), [X @ W.T @ W.T])
