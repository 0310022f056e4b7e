"""MSC's manager: its report, its files and its errors."""

import json

import numpy as np
import pytest
from support import need_module
from tilewright.tvm.contrib.msc.core.utils import dict_equal, msc_dir
from tilewright.tvm.contrib.msc.pipeline import MSCManager

import tilewright as tw
from tilewright.tvm import relay

CHECKED = {"profile": {"check": {"atol": 1e-3, "rtol": 1e-3}, "benchmark": {"repeat": 2}}}
PRUNER = [{"methods": {"weights": {"method_name": "per_channel", "density": 0.8}}}]
COMPARED = {"method_name": "save_compared", "compare_to": {"compile": ["optimize"]}}
TRACKER = [{"methods": {"output": COMPARED}, "op_types": ["nn.relu"]}]


def function(seed=0):
    rng, x = np.random.default_rng(seed), relay.var("x", shape=(1, 3, 8, 8))

    def weights(*shape):
        return relay.const(rng.standard_normal(shape).astype("float32"))

    y = relay.nn.batch_norm(relay.nn.conv2d(x, weights(64, 3, 3, 3)), *[abs_(weights(64))] * 4)[0]
    y = relay.nn.bias_add(relay.nn.conv2d(relay.nn.relu(y), weights(5, 64, 1, 1)), weights(5))
    return relay.Function([x], y)


def abs_(constant):
    return relay.const(np.abs(constant.array))


def config(folder, **tools):
    return {
        "workspace": folder,
        "model_type": "tvm",
        "inputs": [["image", [1, 3, 8, 8], "float32"]],
        "outputs": ["scores"],
        "tools": [
            {"tool_type": kind, "tool_config": {"plan_file": f"{kind}.json", "strategys": x}}
            for kind, x in tools.items()
        ],
        **dict.fromkeys(("baseline", "optimize"), CHECKED),
        "compile": CHECKED | {"run_config": {"threads": 1, "precision": "fast"}},
    }


def test_the_tools_run_and_report(tmp_path):
    manager = MSCManager(function(), config(tmp_path, pruner=PRUNER, quantizer=[], tracker=TRACKER))
    report = manager.run_pipe()
    assert report["success"], report["err_info"]
    assert json.loads((tmp_path / "report.json").read_text()) == report
    info = report["info"]
    assert info["baseline"]["profile"]["accuracy"] == "5/5"
    assert info["compile"]["profile"]["accuracy"] == "0/5"
    assert info["optimize"]["error_against_baseline"] > 0.01
    assert info["compile"]["error_against_optimize"] == 0
    assert list(info["compile.track"]) == ["optimize"] and "optimize.track" not in info
    first, second = json.loads((tmp_path / "pruner.json").read_text())["tools"]["prune"][
        "plan"
    ].values()
    assert len(first["out_indices"]) == 56 and first["out_indices"] == second["in_indices"]
    runtime = manager.get_runtime()
    assert runtime.run([np.ones((1, 3, 8, 8), "float32")])["scores"].shape == (1, 5, 6, 6)
    once = dict.fromkeys(("input", "nn.conv2d", "nn.batch_norm", "get_item", "nn.relu"), 1)
    assert dict_equal(runtime.model_info["nodes"], {"total": 6, "msc.conv2d_bias": 1, **once})
    assert runtime.model_info["outputs"][0]["layout"] == "NCHW"
    other = MSCManager(function(1), config(tmp_path, pruner=PRUNER)).run_pipe()
    assert not other["success"] and "another model" in other["err_msg"]


def test_only_what_the_pipeline_wrote_is_deleted(tmp_path):
    folder = tmp_path / "work"
    for clear in (MSCManager.destory, lambda manager: msc_dir(folder, keep_history=False)):
        manager = MSCManager(function(), config(msc_dir(folder), quantizer=[], tracker=TRACKER))
        (folder / "notes.txt").write_text("mine")
        assert manager.run_pipe()["success"] and len(manager.workspace.listdir()) > 4
        clear(manager)
        assert [path.name for path in folder.iterdir()] == ["notes.txt"]
    (folder / "report.json").write_text("mine too")
    with pytest.raises(tw.Error, match="not written by the pipeline"):
        manager.run_pipe()
    MSCManager(function(), config(tmp_path / "fresh")).destory()
    assert list(tmp_path.iterdir()) == [folder]


def test_a_plan_of_the_user_outlives_a_tool_that_adds_to_it(tmp_path):
    MSCManager(function(), config(tmp_path / "first", pruner=PRUNER)).run_pipe()
    (tmp_path / "first" / "pruner.json").rename(tmp_path / "quantizer.json")
    manager = MSCManager(function(), config(tmp_path, quantizer=[]))
    assert manager.run_pipe()["success"]
    manager.destory()
    assert "prune" in json.loads((tmp_path / "quantizer.json").read_text())["tools"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimise": {}}, "did you mean 'optimize'"),
        ({"baseline": {"profile": {"check": {"atoll": 1}}}}, "did you mean 'atol'"),
        ({"tools": [{"tool_type": "pruner", "tool_config": {"strategies": []}}]}, "'strategys'"),
        ({"tools": [{"tool_type": "quantiser"}]}, "did you mean 'quantizer'"),
        ({"inputs": ["image"]}, r"\[name, shape, dtype\]"),
    ],
)
def test_a_misspelt_configuration_is_refused(change, message, tmp_path):
    with pytest.raises(tw.Error, match=message):
        MSCManager(function(), config(tmp_path) | change)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "empty"), ([{"image": np.full((1, 3, 8, 8), np.inf)}], "not finite")],
)
def test_bad_data_is_in_the_report(batches, message, tmp_path):
    dataset = {"dataset": {"prepare": {"loader": lambda: batches}}}
    report = MSCManager(function(), config(tmp_path, quantizer=[]) | dataset).run_pipe()
    assert not report["success"] and message in report["err_msg"]


def test_the_baseline_is_enforced(tmp_path):
    torch = pytest.importorskip("torch")

    class Drifting(torch.nn.Conv2d):
        def forward(self, x):
            return super().forward(x) + (0 if torch.compiler.is_exporting() else 1)

    report = MSCManager(Drifting(3, 4, 1), config(tmp_path) | {"model_type": "torch"}).run_pipe()
    assert not report["success"] and "baseline: only 0/5" in report["err_msg"]


def test_tensorrt_takes_the_whole_network(tmp_path):
    need_module("tensorrt_rtx")
    options = config(tmp_path, quantizer=[]) | {"compile": CHECKED | {"run_type": "tensorrt"}}
    manager = MSCManager(function(), options)
    assert manager.run_pipe()["success"], manager.report["err_info"]
    info = manager.get_runtime().model_info
    assert dict_equal(info["nodes"], {"total": 2, "input": 1, "msc_tensorrt": 1})
    assert (info["inputs"][0]["layout"], info["outputs"][0]["layout"]) == ("NCHW", "")
    assert b"QuantizeLinear" in manager.get_runtime().model.program.parts[0].files["model.onnx"]
