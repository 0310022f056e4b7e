"""What NVRTC makes of the kernels. None of this needs a GPU."""

import re

import pytest
from gpu_cases import CASES, built
from node_cases import all_cases
from support import EFFORT, Net, need_module

import tilewright as tw
from tilewright import pipeline, tvm
from tilewright.importers.onnx.model import Importer
from tilewright.importers.onnx.specialise import Feed, specialise
from tilewright.target import parse_target
from tilewright.tvm import te


@pytest.fixture(autouse=True)
def nvrtc():
    need_module("cuda.bindings")


def ptx_of(model):
    return "".join(
        bytes(x).decode() for name, x in model.program.files.items() if name.endswith(".ptx")
    )


def compiled(name, target="cuda -arch=sm_86", **options):
    net, y = built(name)
    return tw.compile(net.model(y), target=target, **options)


@pytest.mark.parametrize(
    ("name", "precision", "instruction"),
    [
        ("product", "fast", "m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("attention", "fast", "m16n8k8.row.col.f32.tf32.tf32.f32"),
        ("float16 product", "float32", "m16n8k16.row.col.f32.f16.f16.f32"),
        ("float16 convolution", "float32", "m16n8k16.row.col.f32.f16.f16.f32"),
        ("byte convolution", "float32", "m16n8k32.row.col.s32.u8.s8.s32"),
        ("thin byte product", "float32", "dp4a.u32.s32"),
        ("softmax", "float32", "shfl.sync.bfly"),
        ("depthwise", "float32", "ld.global.nc.v4"),
        ("product", "float32", "ld.shared.v4"),
    ],
)
def test_instructions_are_where_they_are_meant(name, precision, instruction):
    assert instruction in ptx_of(compiled(name, precision=precision))


@pytest.mark.parametrize("name", CASES)
def test_float32_keeps_its_bits_and_needs_no_float64(name):
    ptx = ptx_of(compiled(name))
    assert "tf32" not in ptx and ".f64" not in ptx and ".target sm_86" in ptx


def test_a_card_without_these_tensor_cores_gets_plain_code():
    assert "mma" not in ptx_of(compiled("float16 product", "nvidia/nvidia-t4", precision="fast"))


def test_the_standards_cases_compile():
    target, count = parse_target("cuda -arch=sm_80"), 0
    for case in sorted(all_cases(), key=lambda case: case.name)[:: max(25 // EFFORT, 1)]:
        try:
            importer = Importer(case.model)
            names = [value.name for value in importer.declared]
            graph = specialise(
                importer, Feed(importer, dict(zip(names, case.data_sets[0][0], strict=True)))
            )[0]
        except tw.Error:
            continue
        count += bool(pipeline.build_source(graph, target).files)
    assert count > 70


def test_names_stay_out_of_the_code():
    name = '"); } evil(); /*'
    x = te.placeholder((8,), name=name)
    y = te.compute((8,), lambda i: x[i] + 1, name=name + "2")
    module = tvm.build(te.create_prim_func([x, y]).with_attr("global_symbol", name), target="cuda")
    source = module.imported_modules[0].get_source()
    assert (
        re.findall(r"\w*evil\S*", source)[0].startswith("has_tw__evil_") and "evil()" not in source
    )
    assert ".entry tw__evil_" in module.get_source("ptx")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cuda -arch=sm_70", "too old"),
        ("cuda -arch=ampere", "such as sm_86"),
        ("cuda -arch=sm_99", "NVRTC cannot compile"),
        ("opencl -arch=sm_80", "is for CUDA"),
        ("cuda -max_threads_per_block=8", "at least 256"),
        ("cuda -warps=2", "-warps is not one of"),
        ("nvidia/gtx-9", "nvidia/nvidia-h100"),
    ],
)
def test_bad_targets(target, message):
    net = Net()
    with pytest.raises(tw.Error, match=message):
        tw.compile(net.model(net.Relu(net.input([4]))), target=target)
