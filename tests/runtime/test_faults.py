"""Long use, and being stopped."""

import os
import signal
import subprocess
import sys
import time

import onnx
import pytest
from support import Net, python, small_cnn

import tilewright as tw

MEASURING = """
import gc, os, sys, numpy, tilewright
def held():
    gc.collect()
    pages = int(open("/proc/self/statm").read().split()[1])
    counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]
    counts.append(len(open("/proc/self/maps").readlines()))
    return numpy.array([pages * os.sysconf("SC_PAGE_SIZE"), *counts])
def growth(action, times):
    for k in range(times // 10):
        action(k)
    before = held()
    for k in range(times):
        action(k)
    print(*held() - before)
"""
LOADS = "growth(lambda k: tilewright.load(sys.argv[1], 2)(numpy.ones((9, 64), 'f')), 1000)"
CALLS = """
model, x = tilewright.load(sys.argv[1], 1), numpy.ones((997, 64), "f")
growth(lambda k: model(x[: k * 31 % 997]), 100_000)
"""


@pytest.fixture
def saved(tmp_path):
    net = Net()
    hidden = net.MatMul(net.input(["n", 64]), net.random(64, 16))
    tw.compile(net.model(net.Softmax(hidden))).save(path := tmp_path / "net.tw")
    return path


@pytest.mark.parametrize("use", [LOADS, CALLS], ids=["loads", "calls"])
def test_nothing_leaks(saved, use):
    nbytes, threads, files, mappings = map(int, python(MEASURING + use, saved).split())
    assert nbytes < 1 << 20 and threads <= 0 and files == 0 and mappings < 10


def test_a_kill_during_a_save_leaves_the_old_file(saved):
    script = "import os, sys, tilewright; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    script += "from dataclasses import replace; model = tilewright.load(sys.argv[1])\n"
    script += "tilewright.Model(replace(model.program, notes=())).save(sys.argv[1])"
    old = saved.read_bytes()
    assert subprocess.run([sys.executable, "-c", script, saved]).returncode == -signal.SIGKILL
    assert saved.read_bytes() == old


def test_a_home_that_cannot_be_written(tmp_path):
    """A file in its place stops even root."""
    net = Net()
    onnx.save(net.model(net.Relu(net.input([4]))), tmp_path / "net.onnx")
    (tmp_path / "home").touch()
    kept = {k: x for k, x in os.environ.items() if not k.startswith(("XDG_", "TILEWRIGHT_"))}
    command = [sys.executable, "-m", "tilewright", "compile", tmp_path / "net.onnx"]
    done = subprocess.run(command, env={**kept, "HOME": f"{tmp_path}/home"}, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and tw.load(tmp_path / "net.tw").runs_here


@pytest.mark.parametrize("name", ["bench", "inspect"])
def test_an_interrupt_ends_a_long_command_quietly(tmp_path, name):
    net = Net()
    onnx.save(net.model(small_cnn(net, net.input([1, 3, 32, 32]))), tmp_path / "net.onnx")
    command = [sys.executable, "-m", "tilewright", name, "net.onnx", "--seconds", "1000"]
    cache = tmp_path / "cache"
    options = {"cwd": tmp_path, "env": {**os.environ, "TILEWRIGHT_CACHE": str(cache)}}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
        while not list(cache.glob("*/*.kernel")) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        try:
            assert b"Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode in (1, 130)
