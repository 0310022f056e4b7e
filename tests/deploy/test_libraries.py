"""Exported libraries, called from C."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from c_programs import HAS_CC, HAS_VALGRIND, VALGRIND, answer, build, bytes_of, run
from support import Net, assert_close, need_module, reference, small_cnn, small_transformer

import tilewright as tw
from tilewright.deploy.toolchain import zig
from tilewright.runtime import system
from tilewright.target import parse_target

pytestmark = pytest.mark.skipif(not HAS_CC, reason="needs cc")
on_x86 = pytest.mark.skipif(not parse_target("avx2").runs_here, reason="needs AVX2")


def cnn():
    net = Net()
    return net, net.model(small_cnn(net, net.input(["batch", 3, 33, 29])))


def transformer():
    net = Net()
    return net, net.model(small_transformer(net, net.input(["batch", "length"], "int64")))


def exported(proto, path, **options):
    tw.export(model := tw.compile(proto, **options), path)
    return model


@pytest.mark.parametrize("name", ["libnet.so", "net.a"])
def test_c_gives_the_same_bytes_as_python(tmp_path, name):
    net, proto = transformer()
    model, program = exported(proto, tmp_path / name), build(tmp_path / name)
    for batch, length in [(1, 1), (2, 7), (3, 70), (0, 4)]:
        feed = net.feed(batch=batch, length=length)
        assert answer(program, feed, [batch, length], runs=2) == bytes_of(model, feed)


def test_it_needs_only_the_c_library_and_python_loads_it(tmp_path):
    net, proto = cnn()
    exported(proto, path := tmp_path / "net.so")
    needed = subprocess.check_output(["ldd", path], text=True).splitlines()
    names = {os.path.basename(line.split()[0]).split(".")[0].split("-")[0] for line in needed}
    assert names <= {"linux", "ld", "libc", "libm", "libpthread"}
    feed = net.feed(batch=2)
    assert_close(list(tw.load(path).run(feed).values()), reference(proto, feed))


def test_an_output_whose_size_comes_from_data(tmp_path):
    net = Net()
    x = net.input(["n"])
    model = exported(net.model(net.NonZero(net.Relu(x)), net.Neg(x)), tmp_path / "net.so")
    program = build(tmp_path / "net.so")
    for n in (1, 5000):
        feed = net.feed(n=n)
        assert answer(program, feed, [n], runs=2) == bytes_of(model, feed)


def test_bad_sizes_and_indices_are_named(tmp_path):
    exported(transformer()[1], tmp_path / "net.so")
    program = build(tmp_path / "net.so")
    said = run(program, {"x": np.full([1, 3], 50)}, [1, 3]).stderr.decode()
    assert said.startswith("error 5") and "50" in said
    assert run(program, sizes=[-1, 3]).stderr.startswith(b"error 4")
    assert run(program, sizes=[1 << 61, 1 << 61]).stderr.startswith((b"error 4", b"error 2"))


TWO_MODELS = """
#include <assert.h>
#include <string.h>
#include "first.h"
#include "second.h"
int main(void) {
    first_context *a;
    second_context *b;
    float x[3] = {1, -2, 3}, y[3], z[3];
    int64_t three = 3;
    assert(first_create(-1, &a) == TW_BAD_ARGUMENT && first_create(1, 0) == TW_BAD_ARGUMENT);
    assert(first_create(2, &a) == TW_OK && second_create(1, &b) == TW_OK);
    assert(first_run(a, (const void *[]){x}, (void *[]){y}) == TW_BAD_SIZES);
    assert(first_set_sizes(a, &three) == TW_OK);
    assert(first_run(a, (const void *[]){0}, (void *[]){y}) == TW_BAD_ARGUMENT);
    assert(first_run(a, (const void *[]){x}, (void *[]){y}) == TW_OK);
    assert(second_run(b, (const void *[]){y}, (void *[]){z}) == TW_OK);
    assert(z[0] == 0 && z[1] == 4 && z[2] == 0);
    assert(!strcmp(first_size_name(0), "n") && !first_size_name(1) && !first_input(-1));
    assert(first_input(0)->shape[0] == -1 && !strcmp(first_output(0)->dtype, "float32"));
    assert(!strcmp(second_input(0)->name, "*/ \\"x\\\\\\n#error %s \\xc3\\xa9"));
    first_destroy(a), second_destroy(b), first_destroy(0);
}
"""


@pytest.mark.parametrize("ending", [".so", ".a"])
def test_two_models_in_one_program_with_awkward_names(tmp_path, ending):
    first, second = Net(), Net()
    paths = [tmp_path / f"first{ending}", tmp_path / f"second{ending}"]
    exported(first.model(first.Mul(first.input(["n"]), -2.0)), paths[0])
    exported(second.model(second.Relu(second.input([3], name='*/ "x\\\n#error %s é'))), paths[1])
    assert answer(build(*paths, source=TWO_MODELS)) == b""


@on_x86
def test_the_best_variant_runs(tmp_path):
    net, proto = cnn()
    feed, names = net.feed(batch=2), ["x86-64-v2", "x86-64-v4", "x86-64-v3"]
    model = exported(proto, tmp_path / "net.so", target=names)
    best = tw.compile(proto, target="avx512" if parse_target("avx512").runs_here else "avx2")
    expected = bytes_of(best, feed)
    assert expected != bytes_of(tw.compile(proto, target="sse4"), feed)
    assert answer(build(tmp_path / "net.so"), feed, [2]) == bytes_of(model, feed) == expected
    tw.compile(proto, target=["aarch64", *names]).save(tmp_path / "net.tw")
    assert bytes_of(tw.load(tmp_path / "net.tw"), feed) == expected
    with pytest.raises(tw.Error, match="one architecture"):
        tw.export(tw.load(tmp_path / "net.tw"), tmp_path / "other.so")


@on_x86
@pytest.mark.skipif(not HAS_VALGRIND, reason="needs valgrind")
def test_valgrind_which_has_no_avx512_gets_avx2_and_finds_nothing(tmp_path):
    net, proto = transformer()
    feed = net.feed(batch=2, length=19)
    exported(proto, tmp_path / "net.so", target="avx512,avx2")
    found = answer(build(tmp_path / "net.so"), feed, [2, 19], under=VALGRIND)
    assert found == bytes_of(tw.compile(proto, target="avx2"), feed)
    exported(proto, tmp_path / "net.so", target="avx512")
    assert run(tmp_path / "main", feed, [2, 19], under=VALGRIND).stderr.startswith(b"error 3")


def test_zig_links_too(tmp_path):
    need_module("ziglang")
    net, proto = cnn()
    model, feed = tw.compile(proto), net.feed(batch=1)
    tw.export(model, tmp_path / "net.so", cc=" ".join(zig(system.machine()).cc))
    assert answer(build(tmp_path / "net.so"), feed, [1]) == bytes_of(model, feed)


def test_the_command_and_what_it_refuses(tmp_path):
    def export(*args):
        command = [sys.executable, "-m", "tilewright", "export", "m.onnx", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    net, proto = cnn()
    onnx.save(proto, tmp_path / "m.onnx")
    assert export("-o", "libmine.so", "--name", "net").returncode == 0
    (tmp_path / "mine.h").rename(tmp_path / "net.h")
    feed = net.feed(batch=1)
    found = np.frombuffer(answer(build(tmp_path / "libmine.so"), feed, [1]), np.float32)
    assert_close([found.reshape(1, 10)], reference(proto, feed))
    (tmp_path / "own.h").write_text("mine")
    assert "not a header of" in export("-o", "own.so").stderr
    assert (tmp_path / "own.h").read_text() == "mine"
    assert "ends in .so" in export("-o", "net.dll").stderr
    assert "does not suit C" in export("-o", "net.so", "--name", "a-b").stderr
