import dataclasses
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import Net, python, small_transformer

import tilewright as tw
from tilewright.runtime import saved, system

IDS = np.arange(12).reshape(2, 6)


@pytest.fixture(scope="module")
def proto():
    net = Net()
    return net.model(net.Sin(small_transformer(net, net.input(["n", "t"], "int64"))))


@pytest.fixture(scope="module")
def model(proto):
    return tw.compile(proto)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "net.tw")
    return tmp_path / "net.tw"


def test_round_trip(model, path):
    loaded = tw.load(path, threads=3)
    assert (loaded.inputs, loaded.outputs, loaded.threads) == (model.inputs, model.outputs, 3)
    assert str(path) in Path("/proc/self/maps").read_text()
    before = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == before and zipfile.ZipFile(path).testzip() is None
    assert loaded(IDS).tobytes() == model(IDS).tobytes()


def test_loading_imports_no_compiler(path):
    script = """
import sys, numpy, tilewright
tilewright.load(sys.argv[1])(numpy.zeros((1, 4), "int64"))
print(*sys.modules)
"""
    modules = python(script, path).split()
    assert not {"llvmlite", "onnx", "typer"} & set(modules)
    assert {m.split(".")[1] for m in modules if m.startswith("tilewright.")} == {
        "errors",
        "runtime",
    }


def test_damage_anywhere_is_refused_or_harmless(model, path):
    whole, expected, refused = path.read_bytes(), model(IDS).tobytes(), 0
    places = [*range(60), *range(60, len(whole), 1531), *range(len(whole) - 380, len(whole))]
    for at in places:
        path.unlink()
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x21]) + whole[at + 1 :])
        try:
            assert tw.load(path)(IDS).tobytes() == expected
        except tw.Error as error:
            refused += "net.tw" in str(error)
    assert refused > len(places) / 2
    for size in (0, 20, 50, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(tw.Error, match=r"damaged|not a saved"):
            tw.load(path)


def test_other_files_are_refused(proto, tmp_path):
    with pytest.raises(tw.Error, match="cannot read the file"):
        tw.load(tmp_path / "net.onnx")
    (tmp_path / "net.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(tw.Error, match="make one with `tilewright compile`"):
        tw.load(tmp_path / "net.onnx")


def test_a_newer_format_is_refused(model, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "NATIVE_VERSION", 99)
        model.save(path)
    with pytest.raises(tw.Error, match="version 99 needs a newer Tilewright"):
        tw.load(path)


def test_missing_instructions_are_named(path):
    program = saved.read(path)
    manifest = dataclasses.replace(program.manifest, features=["AVX9000"])
    saved.write(dataclasses.replace(program, manifest=manifest), path)
    with pytest.raises(tw.Error, match="needs AVX9000, which this CPU lacks"):
        tw.load(path)


def test_a_model_for_another_machine_saves_but_does_not_run(proto, path):
    foreign = tw.compile(proto, target="neon" if system.machine() == "x86_64" else "avx2")
    foreign.save(path)
    for use in (lambda: foreign(IDS), lambda: tw.load(path)):
        with pytest.raises(tw.Error, match="was compiled for"):
            use()


def test_a_failed_save_leaves_the_old_file(model, path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 5000, limits[1]))
    try:
        with pytest.raises(tw.Error, match="cannot write the file"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    with pytest.raises(tw.Error, match="not a regular file"):
        model.save(path.parent)


@pytest.mark.skipif(
    system.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_an_emulated_cpu_without_avx512(proto, model, tmp_path):
    script = """
import sys, numpy, tilewright
numpy.save("y.npy", tilewright.load("avx2.tw")(numpy.arange(12).reshape(2, 6)))
tilewright.load("avx512.tw")
"""
    for target in ("avx2", "avx512"):
        tw.compile(proto, target=target).save(tmp_path / f"{target}.tw")
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "Error: avx512.tw: the model needs AVX512F" in done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(IDS), atol=1e-4)
