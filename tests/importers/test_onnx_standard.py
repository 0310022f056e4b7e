"""The ONNX standard's own node tests. TILEWRIGHT_ALL_NODE_TESTS=1 runs all, not a sample.

On a GPU that runs the whole sample, and TILEWRIGHT_ALL_NODE_TESTS=gpu runs all there too.
"""

import os
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from node_cases import all_cases, as_array, assert_matches, operators_page, run_case
from onnx.reference import ReferenceEvaluator
from support import EFFORT, each_gpu, reference

import tilewright as tw
from tilewright import onnx_backend

EXTENT = os.environ.get("TILEWRIGHT_ALL_NODE_TESTS")
RUNS_ALL = EXTENT in ("1", "gpu")
LEAST_SHARE_PASSED = 0.96

CASES = {case.name: case for case in all_cases()}
SAMPLE = random.Random(0).sample(sorted(CASES), min(250 * EFFORT, len(CASES)))


def as_written(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def in_float64(model, feed):
    (dtype,) = {x.dtype for x in feed.values() if x.dtype.kind == "f"}
    wide = {name: x.astype(np.float64) if x.dtype == dtype else x for name, x in feed.items()}
    return [x.astype(dtype) for x in as_written(model, wide)]


# These cases do not count as passed. Each is held, at its own tolerance, to another answer.
OTHER_ANSWERS = {
    # This alone counts a window's overhang past the padding. Its siblings and ONNX Runtime do not.
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": reference,
    # The graph takes the log of 1 + tiny, which is 0. What is expected came from log1p.
    "logsoftmax_small_log_probability_.*_expanded.*": as_written,
    # The expected values carry more rounding error than the tolerance allows.
    "dft_inverse(_opset19)?": in_float64,
    "attention_4d_causal_fp16(_expanded)?": lambda _, feed: in_float64(
        CASES["test_attention_4d_causal_fp16"].model, feed
    ),
}
# The standard leaves the values open, so only types and shapes are compared.
RANDOM = "bernoulli.*"


def passes(name, target):
    """False if it is refused or excepted. A wrong answer or a crash raises."""
    case = CASES[name]
    excepted = next((x for x in (*OTHER_ANSWERS, RANDOM) if re.fullmatch(f"test_{x}", name)), None)
    if excepted is None:
        try:
            run_case(case, target)
        except tw.Error:
            return False
        return True
    inputs, expected = (list(map(as_array, side)) for side in case.data_sets[0])
    feed = dict(zip([x.name for x in case.model.graph.input], inputs, strict=True))
    results = onnx_backend.run_model(case.model, feed, target=target)
    if excepted == RANDOM:
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
    else:
        assert_matches(case, results, OTHER_ANSWERS[excepted](case.model, feed))
    return False


@pytest.mark.skipif(RUNS_ALL, reason="the full run includes the sample")
def test_a_sample_of_the_cases():
    # A sample may fall a little short of the whole by chance.
    assert_pass_rate(SAMPLE, LEAST_SHARE_PASSED - 0.04)


@pytest.mark.skipif(not RUNS_ALL, reason="set TILEWRIGHT_ALL_NODE_TESTS=1")
@pytest.mark.timeout(900)
def test_every_case():
    assert_pass_rate(CASES, LEAST_SHARE_PASSED)


@each_gpu
@pytest.mark.parametrize("share", range(4))
@pytest.mark.timeout(900)
def test_the_cases_on_a_gpu(gpu, share):
    """Whatever passes on the CPU must pass there."""
    names = sorted(CASES) if EXTENT == "gpu" else SAMPLE
    for name in names[share :: 4 if RUNS_ALL else 16]:
        assert passes(name, gpu) or not passes(name, "cpu"), name


def assert_pass_rate(names, least, target="cpu"):
    passed, wrong = 0, {}
    for name in names:
        try:
            passed += passes(name, target)
        except Exception as error:
            wrong[name] = repr(error)[:300]
    assert not wrong, "rerun one with `python benchmarks/node_tests.py NAME`"
    assert passed >= least * len(names)


def test_the_page_of_operators_is_current():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    if f"for onnx {onnx.__version__.rpartition('.')[0]}." not in page:
        pytest.skip("the page describes another release of onnx")
    assert page == operators_page(), "run `python benchmarks/node_tests.py --write-docs`"
