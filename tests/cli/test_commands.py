import os
import pty
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import Net

A, B = np.arange(12, dtype="float32").reshape(2, 2, 3)
COMMAND = [sys.executable, "-m", "tilewright"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    a, b = net.input(["n", 3], name="a"), net.input(["n", 3], name="b")
    difference, total = net.Sub(a, b), net.Add(a, b)
    onnx.save(net.model(difference), "one.onnx")
    onnx.save(net.model(difference, total), "two.onnx")
    np.save("a.npy", A)
    np.save("b.npy", np.asfortranarray(B))
    np.savez_compressed("named.npz", b=B, a=A)
    np.savez("unnamed.npz", A, B)


def tilewright(line):
    done = subprocess.run([*COMMAND, *line.split()], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "inputs", ["-i a.npy -i b.npy", "-i b.npy -i a=a.npy", "-i named.npz", "-i unnamed.npz"]
)
def test_run(inputs):
    assert tilewright(f"run one.onnx {inputs} -o y.npy") == (0, "v0_0: float32[2, 3]\n", "")
    np.testing.assert_array_equal(np.load("y.npy"), A - B)


def test_compile_then_run_and_bench():
    assert tilewright("compile two.onnx --shape a=2x3")[1].startswith("two.tw: ")
    assert tilewright("run two.tw -i named.npz -o y.npz --threads 1")[0] == 0
    np.testing.assert_array_equal(list(np.load("y.npz").values()), [A - B, A + B])
    assert "[[-6. -6. -6.]" in tilewright("run two.tw -i named.npz")[1]
    assert " ms" in tilewright("bench two.tw --seconds 0.01")[1]


def test_bench_against_peers():
    code, output, _ = tilewright("bench two.onnx --against onnxruntime,openvino --seconds 0.05")
    assert code == 0 and output.count("x as fast; outputs differ by 0.0e+00") == 2


def test_bench_allows_the_error_of_fast_precision():
    net = Net()
    onnx.save(net.model(net.MatMul(net.input([64, 384]), net.random(384, 384))), "linear.onnx")
    line = "bench linear.onnx --precision fast --against onnxruntime --seconds 0.05"
    code, output, _ = tilewright(line)
    assert code == 0 and "outputs differ by" in output


def test_a_terminal_shows_progress():
    reader, terminal = pty.openpty()
    subprocess.run(
        [*COMMAND, "compile", "one.onnx"], stderr=terminal, env={**os.environ, "TERM": "xterm"}
    )
    os.close(terminal)
    assert b"Scheduling kernels" in os.read(reader, 1 << 16)
    os.close(reader)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile a.npy", "not an ONNX model"),
        ("compile one.onnx -o one.onnx", "is also an input"),
        ("compile one.onnx -o nowhere/one.tw", "does not exist"),
        ("compile one.onnx --shape n=many", "should look like"),
        ("compile one.onnx --target tpu", "unknown target"),
        ("compile one.onnx --precision half", "precision must be"),
        ("run one.onnx -i a.npy", "'b' is missing"),
        ("run one.onnx -i c=a.npy -i b.npy", "'c' is not an input"),
        ("run one.onnx -i named.npz -i a=a.npy", "given twice"),
        ("run one.onnx -i absent.npy", "cannot read the file"),
        ("run one.onnx -i two.onnx", "not a whole .npy"),
        ("run two.onnx -i named.npz -o y.npy", "write them to an .npz"),
        ("run one.onnx -i named.npz -o named.npz", "is also an input"),
        ("bench one.onnx --against tvm", "unknown engine"),
    ],
)
def test_an_error_is_one_line(line, message):
    code, _, error = tilewright(line)
    assert code == 1 and message in error and error.count("\n") == 1
