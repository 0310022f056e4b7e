"""A real Dask scheduler and workers, on loopback."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict

import pytest
from support import Net, assert_close, need_module, reference, small_cnn, small_transformer

import tilewright as tw
from tilewright import pipeline
from tilewright.database import Database
from tilewright.graph.passes.optimize import optimize
from tilewright.loop import transport
from tilewright.remote.server import Server
from tilewright.target import Target, parse_target
from tilewright.tuning.tasks import Task, extract_tasks

distributed = need_module("distributed")


@pytest.fixture
def cluster(tmp_path):
    """Gives the scheduler's address, and a function that starts a worker."""
    processes, quiet = [], ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

    def start(role, *args, **variables):
        command = [sys.executable, "-m", "dask", role, "--host", "127.0.0.1", *quiet, *args]
        environment = {**os.environ, "TMPDIR": str(tmp_path), **variables}
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
        return processes[-1]

    def worker(**variables):
        process = start("worker", address, "--nthreads", "1", "--no-nanny", **variables)
        with distributed.Client(address) as client:
            client.wait_for_workers(len(processes) - 1, 60)
        return process

    try:
        scheduler, file = start("scheduler", "--port", "0", "--scheduler-file", "s"), tmp_path / "s"
        while not (file.exists() and file.read_text().rstrip().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        address = json.loads(file.read_text())["address"]
        yield address, worker
    finally:
        for process in processes:
            process.kill(), process.wait()


def tuned(address, path, budget, progress=None):
    net = Net()
    proto, feed = net.model(net.MatMul(net.input([96, 256]), net.random(256, 256))), net.feed()
    options = {"database": path, "threads": 1, "cluster": address, "progress": progress}
    model = tw.tune(proto, budget=budget, **options)
    assert_close([model(feed["x0"])], reference(proto, feed))
    return stored(path)


def stored(path):
    with Database(path) as database:
        return database.trials()


def test_tuning_outlives_the_worker_that_measures(cluster, tmp_path):
    address, worker = cluster
    workers, before = {x.pid: x for x in (worker(), worker())}, []
    with distributed.Client(address) as client:
        measuring = workers[max(client.run(os.getpid).items())[1]]

    def kill_once(report):
        if not before and len(trials := stored(tmp_path / "t.db")) >= 3:
            before.extend(trials)
            measuring.kill()

    trials = tuned(address, tmp_path / "t.db", 20, kill_once)
    assert before and all(trial in trials for trial in before)
    assert len(trials) > len(before) + 3 and not [x.failure for x in trials if x.failure]


def test_a_worker_measures_on_a_remote_device(cluster, tmp_path, monkeypatch):
    need_module("grpc")
    address, worker = cluster
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with Server(port=0) as server:
        worker(TILEWRIGHT_MEASURE_ON=f"{server.host}:{server.port}")
        trials = tuned(address, tmp_path / "t.db", 10)
    assert trials and not [x.failure for x in trials if x.failure]
    with pytest.raises(tw.Error, match=r"no worker that can measure.*cannot be reached"):
        tuned(address, tmp_path / "t.db", 10)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:port", "ftp://127.0.0.1:1", 8786])
def test_a_bad_address_is_named(address, tmp_path):
    with pytest.raises(tw.Error, match="cannot reach the Dask scheduler"):
        tuned(address, tmp_path / "t.db", 1)


@pytest.mark.parametrize("text", ["cpu", "llvm -mcpu=znver5", "aarch64", "cuda -arch=sm_86"])
def test_a_target_survives_json(text):
    target = parse_target(text, 3)
    assert Target.from_fields(json.loads(json.dumps(asdict(target)))) == target


def test_a_kernel_arrives_with_the_same_schedule():
    net = Net()
    image, ids = net.input(["n", 3, 33, 33]), net.input([2, 9], "int64")
    proto = net.model(small_cnn(net, image), small_transformer(net, ids))
    graph, target = pipeline.read(proto, [None] * 3, None)[0], parse_target("cpu", 2)
    tasks = extract_tasks(optimize(graph), target)[0]
    assert len(tasks) > 5
    for task in tasks:
        twin = Task(transport.loads(transport.dumps(task.function)), target)
        assert twin.knobs == task.knobs
        assert len({x.scheduled(x.default)[1].to_json() for x in (task, twin)}) == 1
