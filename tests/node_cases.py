"""The ONNX standard's node tests, and how Tilewright's backend fares on each."""

import functools
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from tilewright import onnx_backend
from tilewright.importers.onnx.graphs import has_function
from tilewright.importers.onnx.node import CONVERTERS


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases()


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_matches(case, results, expected):
    """The standard's own comparison, applied to every tensor of every sequence."""
    assert len(results) == len(expected)
    for result, wanted in zip(results, map(as_array, expected), strict=True):
        if wanted is None:
            assert result is None
        elif isinstance(wanted, list):
            assert isinstance(result, list)
            assert_matches(case, result, wanted)
        else:
            Runner.assert_similar_outputs([np.asarray(wanted)], [result], case.rtol, case.atol)


def run_case(case, target="cpu"):
    """Raises tilewright.Error if the case is refused, and AssertionError if an answer differs."""
    prepared = onnx_backend.prepare(case.model, threads=1, target=target)
    for inputs, expected in case.data_sets:
        assert_matches(case, prepared.run(list(inputs)), expected)


_PAGE = """\
# ONNX operators

`python benchmarks/node_tests.py --write-docs` writes this page, here for onnx {version}.

Every version from opset 7 on is imported, and an older one if the operator had not changed by
opset 7. A listed operator may still refuse a type or a mode, with an error that names it.
`python benchmarks/node_tests.py` runs the standard's node tests, and prints each such refusal.
"""
_SECTIONS = {
    "Converted": "Each has a converter in `importers/onnx/`.",
    "Expanded": "Each is replaced by its function body in the standard, as a model's own functions"
    " are.",
    "Refused": "A [registered operator](schedules.md#a-new-operator) can serve any domain but"
    " `ai.onnx`.",
}


def operators_page():
    found = {title: defaultdict(set) for title in _SECTIONS}
    for key in CONVERTERS:
        domain, _, name = key.rpartition(".")
        found["Converted"][domain].add(name)
    for schema in onnx.defs.get_all_schemas():
        if schema.name not in found["Converted"].get(schema.domain, ()):
            is_expanded = has_function(schema) and schema.domain != "ai.onnx.ml"
            found["Expanded" if is_expanded else "Refused"][schema.domain].add(schema.name)
    lines = [_PAGE.format(version=".".join(onnx.__version__.split(".")[:2]))]
    for title, text in _SECTIONS.items():
        lines += [f"## {title}\n\n{text}\n", "| domain | operators |", "| --- | --- |"]
        for domain, names in sorted(found[title].items()):
            lines.append(f"| `{domain or 'ai.onnx'}` | {', '.join(sorted(names))} |")
        lines.append("")
    return "\n".join(lines)
