"""The tuner and its database, through failures."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import onnx
import pytest
from support import Net, assert_close, python, reference, small_transformer

import tilewright as tw
from tilewright import pipeline
from tilewright.database import Choice, Database, Trial
from tilewright.graph.passes.optimize import optimize
from tilewright.program.records import model_key, target_key
from tilewright.target import parse_target
from tilewright.tuning import judging, measuring, workers
from tilewright.tuning.search import Effort, Search, search_alone
from tilewright.tuning.tasks import extract_tasks

TARGET = parse_target("cpu", 2)
SLOW = {"0.tile": [1, 1], "0.algorithm": "plain 0"}


@pytest.fixture
def linear(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    weights = net.random(256, 256)
    onnx.save(net.model(net.Relu(net.MatMul(net.input([96, 256]), weights))), "linear.onnx")
    x = net.feed()["x0"]
    return x, np.maximum(x @ weights, 0)


def opened():
    graph = pipeline.read("linear.onnx", [None] * 3, None)[0]
    (task,), program = extract_tasks(optimize(graph), TARGET)
    return graph, task, program


def trace_of(task, decisions):
    task.knobs["0.tile"].append([1, 1])
    return task.scheduled(task.point(decisions))[1].to_json()


def trials(path):
    with Database(path) as database:
        return database.trials()


def test_tuning_gives_a_right_model_and_reports_as_it_goes(linear):
    reports = []
    model = tw.tune("linear.onnx", budget=4, database="t.db", threads=2, progress=reports.append)
    assert_close([model(linear[0])], [linear[1]])
    assert [x.trials for x in reports] == list(range(1, len(trials("t.db")) + 1))
    again = tw.compile("linear.onnx", database="t.db", threads=2)
    assert again.program.kernels.code == model.program.kernels.code


def test_a_rerun_tries_only_new_schedules(linear):
    for _ in range(2):
        with Database("t.db") as database:
            search_alone(opened()[1], 2, database, Effort("evolution", trials_each=4))
    assert len({trial.trace for trial in trials("t.db")}) == 8


def test_candidates_race_the_leader_once_it_is_far_ahead(linear):
    rivals, ratios = [], iter([0.5, 2, 2, 2, 1.1, 0.8, 2, 2])

    class Scripted:
        width = 1

        def run(self, batches, deadline):
            for job in batches[0]:
                rivals.append(job.rival)
                yield job, measuring.Result("{}", 1, next(ratios))

    task = opened()[1]
    with Database(None) as database:
        search = Search([task], database, "random")
        search.run(Scripted(), trials_each=8)
    history = search.histories[task]
    assert rivals == [task.default] * 4 + [history.measured[0][1]] * 4
    assert history.best is history.trials[5] and history.ratio == 0.4


def test_a_symbolic_model_is_right_at_other_sizes_after_tuning():
    net = Net()
    proto = net.model(small_transformer(net, net.input(["batch", "tokens"], "int64")))
    reports = []
    model = tw.tune(proto, budget=8, threads=2, progress=reports.append)
    feed = net.feed(batch=3, tokens=7)
    assert_close(model.run(feed).values(), reference(proto, feed))
    assert model.report.trials == len(reports) and model.report.tasks


def test_products_of_bytes_are_tuned_too():
    net = Net()
    weights = net.rng.integers(-128, 128, (32, 16, 3, 3), "int8")
    proto = net.model(net.ConvInteger(net.input([1, 16, 14, 14], "uint8"), weights, pads=[1] * 4))
    tasks, _ = extract_tasks(optimize(pipeline.read(proto, [None] * 3, None)[0]), TARGET)
    with Database(None) as database:
        search_alone(tasks[0], 2, database, Effort("random", trials_each=8))
        assert [trial.failure for trial in database.trials()] == [None] * 8


def choose(trace, threads=2, workload=None):
    graph, task, _ = opened()
    setting, model = (target_key(TARGET), threads), model_key(graph)
    with Database("t.db") as database:
        choice = Choice(workload or task.key, *setting, model, task.name, trace, 0.5)
        database.choose(model, *setting, [choice])


def test_the_chosen_trace_is_what_gets_compiled(linear):
    choose(trace_of(opened()[1], SLOW))
    default, tuned = (tw.compile("linear.onnx", threads=2, database=x) for x in (None, "t.db"))
    assert "@" in tuned.program.manifest.steps[0].kernel
    assert len(tuned.program.kernels.code) < len(default.program.kernels.code)
    assert_close([tuned(linear[0])], [linear[1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace": '{"version": 1, "steps": [["parallel", "gone"]]}'}, "no longer applies"),
        ({"trace": '{"version": 9, "steps": []}'}, "needs a newer Tilewright"),
        ({"trace": None, "threads": 7}, "only for .* with 7 thread"),
        ({"trace": "{}", "workload": "older"}, "fit no kernel now"),
    ],
)
def test_a_record_that_does_not_apply_is_reported(linear, options, message):
    choose(**options)
    with pytest.warns(tw.TuningWarning, match=message):
        model = tw.compile("linear.onnx", threads=2, database="t.db")
    assert_close([model(linear[0])], [linear[1]])


def test_the_whole_model_decides(linear):
    graph, task, program = opened()
    slow = {task.key: trace_of(task, SLOW)}
    verdict = judging.judge(optimize(graph), TARGET, tw.Model(program, 1), slow, 0.2)
    assert verdict.program is program and not verdict.traces


@pytest.mark.parametrize("stage", ["build", "measure"])
@pytest.mark.parametrize(("fault", "message"), [("crash", "crashed"), ("hang", "took over")])
def test_a_crash_or_hang_costs_one_trial(linear, monkeypatch, stage, fault, message):
    usual = getattr(measuring.Bench, stage)

    def faulty(*args):
        try:
            os.mkdir("failed")
        except FileExistsError:
            return usual(*args)
        return os.kill(os.getpid(), signal.SIGKILL) if fault == "crash" else time.sleep(600)

    monkeypatch.setattr(measuring.Bench, stage, faulty)
    monkeypatch.setattr(workers, "TRIAL_SECONDS", 6)
    with Database(None) as database:
        search_alone(opened()[1], 2, database, Effort("random", trials_each=5))
        failures = [trial.failure for trial in database.trials()]
    assert len(failures) == 5 and [message in x for x in failures if x] == [True]


def test_a_fast_schedule_with_a_wrong_result_is_refused(linear):
    task, bench = opened()[1], measuring.Bench(TARGET, 1, 0)
    built = bench.build(task, task.default)
    built.run = lambda: None
    assert (
        "result is off" in bench.measure(task, built, bench.build_rival(task, task.default)).failure
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_being_stopped_loses_no_finished_trial_and_leaves_no_worker(linear, number):
    script = """if True:
        import tilewright as tw
        tw.tune("linear.onnx", budget=200, database="t.db", progress=lambda r: print(r.trials))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-u", "-c", script], **pipes) as process:
        finished = [int(process.stdout.readline()) for _ in range(3)][-1]
        process.send_signal(number)
        process.stdout.read()  # ends only when the workers have gone too
    assert len(trials("t.db")) >= finished


def test_several_processes_write_at_once(tmp_path):
    script = """if True:
        import os, sys
        from tilewright.database import Database, Trial
        os.fork(), os.fork()
        with Database(sys.argv[1]) as database:
            for n in range(20):
                database.add_trials([Trial(str(os.getpid()), "t", 1, str(n), None, 1, 1, None)])
    """
    python(script, tmp_path / "t.db")
    assert len(trials(tmp_path / "t.db")) == 80


def test_commands(linear):
    def tilewright(line):
        command = [sys.executable, "-m", "tilewright", *line.split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "linear.tuning.db" in tilewright("tune linear.onnx --budget 3 -o tuned.tw")
    assert_close([tw.load("tuned.tw")(linear[0])], [linear[1]])
    for name, ratio in (("a.db", 0.7), ("b.db", 0.9)):
        with Database(name) as database:
            database.add_trials([Trial(name, "t", 1, "{}", None, 1, ratio, None)])
            database.choose("m", "t", 1, [Choice("w", "t", 1, "m", "kernel", "{}", ratio)])
    tilewright("merge both.db a.db b.db a.db")
    records = map(json.loads, tilewright("records both.db").splitlines())
    assert [(x["kind"], x["ratio"]) for x in records] == [
        ("trial", 0.7),
        ("trial", 0.9),
        ("choice", 0.7),
    ]


def test_bad_arguments_and_files_are_refused_and_left_alone(linear):
    with closing(sqlite3.connect("other.db")) as other:
        other.execute("CREATE TABLE notes (text)")
    with Database("newer.db"), closing(sqlite3.connect("newer.db")) as newer:
        newer.execute("PRAGMA user_version = 2")
    before = {name: os.stat(name) for name in os.listdir()}
    for options, message in [
        ({"budget": 0}, "positive number"),
        ({"budget": "60"}, "positive number"),
        ({"search": "grid"}, "search must be"),
        ({"database": "linear.onnx"}, "cannot use it as a tuning database"),
        ({"database": "other.db"}, "not a tuning database"),
        ({"database": "newer.db"}, "needs a newer Tilewright"),
        ({"database": "nowhere/t.db"}, "cannot use it"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.tune("linear.onnx", **options)
    with pytest.raises(tw.Error, match="no such tuning database"):
        tw.compile("linear.onnx", database="absent.db")
    assert {name: os.stat(name).st_mtime_ns for name in os.listdir()} == {
        name: status.st_mtime_ns for name, status in before.items()
    }
