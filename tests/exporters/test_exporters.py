"""Graphs that are written back out compute what the ONNX files that they came from do."""

import numpy as np
import onnx
import pytest
from support import Net, assert_close, reference, small_cnn, small_transformer

import tilewright as tw
from tilewright.exporters.onnx import to_onnx
from tilewright.importers.onnx import import_onnx

POOL = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
CASES = {
    "cnn": lambda n, x: small_cnn(n, x, 4),
    "conv": lambda n, x: n.Conv(
        x, n.random(6, 2, 2, 3), group=2, dilations=[2, 1], pads=[0, 1, 2, 0]
    ),
    "transposed": lambda n, x: n.ConvTranspose(x, n.random(4, 3, 3, 3), strides=[2, 2]),
    "max_pool": lambda n, x: n.MaxPool(x, **POOL),
    "average_pool": lambda n, x: n.AveragePool(x, **POOL),
    "padded_average": lambda n, x: n.AveragePool(x, count_include_pad=1, **POOL),
    "slice": lambda n, x: n.Slice(x, [-2, 1], [-100, 7], [2, 3], [-2, 3]),
    "pad": lambda n, x: n.Pad(n.Pad(x, [0, 1, 2, 0] * 2, 1.5), [0, 0, 1, 2] * 2, mode="reflect"),
    "norms": lambda n, x: n.LogSoftmax(
        n.InstanceNormalization(x, n.random(4), n.random(4)), axis=1
    ),
    "activations": lambda n, x: n.Mish(n.Elu(n.HardSwish(n.LeakyRelu(n.Softsign(n.Gelu(x)))))),
    "reductions": lambda n, x: n.Add(n.ReduceMax(x, [1, 3]), n.ReduceProd(x, [1])),
    "moves": lambda n, x: n.Tile(n.Concat(x, n.Gather(x, [-1, 0], axis=1), axis=1), [1, 2, 1, 1]),
    "resize": lambda n, x: n.Resize(x, "", np.float32([1, 1, 2, 1.5]), mode="linear"),
}


def case(name):
    net = Net()
    proto = net.model(CASES[name](net, net.input(["batch", 4, 9, 8])))
    return import_onnx(proto, None), (feed := net.feed(batch=2)), reference(proto, feed)


@pytest.mark.parametrize("name", CASES)
def test_onnx(name):
    graph, feed, expected = case(name)
    onnx.checker.check_model(exported := to_onnx(graph), full_check=True)
    assert_close(reference(exported, feed), expected)


@pytest.mark.parametrize("name", CASES)
def test_torch(name):
    torch = pytest.importorskip("torch")
    from tilewright.exporters.pytorch import TorchGraph

    graph, feed, expected = case(name)
    results = TorchGraph(graph.inputs, list(graph.results.values()))(torch.tensor(feed["x0"]))
    assert_close([x.numpy() for x in results], expected)


def test_symbolic_sizes_survive():
    net = Net()
    ids = net.input(["batch", "tokens"], "int64")
    y = net.Slice(small_transformer(net, ids), [1], [100], [1], [2])
    proto = net.model(net.Div(y, net.Cast(net.Size(ids), to=1)))
    exported = to_onnx(import_onnx(proto, None))
    for feed in (net.feed(batch=1, tokens=4), net.feed(batch=3, tokens=9)):
        assert_close(reference(exported, feed), reference(proto, feed))


def test_what_cannot_be_written_is_named():
    net = Net()
    graph = import_onnx(net.model(net.Det(net.input([3, 3]))), None)
    with pytest.raises(tw.Error, match=r"Det node .* cannot be exported"):
        to_onnx(graph)
