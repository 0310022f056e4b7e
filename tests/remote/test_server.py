"""Real servers, on loopback."""

import hashlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import Net, assert_close, need_device, need_module, reference, small_cnn
from tilewright.tvm.contrib import graph_executor

import tilewright as tw
from tilewright import tvm
from tilewright.remote import tokens
from tilewright.tvm import relay, rpc

need_module("grpc")
TOKEN = "a token for one test"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """Where the workers keep their files."""
    (folder := tmp_path / "workers").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv(tokens.VARIABLE, raising=False)
    return folder


@pytest.fixture
def server(folders):
    with rpc.Server(port=0) as server:
        yield server


@pytest.fixture
def remote(server):
    with rpc.connect(server.host, server.port) as remote:
        yield remote


@pytest.fixture
def saved(tmp_path):
    net = Net()
    proto = net.model(small_cnn(net, net.input(["n", 3, 20, 20])))
    tw.compile(proto).save(path := tmp_path / "net.tw")
    return net, proto, path


def workers_in(folder):
    found = subprocess.run(["grep", "-las", str(folder), *_commands()], capture_output=True)
    return found.stdout.split()


def _commands():
    return [f"/proc/{name}/cmdline" for name in os.listdir("/proc") if name.isdecimal()]


def assert_all_is_freed(folders):
    deadline = time.monotonic() + 20
    while (left := [*folders.iterdir(), *workers_in(folders)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left


def dense_library(path, target="llvm"):
    x, w = relay.var("data", shape=(2, 64)), np.random.default_rng(0).random((8, 64), np.float32)
    lib = relay.build(tvm.IRModule.from_expr(relay.nn.dense(x, relay.const(w))), target)
    lib.export_library(path)
    return lib, w


@pytest.mark.parametrize("kind", ["cpu", "opencl", "cuda"])
def test_tvms_flow(remote, tmp_path, kind):
    need_device(kind)
    lib, w = dense_library(tmp_path / "library.so", kind)
    remote.upload(tmp_path / "library.so")
    module, device = remote.load_module("library.so"), remote.device(kind)
    x = np.random.default_rng(1).random((2, 64), np.float32)
    for executor in (
        graph_executor.create(lib.get_graph_json(), module, device),
        graph_executor.GraphModule(module["default"](device)),
    ):
        data = tvm.nd.array(x, device=device)
        times = executor.benchmark(device, data=data, repeat=2, number=1, end_to_end=True)
        assert times.mean > 0 and len(times.results) == 2
        executor.run(data=x * 2)
        assert executor.get_output(0).device == device
        assert_close([executor.get_output(0).numpy()], [x * 2 @ w.T])
        assert_close([executor.get_output(0, tvm.nd.empty((2, 8))).numpy()], [x * 2 @ w.T])
        assert executor.benchmark(device, repeat=3, number=2).min > 0


def test_a_kernel_writes_only_remote_arrays(remote, tmp_path):
    a = tvm.te.placeholder((5,), name="a")
    b = tvm.te.compute((5,), lambda i: a[i] + 1, name="b")
    tvm.build(tvm.te.create_prim_func([a, b]), target="llvm").export_library(tmp_path / "k.so")
    remote.upload(tmp_path / "k.so")
    kernel, device = remote.load_module("k.so"), remote.cpu()
    x, y = tvm.nd.array(np.arange(5, dtype="f"), device), tvm.nd.empty((5,), "float32", device)
    kernel(x, y)
    assert y.numpy().tolist() == [1, 2, 3, 4, 5]
    assert kernel.time_evaluator(kernel.entry_name, device, number=2)(x, y).mean > 0
    with pytest.raises(tw.Error, match="needs arrays on"):
        kernel(x, tvm.nd.empty((5,)))


def test_a_large_upload(remote, folders, tmp_path):
    block, digest = np.random.default_rng(0).bytes(1_000_003), hashlib.sha256()
    with (tmp_path / "large").open("wb") as file:
        for _ in range(525):
            file.write(block), digest.update(block)
    remote.upload(tmp_path / "large")
    (tmp_path / "large").unlink()
    with next(folders.glob("*/large")).open("rb") as file:
        assert hashlib.file_digest(file, "sha256").digest() == digest.digest()
    assert workers_in(folders)
    remote.close()
    assert_all_is_freed(folders)


def test_the_token(server, folders, monkeypatch):
    path = tokens.token_path(server.host, server.port)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(tw.Error, match="token is wrong"):
        rpc.connect(server.host, server.port, token=TOKEN)
    with monkeypatch.context() as patch, pytest.raises(tw.Error, match="needs a token"):
        patch.setenv("XDG_STATE_HOME", str(folders / "nothing"))
        rpc.connect(server.host, server.port)
    assert not list(folders.iterdir())
    server.terminate()
    assert not path.exists()


def test_uploads_stay_in_their_folder_and_under_the_limit(folders):
    with rpc.Server(port=0, max_upload_mb=2) as server:
        remote = rpc.connect(server.host, server.port)
        for name in ["../x", "..", "a/../../x", str(folders / "x"), "", "a\0", "x" * 999]:
            for call in (lambda x: remote.upload(b"1", x), remote.download, remote.load_module):
                with pytest.raises(tw.Error, match="not a plain file name"):
                    call(name)
        assert [list(folder.iterdir()) for folder in folders.iterdir()] == [[]]
        remote.upload(bytes(3 << 19), "first")
        with pytest.raises(tw.Error, match="limit of 2 MB"):
            remote.upload(bytes(3 << 19), "second")
        assert remote.download("first") == bytes(3 << 19)
        with pytest.raises(tw.Error, match="limit"):
            tvm.nd.array(np.zeros(1 << 20), remote.cpu())


def test_a_crash_ends_only_its_own_connection(server, remote, saved, folders):
    net, proto, path = saved
    program = tw.load(path).program
    # Zeros are a write to a wild address, or else no instruction at all.
    zeros = replace(program.kernels, code=bytes(len(program.kernels.code)))
    tw.Model(replace(program, kernels=zeros)).save(path.with_name("bad.tw"))
    with rpc.connect(server.host, server.port) as other:
        other.upload(path.with_name("bad.tw"))
        with pytest.raises(tw.Error, match="killed by SIG"):
            other.load("bad.tw").run(net.feed(n=1))
    remote.upload(path)
    feed = net.feed(n=2)
    assert_close([remote.load("net.tw")(feed["x0"])], reference(proto, feed))
    remote.close()
    assert_all_is_freed(folders)


def test_a_server_that_is_killed_in_a_call(server, remote, folders, tmp_path):
    dense_library(tmp_path / "net.tw")
    remote.upload(tmp_path / "net.tw")
    executor = graph_executor.GraphModule(remote.load_module("net.tw")["default"](remote.cpu()))
    threading.Timer(0.5, server.process.kill).start()
    with pytest.raises(tw.Error, match="cannot be reached"):
        executor.benchmark(remote.cpu(), number=10**9)
    assert_all_is_freed(folders)


def test_eight_clients_at_once(server, saved, folders):
    net, proto, path = saved
    feeds, together = [net.feed(n=n) for n in range(1, 9)], threading.Barrier(8, timeout=120)

    def client(feed):
        with tw.connect(f"{server.host}:{server.port}") as remote:
            remote.upload(path)
            remote.upload(feed["x0"].tobytes(), "own")
            model = remote.load("net.tw", threads=1)
            together.wait()
            assert remote.download("own") == feed["x0"].tobytes()
            return [model(feed["x0"]) for _ in range(5)][-1]

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(client, feeds))
    assert_close(results, [reference(proto, feed)[0] for feed in feeds])
    assert_all_is_freed(folders)


def test_other_addresses_need_tls_and_a_token():
    from tilewright.remote.server import Settings

    for given in [{}, {"token": TOKEN}, {"certificate": "c", "key": "k"}]:
        with pytest.raises(tw.Error, match="needs a TLS"):
            Settings("0.0.0.0", **given)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_command_with_tls(tmp_path):
    for name in ("own", "other"):
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext"
        make += f" subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    options = "--port 0 --token-file token --tls-certificate own.pem --tls-key own.key".split()
    command = [sys.executable, "-m", "tilewright", "serve", *options]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            with tw.connect(address, token=TOKEN, tls_authority=tmp_path / "own.pem") as remote:
                remote.upload(b"secret", "x")
                assert remote.download("x") == b"secret"
            for authority in (None, tmp_path / "other.pem"):
                with pytest.raises(tw.Error, match="cannot be reached"):
                    tw.connect(address, token=TOKEN, tls_authority=authority)
        finally:
            process.send_signal(signal.SIGINT)
