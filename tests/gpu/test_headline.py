"""The six networks of the benchmarks, with random weights."""

import functools
import re

import pytest
from models import UNTRAINED
from support import REQUIRED, each_gpu

from tilewright import pipeline
from tilewright.bench.timing import relative_error
from tilewright.runtime.model import Model
from tilewright.target import parse_target

pytestmark = [
    pytest.mark.skipif("torchvision" not in REQUIRED, reason="they take minutes; see .ci/run"),
    pytest.mark.timeout(900),
]


@functools.lru_cache(maxsize=1)
def imported(name):
    import torch

    torch.manual_seed(0)
    net, inputs = UNTRAINED[name]()
    examples = tuple(inputs.values())
    graph = pipeline.read(net.eval(), (examples, None, None), None)[0]
    with torch.no_grad():
        expected = net(*examples).numpy()
    return graph, [x.numpy() for x in examples], expected


@pytest.fixture(scope="module", params=UNTRAINED)
def network(request):
    return imported(request.param)


@each_gpu
def test_it_agrees_with_torch(network, gpu):
    graph, inputs, expected = network
    model = Model(pipeline.build_source(graph, parse_target(gpu)))
    assert relative_error([model(*inputs)], [expected]) < 1e-4


@pytest.mark.parametrize("capability", [80, 86, 90])
@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_every_kernel_compiles_without_spills(network, capability, precision):
    target = parse_target(f"cuda -arch=sm_{capability}", precision=precision)
    program = pipeline.build_source(network[0], target)
    tiled = 0
    for key in {kernel.file for kernel in program.manifest.device.kernels}:
        log, ptx = (program.files[f"{key}.{form}"].decode() for form in ("log", "ptx"))
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
        assert program.files[f"{key}.cubin"].startswith(b"\x7fELF")
        # Only the templates for products and attention read whole vectors from shared memory.
        for entry in (x for x in ptx.split(".entry ") if "ld.shared.v4" in x and "bar.sync" in x):
            if re.match(r"\w*(conv|matmul|attention)", entry) and "st.shared.v4" in entry:
                tiled += 1
                assert ("mma.sync" in entry) == (precision == "fast"), entry[:100]
    assert tiled >= 4
