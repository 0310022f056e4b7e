"""Whole models on each kind of GPU that is here, beside ONNX Runtime."""

import ctypes
import threading
import weakref

import numpy as np
import onnx.parser
import pytest
from gpu_cases import CASES, built
from support import (
    Net,
    assert_close,
    check,
    each_gpu,
    python,
    reference,
    small_cnn,
    small_transformer,
)

import tilewright as tw
from tilewright.runtime import ndarray, saved
from tilewright.runtime.devices import device, driver_for
from tilewright.runtime.gpu import dlpack
from tilewright.runtime.gpu.arrays import DeviceArray


@each_gpu
@pytest.mark.parametrize("name", CASES)
def test_cases(gpu, name):
    check(*built(name), target=gpu, tolerance=2e-3 if "float16" in name else 1e-5)


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_cases_on_tensor_cores(gpu, name):
    check(*built(name), target=gpu, precision="fast", tolerance=3e-3)


@each_gpu
def test_symbolic_sizes(gpu):
    sizes = [{"n": n, "size": size} for n, size in [(2, 21), *[(1, 70), (3, 9)] * 3, (0, 9)]]
    net = Net()
    check(net, small_cnn(net, net.input(["n", 3, "size", 33])), sizes[:-1], target=gpu)
    net = Net()
    check(net, small_transformer(net, net.input(["n", "size"], "int64")), sizes[:-1], target=gpu)
    net = Net()
    check(
        net,
        net.Softmax(net.MatMul(net.input(["n", "size", 5]), net.random(5, 7))),
        sizes,
        target=gpu,
    )


@each_gpu
def test_joins_at_any_alignment(gpu):
    net = Net()
    x = net.input([1, 8, 12, 12])
    parts = [net.Relu(net.Conv(x, net.random(count, 8, 1, 1))) for count in (3, 8, 5)]
    check(net, net.Conv(net.Concat(*parts, axis=1), net.random(8, 16, 3, 3)), target=gpu)


@each_gpu
def test_rows_that_are_wholly_masked(gpu):
    net, y = built("attention")
    proto, feed = net.model(y), net.feed()
    feed["x3"][3], feed["x3"][5, :70], feed["x3"][7] = -np.inf, -np.inf, np.finfo("float32").min
    result = tw.compile(proto, target=gpu).run(feed)[y]
    assert np.isnan(result[:, 3]).all()
    assert_close([result], tw.compile(proto).run(feed).values())


LOOP = """<ir_version: 10, opset_import: ["": 20]>
net (float[n] x, int64 trips) => (float[n] last, float[?, n] all, int64[1, ?] places) {
    yes = Constant<value = bool {1}>()
    last, all = Loop(trips, yes, x) <body =
        step (int64 i, bool go, float[n] y) => (bool on, float[n] z, float[n] w) {
        count = Cast<to = 1>(i)
        z = Add(y, count)
        w = Neg(z)
        peak = ReduceMax<keepdims = 0>(z)
        limit = Constant<value = float {20}>()
        on = Less(peak, limit)
    }>
    places = NonZero(last)
}"""


@each_gpu
def test_loops_and_sizes_from_data(gpu):
    proto = onnx.parser.parse_model(LOOP)
    model = tw.compile(proto, target=gpu)
    for x, trips in (([-3, 0, 1], 3), ([1, 2], 50), ([-3] * 70, 3)):
        feed = {"x": np.array(x, "float32"), "trips": np.array(trips)}
        assert_close(model.run(feed).values(), reference(proto, feed))


@each_gpu
def test_a_bad_index_fails_only_its_call(gpu):
    net = Net()
    table = net.random(5, 8)
    model = tw.compile(net.model(net.Gather(table, net.input([300], "int64"))), target=gpu)
    positions = np.arange(300) % 10 - 5
    with pytest.raises(tw.Error, match="index 7 is out of range for an axis of size 5"):
        model(np.where(np.arange(300) > 100, 7, positions))
    np.testing.assert_array_equal(model(positions), table[positions])


def affine(gpu):
    net = Net()
    weights = net.random(12, 12)
    model = tw.compile(net.model(net.MatMul(net.input([9, 12], name="x"), weights)), target=gpu)
    return model, lambda x: x @ weights


@each_gpu
def test_arrays_on_the_device_stay_there(gpu):
    (model, expected), x = affine(gpu), Net().random(9, 12)
    name, given = model.outputs[0].name, ndarray.array(x, device(gpu))
    first = model(given)
    second = model(first)
    assert first.device == second.device == device(gpu)
    assert_close([first.numpy(), np.asarray(second)], [expected(x), expected(expected(x))])
    assert model.run({"x": x}, out={name: second})[name] is second
    assert_close([second.numpy()], [expected(x)])
    model.run({"x": given}, out={name: given})
    assert_close([given.numpy()], [expected(x)])
    with pytest.raises(tw.Error, match=r"writable float32 array of shape \[9, 12\]"):
        model.run({"x": x}, out={name: ndarray.empty((9, 11), device=device(gpu))})
    with pytest.raises(tw.Error, match="input 'x' is float64"):
        model(ndarray.array(x.astype("float64"), device(gpu)))
    with pytest.raises(tw.Error, match=r"has shape \[12, 9\]"):
        model(x.T)


@each_gpu
@pytest.mark.parametrize(("start", "strides"), [(1, None), (3, (1, 9)), (107, (-12, -1))])
def test_views_that_kernels_cannot_use_are_copied(gpu, start, strides):
    (model, expected), flat = affine(gpu), Net().random(120)
    whole = ndarray.array(flat, device(gpu))
    view = whole.view._replace(address=whole.address + 4 * start, shape=(9, 12), strides=strides)
    x = np.lib.stride_tricks.as_strided(flat[start:], (9, 12), [4 * n for n in strides or (12, 1)])
    assert_close([model(DeviceArray(view, whole)).numpy()], [expected(x)])


@each_gpu
def test_threads_call_at_once(gpu):
    (model, expected), wrong = affine(gpu), []

    def work(seed):
        for x in Net(seed).random(30, 9, 12):
            wrong.extend([seed] * (not np.allclose(model(x), expected(x), atol=1e-4)))

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not wrong


@each_gpu
def test_memory_is_reused_and_its_end_is_an_error(gpu):
    model, x = affine(gpu)[0], ndarray.empty((9, 12), device=device(gpu))
    assert len({model(x).address for _ in range(50)}) <= 2
    with pytest.raises(tw.Error, match=rf"cannot allocate [\d,]+ MB on {gpu}\(0\)"):
        DeviceArray.unset((1 << 40,), "float32", device(gpu))
    assert not model(x).numpy().any()


@each_gpu
def test_a_saved_model_needs_no_compiler(gpu, tmp_path):
    net = Net()
    proto = net.model(small_transformer(net, net.input([1, "length"], "int64")))
    model, feed = tw.compile(proto, target=gpu), net.feed(length=7)
    model.save(tmp_path / "net.tw")
    np.save(tmp_path / "x.npy", feed["x0"])
    script = """if True:
        import sys, numpy as np, tilewright as tw
        np.save("y.npy", tw.load("net.tw")(np.load("x.npy")))
        print("llvmlite" in sys.modules or "tilewright.loop" in sys.modules)"""
    assert python(script, cwd=tmp_path) == "False"
    assert_close([np.load(tmp_path / "y.npy")], reference(proto, feed))
    assert all(seconds > 0 for _, seconds in model.time_steps(feed))


@each_gpu
def test_a_forked_child_is_told_to_spawn(gpu):
    script = f"""if True:
        import os, tilewright as tw
        from tilewright.runtime.devices import device
        device({gpu!r}).require()
        if not os.fork():
            try:
                device({gpu!r}).require()
            except tw.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()"""
    assert "start it with 'spawn'" in python(script)


def test_a_missing_device_is_named(tmp_path):
    with pytest.raises(tw.Error, match=r"cannot use the device opencl\(99\)"):
        driver_for(device("opencl", 99))
    if device("cuda").exist:
        return
    model = affine("cuda")[0]
    assert not model.runs_here
    model.save(tmp_path / "net.tw")
    assert saved.read(tmp_path / "net.tw").files == model.program.files
    for use in (lambda: model(np.zeros((9, 12), "float32")), lambda: tw.load(tmp_path / "net.tw")):
        with pytest.raises(tw.Error, match=r"cannot use the device cuda\(0\): .*NVIDIA"):
            use()


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8", "bool", "bfloat16"])
def test_capsules_beside_torch(dtype):
    """On host memory, which both can reach."""
    torch = pytest.importorskip("torch")
    whole = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype))
    for tensor, strides in ((whole, None), (whole[1:, ::2].T, (2, 6)), (whole[2:3], None)):
        view = dlpack.read_capsule(tensor.__dlpack__())
        assert view == (device("cpu"), tensor.data_ptr(), tuple(tensor.shape), dtype, strides)
        back = torch.from_dlpack(dlpack.write_capsule(view, tensor))
        assert back.data_ptr() == tensor.data_ptr() and torch.equal(back, tensor)


def test_a_tensor_is_described_without_a_capsule():
    torch = pytest.importorskip("torch")
    x = torch.ones(3, 4, dtype=torch.int16)[1:].T
    assert dlpack.peek(x) == (dlpack.read_capsule(x.__dlpack__()), 0)
    assert dlpack.peek(np.ones(2)) is None


def test_a_capsule_keeps_its_owner_and_names_its_device():
    owner = (ctypes.c_char * 8)()
    view, gone = dlpack.View(device("cuda", 3), 1 << 40, (2, 5), "float16"), []
    capsule = dlpack.write_capsule(view, owner)
    weakref.finalize(owner, gone.append, True)
    del owner
    assert dlpack.read_capsule(capsule) == view and not gone
    del capsule
    assert gone


@each_gpu
def test_compressing_for_a_device(gpu):
    net = Net()
    proto, feed = net.model(small_cnn(net, net.input([1, 3, 24, 24]))), net.feed()
    model = tw.compress(
        proto, [net.feed() for _ in range(8)], target=gpu, max_error=None, track=True
    )
    assert model.device == device(gpu) and model.report.original_seconds > 0
    assert any(each.stage == "compile" for each in model.report.tracked)
    assert_close(model.run(feed).values(), reference(proto, feed), 0.05)
