import importlib

import numpy as np
import pytest
from tilewright.tvm.target import Target

from tilewright import Error, tvm
from tilewright.target import parse_target
from tilewright.tvm import relay


def test_a_missing_name_says_so():
    with pytest.raises(AttributeError, match=r"does not have TVM's `tvm\.relay\.nn\.nothing`"):
        _ = relay.nn.nothing
    with pytest.raises(ImportError, match=r"does not have TVM's `tvm\.relay\.qnn`"):
        importlib.import_module("tilewright.tvm.relay.qnn")


@pytest.mark.parametrize(
    "spelling",
    [
        "llvm -num-cores 4 -mcpu core-avx2",
        "llvm --num-cores=4 -mcpu=core-avx2 -keys=cpu -link-params=0 --system-lib",
        {"kind": "llvm", "num-cores": 4, "mcpu": "core-avx2", "host": "llvm"},
        '{"kind": "llvm", "num-cores": 4, "mcpu": "core-avx2"}',
    ],
)
def test_spellings_of_a_target(spelling):
    with Target(spelling) as target:
        assert Target.current() == Target(str(target))
    assert (target.kind.name, target.attrs["num-cores"]) == ("llvm", 4)
    assert target.for_compiler().isa.name == "avx2"


def test_a_tag_describes_a_card():
    target = Target("nvidia/geforce-rtx-3070")
    assert (target.arch, target.max_threads_per_block) == ("sm_86", 1024)
    assert target.for_compiler().gpu == parse_target("nvidia/geforce-rtx-3070").gpu
    with pytest.raises(Error, match="unknown target 'vulkan'"):
        relay.build(relay.const(1), "vulkan")
    assert not tvm.testing.device_enabled("vulkan")


def test_only_the_graph_executor_can_be_chosen():
    relay.build(
        relay.const(1), "llvm", executor=relay.backend.Executor("graph", {"link-params": 1})
    )
    with pytest.raises(Error, match="graph"):
        relay.build(relay.const(1), "llvm", executor=relay.backend.Executor("aot"))


@tvm.testing.parametrize_targets
def test_testing_tools(target, dev):
    assert dev == tvm.device(target) and dev.exist
    with pytest.raises(AssertionError):
        tvm.testing.assert_allclose(np.zeros(2), np.zeros(1))


def test_shapes_and_types_are_checked():
    assert relay.var("x", shape=np.array([2]), dtype=np.float32).type == relay.TensorType((2,))
    with pytest.raises(Error, match=r"relay\.Any"):
        relay.var("x", shape=(None, 2))
    with pytest.raises(Error, match="negative"):
        tvm.nd.empty((-2,))
    with pytest.raises(Error, match="element type"):
        tvm.nd.empty((2,), "float33")
