"""Data in each form, plans, and the command."""

import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import Net, assert_close, reference

import tilewright as tw

STORED = Path(__file__).parent / "stored"


def mlp(batch=2, seed=0):
    net = Net(seed)
    hidden = net.Relu(net.MatMul(net.input([batch, 12], name="x"), net.random(12, 32)))
    return net.model(net.MatMul(hidden, net.random(32, 4)))


ROWS = np.random.default_rng(1).standard_normal((21, 12)).astype("float32")


def test_every_form_of_the_same_data_gives_the_same_model(tmp_path):
    batches = list(ROWS[:20].reshape(10, 2, 12))
    np.savez_compressed(tmp_path / "named.npz", labels=np.arange(21), x=np.asfortranarray(ROWS))
    np.savez(tmp_path / "plain.npz", ROWS.astype(">f8"))
    np.save(tmp_path / "rows.npy", ROWS)
    forms = [
        ROWS,
        {"x": np.stack(batches)},
        iter(batches),
        [(x, np.zeros(2)) for x in batches],
        [{"x": x, "label": "cat"} for x in batches],
        [ROWS[:8], ROWS[8:]],
        *map(str, tmp_path.iterdir()),
    ]
    expected = tw.compress(mlp(), batches)(batches[0])
    for data in forms:
        np.testing.assert_array_equal(tw.compress(mlp(), data)(batches[0]), expected)


def test_rows_without_a_batch_axis_and_a_lone_batch():
    assert tw.compress(mlp("n"), list(ROWS), max_error=None).report.samples == 21
    assert tw.compress(mlp("n"), [ROWS], max_error=None).report.held_out == 4


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "data is empty"),
        (ROWS[:1], {}, "too few rows"),
        (None, {}, "must be an iterable"),
        ("absent.npz", {}, "cannot read the file"),
        (__file__, {}, "not a whole .npy or .npz"),
        ([ROWS, ROWS * np.nan], {}, "item 1 of the data: .* not finite"),
        (ROWS.astype(float) * 1e300, {}, "not finite"),
        (ROWS * 8e37, {}, "result of .* is not finite"),
        (ROWS[:, :5], {}, r"float32\[2, 5\]; the model takes"),
        (ROWS.astype("uint8"), {}, "is uint8"),
        ([{"y": ROWS}], {}, "'x' is missing"),
        ([ROWS[:2]], {}, "at least two samples"),
        (ROWS, {"quantize": "int7"}, "quantize must be one of"),
        (ROWS, {"calibration": "entropy"}, "calibration must be one of"),
        (ROWS, {"prune": 20}, "a share from 0 up to 1"),
        (ROWS, {"prune": 0.2, "latency": 1}, "not both"),
        (ROWS, {"max_error": "0.1"}, "max_error must be"),
        (ROWS, {"quantize": None}, "nothing to do"),
        (ROWS, {"metric": lambda a, b: a - b}, "one number"),
        (ROWS, {"track": "gelu"}, "nothing matches"),
        (ROWS, {"plan": "absent/plan.json"}, "does not exist"),
    ],
)
def test_bad_input_is_explained(data, options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compress(mlp(), data, **options)


def test_a_model_with_no_weights_is_refused():
    net = Net()
    with pytest.raises(tw.Error, match="no convolution or linear layer"):
        tw.compress(net.model(net.Relu(net.input([2, 12]))), ROWS)


def test_memory_does_not_grow_with_the_samples():
    net = Net()
    proto = net.model(net.MatMul(net.input([2000, 32]), net.random(32, 32)))
    peaks = []
    for count in (10, 10, 200):
        tracemalloc.start()
        tw.compress(proto, (net.feed() for _ in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 10 * 2000 * 32 * 4


OPTIONS = {"prune": 0.5, "max_error": None}


def test_a_plan_replaces_the_data_and_is_left_alone(tmp_path):
    plan = tmp_path / "plan.json"
    first = tw.compress(mlp(), ROWS, plan=plan, **OPTIONS)
    plan.write_text(json.dumps(json.loads(plan.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    again = tw.compress(mlp(), ROWS * 9 + 1, plan=plan, **OPTIONS)
    np.testing.assert_array_equal(again(ROWS[:2]), first(ROWS[:2]))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_plan_of_version_1_opens():
    small = tw.compress(mlp(), ROWS, plan=STORED / "plan.json", **OPTIONS)
    expected = json.loads((STORED / "result.json").read_text())
    assert_close([small(ROWS[:2])], [np.array(expected, "float32")])


def test_a_plan_that_does_not_fit_is_refused(tmp_path):
    plan = tmp_path / "plan.json"
    tw.compress(mlp(), ROWS, plan=plan, **OPTIONS)
    with pytest.raises(tw.Error, match="for another model, in which MatMul"):
        tw.compress(mlp(seed=1), ROWS, plan=plan, **OPTIONS)
    with pytest.raises(tw.Error, match=r"was made with .*0\.5"):
        tw.compress(mlp(), ROWS, plan=plan, prune=0.3)
    good = plan.read_text()
    for text, message in [
        (good[:200], "damaged"),
        ("{}", "not a compression plan"),
        (good.replace('"version": 1', '"version": 2'), "newer Tilewright"),
        (good.replace('"int8-tokens"', '"int8"'), "does not fit"),
        (good.replace('"gains": [', '"gains": [1, '), "does not fit"),
        (good.replace('"gains"', '"gians"'), "gians"),
        (good.replace('"out_indices": [', '"out_indices": [99, '), "damaged"),
        (good.replace('"out_indices": [0, 1, 2, 3]', '"out_indices": [0]'), "do not agree"),
        (good.replace('.npz"', '.gone"'), "No such file"),
    ]:
        plan.write_text(text)
        with pytest.raises(tw.Error, match=message):
            tw.compress(mlp(), ROWS, plan=plan, **OPTIONS)


def test_the_command(tmp_path):
    def tilewright(line):
        command = [sys.executable, "-m", "tilewright", "compress", "net.onnx", "--data", "rows.npz"]
        return subprocess.run(command + line.split(), capture_output=True, text=True, cwd=tmp_path)

    onnx.save(mlp(), tmp_path / "net.onnx")
    np.savez(tmp_path / "rows.npz", x=ROWS)
    assert "held-out" in tilewright("-o a.tw -o a.onnx --report a.json --track relu").stdout
    assert 0 < json.loads((tmp_path / "a.json").read_text())["error"] < 0.05
    expected = reference(mlp(), feed := {"x": ROWS[:2]})
    assert_close([tw.load(tmp_path / "a.tw")(**feed)], expected, 0.05)
    assert_close(reference(onnx.load(tmp_path / "a.onnx"), feed), expected, 0.05)
    for line, message in [
        ("-o net.onnx", "also an input"),
        ("-o b.tw --plan b.tw", "are one file"),
        ("--max-error 5%", "such as 0.05"),
        ("--prune 0.5", "prune less"),
    ]:
        done = tilewright(line)
        assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / "net.small.tw").exists()
