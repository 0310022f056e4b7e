"""Writes a shared or static library, and its header."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from tilewright.codegen.llvm.objects import ObjectCompiler
from tilewright.deploy.embedding import ARCHIVE, write_assembly
from tilewright.deploy.header import MARK, c_name, write_header
from tilewright.deploy.interface import Interface
from tilewright.deploy.toolchain import toolchain_for
from tilewright.errors import Error
from tilewright.runtime import saved
from tilewright.runtime.files import replacing
from tilewright.runtime.model import Model
from tilewright.runtime.program import Program
from tilewright.target.cpu import INSTRUCTION_SETS, plainest

# Code reaches its data by offsets of 32 bits.
MOST_BYTES = 2_000_000_000


def is_library_name(path: Path) -> bool:
    return path.suffix in (".so", ".a")


def export(
    model: Model, path: str | os.PathLike[str], *, name: str | None = None, cc: str | None = None
) -> Path:
    """Writes a compiled model as a C library, and a header beside it, whose path it gives.

    Args:
        path: ends in ".so" for a shared library, or ".a" for a static one.
        name: starts the name of each function. By default it is the file's, without "lib".
        cc: the command that links. By default it is `cc`, or Zig's where that will not do.
    """
    path = Path(path).expanduser()
    if not isinstance(model, Model):
        raise Error(f"export takes what compile or load gave, not a {type(model).__name__}")
    check_export(path, name)
    write_library(model.program, path, name, cc)
    return header_path(path)


def check_export(path: Path, name: str | None) -> None:
    if not is_library_name(path):
        raise Error(f"{path}: a library's name ends in .so, or in .a for a static one")
    if name is not None and name != c_name(name):
        raise Error(f"the name {name!r} does not suit C; try {c_name(name)!r}")
    if not may_write_header(header := header_path(path)):
        raise Error(f"{header} exists, and is not a header of Tilewright's; choose another name")


def _stem(path: Path) -> str:
    return re.sub(r"^lib(?=.)(?!rary)", "", path.stem)


def header_path(library: Path) -> Path:
    return library.with_name(f"{_stem(library)}.h")


def may_write_header(path: Path) -> bool:
    return not path.exists() or (path.is_file() and path.read_bytes().startswith(MARK.encode()))


def write_library(
    program: Program, path: Path, name: str | None = None, cc: str | None = None
) -> None:
    """It writes the header too, unless that would replace a file of the user's."""
    variants, name = program.every_variant, name or c_name(_stem(path))
    if not all(each.is_native for each in variants):
        raise Error("only a model for the CPU alone can be a C library; save this one instead")
    if len(machines := {each.manifest.machine for each in variants}) > 1:
        raise Error(f"a library is for one architecture, and this model is for {sorted(machines)}")
    (machine,) = machines
    tools = toolchain_for(machine, cc)
    isa = plainest(next(x for x in INSTRUCTION_SETS.values() if x.machine == machine))
    try:
        with tempfile.TemporaryDirectory() as temporary, ObjectCompiler(isa) as compiler:
            folder = Path(temporary)
            weights = saved.write(variants[0], folder / ARCHIVE, durable=False)
            if (folder / ARCHIVE).stat().st_size > MOST_BYTES:
                raise Error(f"{path}: a library holds at most 2 GB; save this model instead")
            (folder / "model.s").write_text(write_assembly(name, variants, weights, folder))
            text = Interface(name, [each.manifest for each in variants]).text()
            (folder / "interface.o").write_bytes(compiler.result(compiler.submit(text)))
            tools.run(tools.cc, ["-c", "model.s", "-o", "model.o"], folder)
            objects = ["interface.o", "model.o"]
            if path.suffix == ".a":
                tools.run(tools.ar, ["rcs", "made", *objects], folder)
            else:
                tools.run(tools.cc, ["-shared", "-o", "made", *objects, "-lm", "-lpthread"], folder)
            with replacing(path) as file, (folder / "made").open("rb") as made:
                shutil.copyfileobj(made, file, 1 << 22)
        if may_write_header(header_path(path)):
            with replacing(header_path(path)) as file:
                file.write(write_header(name, program.manifest).encode())
    except OSError as error:
        raise Error(f"{path}: cannot write the file: {error.strerror}") from None
