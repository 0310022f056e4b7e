"""Seeded points of every GPU space are sound, and compute what their definitions say."""

import random

import numpy as np
import pytest
from gpu_cases import CASES, built
from support import EFFORT, Net, assert_close, each_gpu

from tilewright import pipeline, tvm
from tilewright.graph.passes.optimize import optimize
from tilewright.loop.evaluate import evaluate
from tilewright.loop.grid_interpreter import interpret_on_grid
from tilewright.loop.interpreter import interpret
from tilewright.loop.stmt import MatrixStep, statements
from tilewright.schedule import Schedule, Trace
from tilewright.target import parse_target
from tilewright.tuning.measuring import Bench
from tilewright.tuning.tasks import Task, extract_tasks
from tilewright.tvm import autotvm, relay, te

CARD = "nvidia/geforce-rtx-3070"


def tasks_of(name, target, precision="float32"):
    net, y = built(name)
    graph = optimize(pipeline.read(net.model(y), [None] * 3, None)[0])
    return extract_tasks(graph, parse_target(target, 1, precision))[0]


def points(task, count):
    rng, found = random.Random(task.key), [task.default]
    while len(found) <= count:
        found += filter(None, [task.point(task.sample(rng, rng.uniform(0.3, 1)))])
    return found


def replayed(task, point):
    schedule = Schedule(task.function)
    schedule.replay(Trace.from_json(task.scheduled(point)[1].to_json()))
    return schedule.function


def has_matrix_steps(function):
    return any(isinstance(stmt, MatrixStep) for stmt in statements(function.body))


def assert_sound(task, count):
    rng, arrays = np.random.default_rng(0), []
    for x in task.function.inputs:
        is_byte = x.dtype.endswith("int8")
        values = rng.integers(0, 256, x.shape) if is_byte else rng.standard_normal(x.shape) * 0.3
        arrays.append(np.asarray(values).astype(x.dtype))
    known = dict(zip(task.function.inputs, arrays, strict=True))
    expected = [evaluate(output, known) for output in task.function.outputs]
    for point in points(task, count):
        function = replayed(task, point)
        is_rounded = task.target.precision == "fast" and has_matrix_steps(function)
        is_half = expected[0].dtype == "float16"
        results = interpret_on_grid(function, arrays, {}, task.target.gpu.most_shared_bytes)
        assert_close(results, expected, 2e-3 if is_rounded or is_half else 1e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("target", "precision"), [("opencl", "float32"), (CARD, "float32"), (CARD, "fast")]
)
def test_points_pass_the_checking_interpreter(name, target, precision):
    for task in tasks_of(name, target, precision):
        assert_sound(task, 2 * EFFORT)


def test_the_cases_reach_every_template_and_format():
    layers = [
        layer
        for name in CASES
        for task in tasks_of(name, CARD, "fast")
        for layer in task.default.layers
    ]
    names = "elementwise product thin_product windows reduce rows attention"
    assert {layer.template for layer in layers} == {f"gpu_{name}" for name in names.split()}
    formats = {x.parameters["format"] for x in layers if x.template == "gpu_product"}
    assert formats == {"tfloat32", "float16", "uint8"}


@pytest.mark.parametrize(("dtype", "total"), [("bfloat16", "float32"), ("int8", "int32")])
def test_products_of_other_formats(dtype, total):
    x, w = (relay.var(name, shape=(rows, 80), dtype=dtype) for name, rows in (("x", 33), ("w", 24)))
    y = relay.nn.dense(x, w, out_dtype=total)
    graph = optimize(pipeline.read(relay.Function([x, w], y), [None] * 3, None)[0])
    (task,) = extract_tasks(graph, parse_target(CARD))[0]
    assert task.default.layers[0].parameters["format"] == dtype
    assert has_matrix_steps(replayed(task, task.default))
    assert_sound(task, 3 * EFFORT)


def test_a_sum_with_no_template():
    a, b = te.placeholder((3, 10, 52), name="a"), te.placeholder((37, 52), name="b")
    k = te.reduce_axis((0, 52), name="k")
    c = te.compute((37, 3, 10), lambda j, n, i: te.sum(a[n, i, k] * b[j, k], axis=k), name="c")
    assert_sound(Task(te.create_prim_func([a, b, c]), parse_target(CARD)), 6 * EFFORT)


@each_gpu
@pytest.mark.parametrize(
    "name", ["product", "byte convolution", "depthwise", "attention", "softmax"]
)
def test_points_agree_on_a_device(gpu, name):
    for task in tasks_of(name, gpu):
        bench = Bench(task.target, 1, 0)
        race = bench.race(task)
        for point in points(task, EFFORT)[1:]:
            assert_close(race.answer(bench.build(task, point)), race.expected)


@each_gpu
def test_tuning_stores_trials_that_a_compile_reads(gpu, tmp_path):
    import tilewright as tw

    net, path = Net(), tmp_path / "tuning.db"
    proto, feed = net.model(CASES["product"](net)), net.feed()
    tuned = tw.tune(proto, target=gpu, budget=6, database=path)
    assert tuned.report.trials >= 2
    again = tw.compile(proto, target=gpu, database=path)
    assert again.program.files == tuned.program.files
    assert_close(again.run(feed).values(), tw.compile(proto).run(feed).values())


def test_autotvm_tasks_have_spaces_without_a_card():
    x, w = relay.var("x", shape=(64, 96)), relay.var("w", shape=(48, 96))
    tasks = autotvm.task.extract_from_program(
        relay.Function([x, w], relay.nn.dense(x, w)), {}, CARD
    )
    assert all(len(task.config_space) > 1000 and task.flop == 2 * 64 * 96 * 48 for task in tasks)
    if not tvm.cuda().exist:
        with pytest.raises(tvm.TVMError, match="cannot use the device cuda"):
            autotvm.tuner.XGBTuner(tasks[0]).tune(1)


@each_gpu
def test_autotvm_measures_on_a_device(gpu):
    x, w = relay.var("x", shape=(4, 96)), relay.var("w", shape=(48, 96))
    (task,) = autotvm.task.extract_from_program(
        relay.Function([x, w], relay.nn.dense(x, w)), {}, gpu
    )
    seen = []
    autotvm.tuner.RandomTuner(task).tune(3, callbacks=[lambda _, given, found: seen.extend(found)])
    assert [result.error_no for result in seen] == [0, 0, 0]


@pytest.mark.parametrize("target", ["opencl", CARD])
@pytest.mark.parametrize("length", [0, 1, 37])
def test_symbolic_sizes_are_sound(target, length):
    net = Net()
    x = net.LayerNormalization(net.MatMul(net.input(["n", 24]), net.random(24, 24)), net.random(24))
    scores = net.Softmax(net.MatMul(x, net.Transpose(x)))
    y = net.ReduceSum(net.MatMul(scores, net.Tanh(x)), [0])
    graph = optimize(pipeline.read(net.model(y), [None] * 3, None)[0])
    sizes = {graph.inputs[0].shape[0]: length}
    for task in extract_tasks(graph, parse_target(target, 1, "fast"))[0]:
        shapes = [[sizes.get(n, n) for n in x.shape] for x in task.function.inputs]
        arrays = [net.random(*shape, scale=0.3) for shape in shapes]
        expected = interpret(task.function, arrays, sizes)
        for point in points(task, EFFORT):
            assert_close(interpret_on_grid(replayed(task, point), arrays, sizes), expected, 2e-3)


@each_gpu
def test_meta_schedule_tunes_for_a_device(gpu, tmp_path):
    x, w = relay.var("x", shape=(20, 64)), Net().random(32, 64)
    function, data = relay.Function([x], relay.nn.dense(x, relay.const(w))), Net(1).random(20, 64)
    database = tvm.meta_schedule.database.MemoryDatabase()
    config = tvm.meta_schedule.ReplayTraceConfig(2, 2)
    lib = tvm.meta_schedule.tune_relay(function, gpu, config, str(tmp_path), database=database)
    assert len(database) == 3
    assert_close([lib.lib.model(data)], [data @ w.T])
