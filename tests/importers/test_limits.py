"""Tiny files that ask for too much, each read under a cap on memory."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper
from support import Net, python

CAPPED = """
import resource, sys, tilewright, tilewright.pipeline
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
for path in sys.argv[1:]:
    try:
        print("compiled", tilewright.compile(path, threads=1).outputs)
    except tilewright.Error as error:
        print(error)
"""
MANY = 100_000


def doubling(net, x):
    value = np.ones(1000, "float32")
    for _ in range(36):
        value = net.Concat(value, net.Neg(value), axis=0)
    return net.Add(x, value)


def calling(times, depth):
    def build(net, x):
        for k in range(depth):
            callee = {"op_type": f"f{k - 1}", "domain": "own"} if k else {"op_type": "Neg"}
            names = [f"t{n}" for n in range(times + 1)]
            body = [
                helper.make_node(inputs=[names[n]], outputs=[names[n + 1]], **callee)
                for n in range(times)
            ]
            net.functions.append(
                helper.make_function("own", f"f{k}", names[:1], names[-1:], body, [])
            )
        net.nodes.append(helper.make_node(f"f{depth - 1}", [x], ["y"], domain="own"))
        return "y"

    return build


CASES = [
    ("compiled", lambda net, x: net.Add(x, net.ConstantOfShape([MANY, MANY]))),
    ("compiled", lambda net, x: net.Add(x, net.Tile(np.ones((2, 2), "f"), [MANY, MANY]))),
    ("compiled", lambda net, x: net.Add(x, net.Range(0.0, 1e10, 1.0))),
    ("compiled", calling(2, 4)),
    ("fewer than 2^50", lambda net, x: net.Expand(x, [MANY] * 5)),
    ("fewer than 2^50", lambda net, x: net.Neg(net.input([1 << 40, 1 << 40, 0]))),
    ("at most 64 axes", lambda net, x: net.Neg(net.input([1] * 65))),
    (
        "at most 65,536 tensors",
        lambda net, x: net.SequenceLength(net.SplitToSequence(net.input([MANY * MANY]))),
    ),
    ("constants that the model computes", doubling),
    ("over 1,000,000 nodes", calling(2, 50)),
    ("nested more than 64", calling(1, 2000)),
]


@pytest.mark.timeout(120)
def test_each_is_compiled_or_refused(tmp_path):
    paths = [tmp_path / f"{k}.onnx" for k in range(len(CASES))]
    for path, (_, build) in zip(paths, CASES, strict=True):
        net = Net()
        net.functions = []
        model = net.model(build(net, net.input([1])))
        model.functions.extend(net.functions)
        onnx.save(model, path)
    said = python(CAPPED, *paths, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"}).splitlines()
    assert [x for x, (wanted, _) in zip(said, CASES, strict=True) if wanted not in x] == []
