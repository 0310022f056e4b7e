"""Long use, and being stopped."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from support import Net, python, small_cnn

import tilewright as tw
from tilewright.database import Database, Trial

ONES = "(__import__('numpy').ones(4, 'f'))"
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


def full_disk(nbytes):
    """A line after which no file can grow past that size."""
    return f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({nbytes}, r.RLIM_INFINITY))\n"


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


def endless_loop():
    return onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        net (float[4] x) => (float[4] y) <bool yes = {1}> {
            y = Loop("", yes, x) <body = g (int64 k, bool on, float[4] a) => (bool c, float[4] b) {
                c = Identity(on)
                b = Sin(a)
            }>
        }""")


@pytest.mark.parametrize(
    "line",
    [
        "compile net.onnx",
        "export net.onnx -o libnet.so",
        "run loop.onnx -i x.npy",
        "bench net.onnx --seconds 1000",
        "inspect net.onnx --seconds 1000",
        "tune net.onnx --budget 1000",
        "compress net.onnx --data images.npy -o small.tw",
        "tvm script.py",
    ],
    ids=lambda line: line.split()[0],
)
def test_an_interrupt_ends_a_command_quietly(tmp_path, line):
    net = Net()
    onnx.save(net.model(small_cnn(net, net.input([1, 3, 32, 32]))), tmp_path / "net.onnx")
    onnx.save(endless_loop(), tmp_path / "loop.onnx")
    np.save(tmp_path / "x.npy", net.random(4))
    np.save(tmp_path / "images.npy", net.random(64, 3, 32, 32))
    (tmp_path / "script.py").write_text("import tilewright as w; w.compile('loop.onnx')" + ONES)
    command, cache = [sys.executable, "-m", "tilewright", *line.split()], tmp_path / "cache"
    options = {"cwd": tmp_path, "env": {**os.environ, "TILEWRIGHT_CACHE": str(cache)}}
    with subprocess.Popen(command, stderr=subprocess.PIPE, process_group=0, **options) as process:
        while not list(cache.glob("*/*.kernel")) and process.poll() is None:
            time.sleep(0.01)
        # Long enough to be inside the loop.
        time.sleep(1 if line.startswith(("run", "tvm")) else 0)
        os.killpg(process.pid, signal.SIGINT)
        try:
            assert b"Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode in (1, 130) and not list(tmp_path.rglob("*.tmp"))


def test_an_interrupt_in_a_finalizer_is_not_lost(tmp_path):
    script = "import signal, time, weakref\nweakref.finalize(set(), signal.raise_signal, 2)\n"
    (tmp_path / "script.py").write_text(script + "time.sleep(60)")
    command = [sys.executable, "-m", "tilewright", "tvm", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, timeout=30)
    assert done.returncode in (1, 130) and b"Traceback" not in done.stderr


def compile_after(script, folder):
    """In a process of its own, with a cache in `folder`."""
    net = Net()
    onnx.save(net.model(net.Relu(net.input([4]))), folder / "net.onnx")
    script += f"\nimport tilewright; print(tilewright.compile('net.onnx'){ONES}.sum())"
    env = {**os.environ, "TILEWRIGHT_CACHE": str(folder)}
    return subprocess.run([sys.executable, "-c", script], cwd=folder, env=env, capture_output=True)


def test_a_kill_during_a_cache_write_does_no_harm(tmp_path):
    script = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)"
    assert compile_after(script, tmp_path).returncode == -signal.SIGKILL
    assert list(tmp_path.glob("kernels/*.tmp")) and not list(tmp_path.glob("kernels/*.kernel"))
    assert compile_after("", tmp_path).stdout == b"4.0\n"


def test_a_full_disk_leaves_no_cache_entry_and_stops_no_compile(tmp_path):
    assert compile_after(full_disk(100), tmp_path).stdout == b"4.0\n"
    assert not list(tmp_path.glob("kernels/*"))


def test_a_full_disk_stops_tuning_and_keeps_its_records(tmp_path):
    net, path = Net(), tmp_path / "tuning.db"
    onnx.save(
        net.model(net.MatMul(net.input([96, 256]), net.random(256, 256))), tmp_path / "m.onnx"
    )
    old = [Trial("other", "target", 1, str(k), None, 1, 1, None) for k in range(20)]
    with Database(path) as database:
        database.add_trials(old)
    script = full_disk(path.stat().st_size) + "from tilewright.cli import main; main()"
    command = [sys.executable, "-c", script, "tune", "m.onnx", "--database", path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith(f"tilewright: error: {path}: cannot")
    with Database(path) as database:
        assert database.trials("other") == old
