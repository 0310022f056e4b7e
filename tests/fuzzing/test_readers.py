"""Damaged files. Each is read, or refused with our own error."""

import copy
import json
import random
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import EFFORT, Net, assert_close, run_function

import tilewright as tw
from tilewright import tvm
from tilewright.bench import timing
from tilewright.kernels.default import default_schedule
from tilewright.runtime import saved
from tilewright.schedule import Schedule
from tilewright.schedule.trace import Trace
from tilewright.target import parse_target
from tilewright.tvm import relay, te

ODD = [None, True, -1, 0, 1, 3, 1.5, 10**6, 10**30, float("nan"), "", "x", [], [[]], [0], {}]


def changed_tree(document, rng):
    holder = [copy.deepcopy(document)]
    places, pending = [], [holder]
    while pending:
        part = pending.pop()
        keys = list(part) if isinstance(part, dict) else range(min(len(part), 12))
        places += [(part, key) for key in keys]
        pending += [part[key] for key in keys if isinstance(part[key], dict | list)]
    (part, key), (other, its_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.15 and part is not holder:
        del part[key]
    else:
        part[key] = copy.deepcopy(other[its_key] if rng.random() < 0.25 else rng.choice(ODD))
    return holder[0]


def changed_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice((1, 1, 1, 8))] = rng.choice((b"", b"\xff" * 8, rng.randbytes(1)))
    return bytes(data)


def assert_no_faults(read, cases):
    """It lists each place that raises an exception that is not ours."""
    faults = {}
    for case in cases:
        try:
            with suppress(tw.Error):
                read(case)
        except Exception as error:
            frame = pytest.ExceptionInfo.from_exception(error).traceback[-1]
            faults.setdefault(
                f"{Path(frame.path).name}:{frame.lineno + 1}", f"{error!r:.150} {case!s:.300}"
            )
    assert not faults, "\n".join(f"{k} {x}" for k, x in faults.items())


def test_graph_text():
    x, rng = relay.var("x", shape=(1, 4, 6, 6)), random.Random(0)
    y = relay.nn.conv2d(x, relay.const(np.ones((2, 4, 3, 3), "f")), padding=(1, 1))
    y = relay.nn.max_pool2d(relay.nn.relu(y), pool_size=(2, 2), strides=(2, 2))
    y = relay.concatenate([relay.split(y, 2, axis=1)[0], y * relay.const(2.0)], 1)
    y = relay.If(
        relay.const(True), relay.sum(relay.reshape(y, (-1, 9)), 1), relay.zeros((3,), "float32")
    )
    words = re.findall(
        r"[\w.%@]+|\s+|.", relay.transform.InferType()(tvm.IRModule.from_expr(y)).astext()
    )
    odd = ["-1", "0", "1.5f", "None", "[]", "()", '"x"', "?", "9" * 30, "(" * 3000, "True", ""]

    def text():
        changed = list(words)
        changed[rng.randrange(len(words))] = rng.choice(rng.choice((words, odd)))
        return "".join(changed)

    assert relay.parse("".join(words))["main"]
    assert_no_faults(relay.parse, (text() for _ in range(600 * EFFORT)))


def test_parameters():
    rng = random.Random(0)
    blob = relay.save_param_dict({"a": np.ones((2, 3), "f"), "b": np.arange(3, dtype="int8")})
    cases = (changed_bytes(blob, rng) for _ in range(2000 * EFFORT))
    assert_no_faults(relay.load_param_dict, cases)


def test_saved_models(tmp_path):
    net, rng, path = Net(), random.Random(0), tmp_path / "net.tw"
    (model := tw.compile(net.model(net.Add(net.input([5]), net.random(5))))).save(path)
    data, x = path.read_bytes(), net.random(5)

    def read(case):
        path.unlink()
        path.write_bytes(case)
        assert_close([tw.load(path)(x)], [model(x)])

    # Most of what is parsed lies at the two ends.
    cases = (changed_bytes(data[:150], rng) + data[150:] for _ in range(200 * EFFORT))
    assert_no_faults(read, cases)
    cases = (data[:-500] + changed_bytes(data[-500:], rng) for _ in range(800 * EFFORT))
    assert_no_faults(read, cases)


def test_the_description_in_a_saved_model(tmp_path, monkeypatch):
    """Under a right checksum. It is only opened: code that runs is trusted."""
    net, rng, path = Net(), random.Random(0), tmp_path / "net.tw"
    model = tw.compile(net.model(net.Gather(net.input(["n", 5]), net.input([2], "int64"))))
    members = saved._members(model.program)
    good = json.loads(members["model.json"])
    monkeypatch.setattr(saved, "_members", lambda _: members)

    def read(text):
        members["model.json"] = text
        saved.write(model.program, path, durable=False)
        repr(tw.load(path, 1))

    cases = (json.dumps(changed_tree(good, rng)) for _ in range(1000 * EFFORT))
    assert_no_faults(read, [*cases, "[" * 100_000])


@pytest.mark.parametrize("by_hand", [True, False])
def test_traces(by_hand):
    """One that is accepted must also give the right answer."""
    a, b, k = (
        te.placeholder((12, 20), name="a"),
        te.placeholder((20, 24), name="b"),
        te.reduce_axis((0, 20)),
    )
    product = te.compute((12, 24), lambda i, j: te.sum(a[i, k] * b[k, j], k), name="product")
    function, rng, net = te.create_prim_func([a, b, product]), random.Random(0), Net()
    x, y = net.random(12, 20), net.random(20, 24)
    schedule = Schedule(function) if by_hand else default_schedule(function, parse_target("cpu", 2))
    if by_hand:
        i, j, depth = schedule.get_loops("product")
        outer, inner = schedule.split(j, schedule.sample_perfect_tile(j, 2, decision=[3, 8]))
        schedule.reorder(outer, depth, inner)
        schedule.vectorize(inner)
        schedule.parallel(schedule.fuse(i, outer))

    def read(text):
        (fresh := Schedule(function)).replay(Trace.from_json(text))
        assert_close(run_function(fresh.function, [x, y]), [x @ y])

    read(good := schedule.trace.to_json())
    cases = (json.dumps(changed_tree(json.loads(good), rng)) for _ in range(200 * EFFORT))
    assert_no_faults(read, [*cases, "[" * 100_000])


def test_plans(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "interleaved", lambda runners, _: dict.fromkeys(runners, 1.0))
    net, rng, path = Net(), random.Random(0), tmp_path / "plan.json"
    hidden = net.Relu(net.MatMul(net.input([4, 16]), net.random(16, 32)))
    proto, feeds = net.model(net.MatMul(hidden, net.random(32, 8))), [net.feed(), net.feed()]
    options = {"plan": path, "prune": 0.5, "max_error": None}
    tw.compress(proto, feeds, **options)
    good = json.loads(path.read_text())

    def read(text):
        path.write_text(text)
        tw.compress(proto, feeds, **options)

    cases = (json.dumps(changed_tree(good, rng)) for _ in range(60 * EFFORT))
    assert_no_faults(read, [*cases, "[" * 100_000])
