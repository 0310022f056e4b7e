"""TVM's tuning interfaces really decide what is compiled."""

import json

import numpy as np
import pytest
from support import assert_close

import tilewright as tw
from tilewright import tvm
from tilewright.tvm import autotvm, relay, te
from tilewright.tvm import meta_schedule as ms

RNG = np.random.default_rng(0)
X = RNG.standard_normal((1, 16, 12, 12), "float32")
PARAMS = {
    "w": RNG.standard_normal((32, 16, 3, 3), "float32"),
    "d": RNG.standard_normal((10, 3200), "float32"),
}


def network():
    x, w, d = (relay.var(name, shape=a.shape) for name, a in {"x": X, **PARAMS}.items())
    y = relay.nn.dense(relay.nn.batch_flatten(relay.nn.relu(relay.nn.conv2d(x, w))), d)
    return tvm.IRModule.from_expr(relay.Function([x, w, d], y))


def build():
    with tvm.transform.PassContext(opt_level=3):
        return relay.build(network(), "llvm", params=PARAMS)


def answer(factory):
    executor = tvm.contrib.graph_executor.GraphModule(factory["default"](tvm.cpu()))
    executor.run(x=X)
    return [executor.get_output(0).numpy()]


def code(factory):
    return factory.lib.model.program.kernels.code


def test_the_best_record_is_what_gets_compiled(tmp_path):
    database, default = ms.database.MemoryDatabase(), build()
    config = ms.ReplayTraceConfig(num_trials_per_iter=2, num_trials_total=2)
    tuned = ms.tune_relay(network(), "llvm", config, tmp_path, params=PARAMS, database=database)
    assert_close(answer(tuned), answer(default))
    assert len(database) == 6
    codes = []
    for best in database.records[:3]:
        for record in database.records:
            record.run_secs = [1.0 if record is best else 2.0]
        with ms.ApplyHistoryBest(database):
            built = build()
        assert_close(answer(built), answer(default))
        codes.append(code(built))
    assert codes[0] == code(default) and len(set(codes)) == 3
    with ms.ApplyHistoryBest(tmp_path):
        assert code(build()) == code(tuned)


def test_a_kernel_with_no_template(tmp_path):
    a, b = te.placeholder((48, 64), name="a"), te.placeholder((64, 96), name="b")
    k = te.reduce_axis((0, 64), name="k")
    c = te.compute((48, 96), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    config = ms.EvolutionarySearchConfig(num_trials_total=4)
    schedule = ms.tune_tir(te.create_prim_func([a, b, c]), "llvm", config, tmp_path)
    x, y, z = (RNG.standard_normal(tensor.shape, "float32") for tensor in (a, b, c))
    tvm.build(schedule.mod)(x, y, z)
    assert_close([z], [x @ y])


def test_autotvm_logs_reach_the_fused_kernels(tmp_path):
    log, best = tmp_path / "tuning.log", tmp_path / "best.log"
    tasks = autotvm.task.extract_from_program(network(), PARAMS, "llvm")
    assert [task.name for task in tasks] == [
        "conv2d_NCHWc.x86",
        "dense_nopack.x86",
        "dense_pack.x86",
    ]
    option = autotvm.measure_option(autotvm.LocalBuilder(), autotvm.LocalRunner(number=1))
    for task in tasks:
        assert len(task.config_space) > 100
        tuner = autotvm.tuner.RandomTuner(task)
        tuner.tune(2, option, callbacks=[autotvm.callback.log_to_file(log)])
        assert tuner.best_flops > 0
    entries = [json.loads(line) | {"ratio": 0.5} for line in log.read_text().splitlines()]
    log.write_text("".join(json.dumps(entry) + "\r\n" for entry in entries) + '{"cut sho')
    with pytest.warns(tw.TuningWarning, match="line 7"):
        autotvm.record.pick_best(log, best)
    assert len(best.read_text().splitlines()) == 3
    with autotvm.apply_history_best(best):
        tuned = build()
    assert (
        len({step.kernel for step in tuned.lib.model.program.manifest.steps if "@" in step.kernel})
        == 2
    )
    assert_close(answer(tuned), answer(build()))
