"""`run --check`, with a fault planted in the compiler."""

import onnx
import pytest
from support import Net, small_cnn
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli.commands import app
from tilewright.importers.onnx import graphs


@pytest.fixture
def check(tmp_path):
    net = Net()
    proto = net.model(small_cnn(net, net.input(["n", 3, 32, 32])))
    for number, node in enumerate(proto.graph.node):
        node.name = f"layer{number}"
    onnx.save(proto, path := tmp_path / "net.onnx", save_as_external_data=True)
    command = ["run", str(path), "--check", "--shape", "n=2"]
    return lambda: CliRunner().invoke(app, command, catch_exceptions=False).output


def test_a_right_model_agrees(check):
    assert "It agrees with ONNX Runtime" in check()


@pytest.mark.parametrize(
    ("faulty", "done", "name"), [("Relu", "Abs", 2), ("Sigmoid", "Tanh", 9), ("Add", "Sub", 12)]
)
def test_the_faulty_node_is_named(check, monkeypatch, faulty, done, name):
    monkeypatch.setitem(graphs.CONVERTERS, faulty, graphs.CONVERTERS[done])
    with pytest.raises(tw.Error, match=f"first to differ is the {faulty} node 'layer{name}'"):
        check()
