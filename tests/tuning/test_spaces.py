"""Every point of a space computes what the default does."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import EFFORT, Net, assert_close, run_function, small_cnn, small_transformer

from tilewright import pipeline
from tilewright.graph.passes.optimize import optimize
from tilewright.schedule import Schedule, Trace
from tilewright.target import INSTRUCTION_SETS, parse_target
from tilewright.tuning.learned import Corrector
from tilewright.tuning.tasks import Task, extract_tasks
from tilewright.tvm import te


def tasks_of(net, y):
    graph = optimize(pipeline.read(net.model(y), [None] * 3, None)[0])
    return extract_tasks(graph, parse_target("cpu", 2))[0]


def points(task, count):
    rng, found = random.Random(0), []
    while len(found) < count:
        found += filter(None, [task.point(task.sample(rng, rng.uniform(0.3, 1)))])
    return found


def run(task, point, arrays):
    schedule = Schedule(task.function)
    schedule.replay(Trace.from_json(task.scheduled(point)[1].to_json()))
    return run_function(schedule.function, arrays)


@pytest.mark.parametrize("layers", [small_cnn, small_transformer])
def test_random_points_of_a_model(layers):
    net = Net()
    x = net.input([1, 3, 40, 40]) if layers is small_cnn else net.input([2, 19], "int64")
    tasks = tasks_of(net, layers(net, x))
    assert len(tasks) >= 4
    for task in tasks:
        arrays = [net.random(*x.shape, scale=0.3).astype(x.dtype) for x in task.function.inputs]
        expected = run(task, task.default, arrays)
        for point in points(task, 2 * EFFORT):
            assert_close(run(task, point, arrays), expected)


def test_equal_layers_are_one_task():
    net = Net()
    x = net.input([8, 64])
    for _ in range(3):
        x = net.Relu(net.MatMul(x, net.random(64, 64)))
    assert [task.weight for task in tasks_of(net, net.MatMul(x, net.random(64, 5)))] == [3, 1]


@pytest.mark.parametrize("has_epilogue", [False, True])
def test_a_sum_with_no_template_gets_a_space(has_epilogue):
    a, b = te.placeholder((3, 10, 12), name="a"), te.placeholder((37, 12), name="b")
    k = te.reduce_axis((0, 12), name="k")
    c = te.compute((37, 3, 10), lambda j, n, i: te.sum(a[n, i, k] * b[j, k], axis=k), name="c")
    d = te.compute(c.shape, lambda j, n, i: c[j, n, i] * 2.0, name="d") if has_epilogue else c
    task, net = Task(te.create_prim_func([a, b, d]), parse_target("cpu", 2)), Net()
    arrays = [net.random(3, 10, 12), net.random(37, 12)]
    expected = np.einsum("nik,jk->jni", *arrays) * np.float32(1 + has_epilogue)
    for point in points(task, 6 * EFFORT):
        assert_close(run(task, point, arrays), [expected])


def test_the_learned_model_finds_what_the_analytic_one_lacks():
    pytest.importorskip("lightgbm")
    net = Net()
    (task,) = tasks_of(net, net.MatMul(net.input([64, 128]), net.random(128, 256)))
    drawn = [replace(point, cycles=task.default.cycles) for point in points(task, 120)]
    truth = [1.0 if point.features["prefetch"] else 1.5 for point in drawn]
    corrector = Corrector()
    corrector.learn([(task, *pair) for pair in zip(truth[:80], drawn, strict=False)])
    np.testing.assert_allclose(np.exp(corrector.predict(task, drawn[80:])), truth[80:], rtol=0.1)


@pytest.mark.parametrize("target", INSTRUCTION_SETS)
@pytest.mark.parametrize("channels", [8, 24, 72, 200])
def test_every_instruction_sets_default_is_in_its_space(target, channels):
    net = Net()
    x = net.Conv(net.input([1, 4, 10, 10]), net.random(channels, 4, 1, 1))
    outputs = net.GlobalAveragePool(x), net.MaxPool(x, kernel_shape=[3, 3])
    graph = optimize(pipeline.read(net.model(*outputs), [None] * 3, None)[0])
    tasks = extract_tasks(graph, parse_target(target, 2))[0]
    assert tasks and all(task.point({}).signature == task.default.signature for task in tasks)
