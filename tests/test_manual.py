"""The manual's examples, on small models under the names that they use.

Those of graphs.md and schedules.md, and the C program, run with the tests of their subjects.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import Net, need_device, need_module

import tilewright as tw
from tilewright.tvm import IRModule, relay, rpc, te

ROOT = Path(__file__).parents[1]
PAGES = {"README": ROOT / "README.md"} | {x.stem: x for x in (ROOT / "docs").glob("*.md")}
# These wait for clients, or need other machines.
ELSEWHERE = ("tilewright serve", "--cluster")


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)
    return [re.sub(r"(budget[ =]|seconds=)\d+", r"\g<1>1", text) for text in found]


def commands(page):
    lines = "".join(examples(page, "sh")).splitlines()
    lines = [x for x in lines if re.match(r"(\w+=\S+ )?tilewright ", x)]
    return [x for x in lines if not any(word in x for word in ELSEWHERE)]


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    hidden = net.Conv(net.input([1, 8, 6, 6], name="input"), net.random(96, 8, 1, 1))
    proto = net.model(net.Conv(net.Relu(hidden), net.random(8, 96, 1, 1)))
    for name in ("resnet50", "net"):
        onnx.save(proto, f"{name}.onnx")
    np.save("x.npy", x := net.random(1, 8, 6, 6))
    np.savez("images.npz", input=(images := net.random(16, 8, 6, 6)))
    return {"tw": tw, "onnx": onnx, "x": x, "batches": list(images[:, None])}


def run(page, names, *replacements):
    text = "\n".join(examples(page, "python"))
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    exec(text, names)
    return names


@pytest.mark.parametrize("page", sorted(filter(commands, PAGES)))
def test_commands(page, names):
    if page == "deployment":
        need_module("ziglang")
    if page == "compression":
        need_module("torch")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line in commands(page):
        done = subprocess.run(line, shell=True, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"


def test_every_page_with_python_has_a_test():
    pages = {page for page in PAGES if examples(page, "python")} - {"graphs", "schedules"}
    assert all(f"test_{page.lower()}" in globals() for page in pages)


def test_readme(names):
    torch = need_module("torch")
    names |= {"net": torch.nn.Conv2d(8, 4, 1).eval(), "x": torch.from_numpy(names["x"])}
    assert run("README", names)["model"](names["x"]).shape == (1, 4, 6, 6)


def test_compiling(names):
    net = Net()
    onnx.save(
        net.model(net.ReduceSum(net.input([1, 8, 6, 6]), net.input([1], "int64"))), "model.onnx"
    )
    (total,) = run("compiling", names | {"axes": np.array([1])})["outputs"]
    np.testing.assert_allclose(total, names["x"].sum(1, keepdims=True), atol=1e-5)


def test_compression(names):
    run("compression", names)
    assert tw.load("resnet50.tw").inputs == tw.compile("resnet50.qdq.onnx").inputs


def test_deployment(names):
    (model := tw.compile("net.onnx")).save("net.tw")
    server = rpc.Server("127.0.0.1", port=0)
    try:
        y = run("deployment", names, ("9091", str(server.port)))["y"]
    finally:
        server.terminate()
    np.testing.assert_array_equal(y, model(names["x"]))


def test_gpus(names):
    need_device("cuda")
    torch = need_module("torch")
    names |= {"torch": torch, "x_on_gpu": torch.from_numpy(names["x"]).cuda()}
    assert run("gpus", names)["y"].is_cuda


def test_inspecting(names):
    run("inspecting", names | {"model": tw.compile("net.onnx")}, ('"x"', '"input"'))
    assert "fused_conv" in Path("report.html").read_text()


def test_pytorch(names):
    need_module("torch")
    assert run("pytorch", names)["y"].shape == (5, 4)


def test_tuning(names):
    data, k = relay.var("data", shape=(32, 32)), te.reduce_axis((0, 32))
    A, B = te.placeholder((32, 32), name="A"), te.placeholder((32, 32), name="B")
    C = te.compute((32, 32), lambda i, j: te.sum(A[i, k] * B[k, j], k))
    names |= {"relay": relay, "te": te, "A": A, "B": B, "C": C}
    names["mod"] = IRModule.from_expr(relay.nn.dense(data, relay.var("w", shape=(32, 32))))
    names["params"] = {"w": np.ones((32, 32), "f")}
    assert run("tuning", names)["sch"].trace and Path("tuning.db").exists()
