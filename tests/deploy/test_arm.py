"""Libraries for AArch64, run under qemu, and the loops in them."""

import re
from pathlib import Path

import numpy as np
import pytest
from c_programs import answer, build, run
from emulation import ARM_PYTHON
from support import Net, assert_close, need_module, reference, small_cnn, small_transformer

import tilewright as tw
from tilewright.codegen.llvm.machine import assembly
from tilewright.codegen.llvm.objects import ObjectCompiler

CORE = "neoverse-n1"
TARGET = f"llvm -mtriple=aarch64-linux-gnu -mcpu={CORE}"
each_model = pytest.mark.parametrize("kind", ["cnn", "transformer"])
each_type = pytest.mark.parametrize("is_int8", [False, True], ids=["float32", "int8"])


def made(kind, is_int8, *targets):
    net = Net()
    if kind == "cnn":
        proto = net.model(small_cnn(net, net.input([2, 3, 64, 64])))
    else:
        proto = net.model(small_transformer(net, net.input([2, 32], "int64"), 128, 4))
    feeds = [net.feed() for _ in range(4)]
    for target in targets:
        options = {"target": target, "threads": 2}
        if is_int8:
            yield proto, feeds[0], tw.compress(proto, feeds, max_error=None, **options)
        else:
            yield proto, feeds[0], tw.compile(proto, **options)


def qemu(core):
    return ["qemu-aarch64", "-cpu", core, "-L", Path(ARM_PYTHON).with_name("root")]


@each_model
@each_type
@pytest.mark.skipif(not ARM_PYTHON, reason="needs an emulated Arm system")
def test_right_answers(tmp_path, kind, is_int8):
    need_module("ziglang")
    (proto, feed, model), (_, _, host) = made(kind, is_int8, TARGET, "cpu")
    tw.export(model, path := tmp_path / ("net.a" if kind == "cnn" else "net.so"))
    program, (exact,) = build(path, machine="aarch64"), reference(proto, feed)
    found = np.frombuffer(answer(program, feed, under=qemu(CORE)), np.float32).reshape(exact.shape)
    if not is_int8:
        return assert_close([found], [exact])
    # A last digit can move a value to the next level, so the hosts agree closely but not exactly.
    (twin,) = host.run(feed).values()
    assert np.linalg.norm(found - twin) < 0.3 * np.linalg.norm(twin - exact)
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
    assert run(program, feed, under=qemu("cortex-a53")).stderr.startswith(b"error 3")


def innermost_loops(text):
    """The blocks that jump back to their own start."""
    pattern = r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*?)\t(?:b\.\w+|[ct]bn?z)\t.*\1\n"
    return [body for _, body in re.findall(pattern, text, re.MULTILINE)]


@each_model
@each_type
def test_hot_loops_keep_their_sums_in_registers(monkeypatch, kind, is_int8):
    texts, submit = [], ObjectCompiler.submit

    def recording(self, text):
        texts.extend([(text, *self._options)] * self._options[0].startswith("aarch64"))
        return submit(self, text)

    monkeypatch.setattr(ObjectCompiler, "submit", recording)
    list(made(kind, is_int8, TARGET))
    loops = [loop for text in texts for loop in innermost_loops(assembly(*text))]
    product = r"\t[su]dot\tv" if is_int8 else r"\tfmla\tv\d+\.4s"
    assert sum(len(re.findall(product, loop)) >= 16 for loop in loops) >= 3
    hot = [loop for loop in loops if len(re.findall(r"\t([su]dot|fmla)\tv", loop)) >= 8]
    assert not [loop for loop in hot if "[sp" in loop]
