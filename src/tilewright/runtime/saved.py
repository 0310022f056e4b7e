"""The saved-model file: an uncompressed ZIP archive whose weights are aligned for mapping."""

import io
import json
import os
import struct
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import elf, system
from tilewright.runtime.files import replacing
from tilewright.runtime.nesting import Nesting
from tilewright.runtime.program import (
    DeviceCode,
    DeviceKernel,
    Image,
    KernelNote,
    Link,
    Manifest,
    Program,
    StepInfo,
    TensorSpec,
)

FORMAT, VERSION = "tilewright-model", 2
# A model for one kind of CPU needs nothing newer, so every release reads it.
NATIVE_VERSION = 1

_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 20
_PAGE = 4096
_ATTACHED, _FILES = "attached/", "files/"
_NESTED = ("parts", "variants")
# Of a shared library.
SECTION = ".tilewright"
_SINCE_VERSION_2 = ("device", "engine", "links", "results")
_READ_BYTES = 1 << 18


def write(program: Program, path: Path, durable: bool = True) -> list[int]:
    """Gives the positions of the weights in the file: its own, and then each variant's."""
    programs = {"": program}
    for kind in _NESTED:
        programs |= {_folder(kind, k): x for k, x in enumerate(getattr(program, kind))}
    members: dict[str, Any] = {}
    for folder, each in programs.items():
        members |= {folder + name: data for name, data in _members(each).items()}
    try:
        with replacing(path, durable) as file, zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
            return [_write_weights(archive, file, x, y.weights) for x, y in programs.items()]
    except OSError as error:
        raise Error(f"{path}: cannot write the file: {error.strerror}") from None


def _folder(kind: str, number: int) -> str:
    return f"{kind}/{number}/"


def _members(program: Program) -> dict[str, Any]:
    manifest, is_plain = asdict(program.manifest), program.is_native and not program.variants
    description = {
        "format": FORMAT,
        "version": NATIVE_VERSION if is_plain else VERSION,
        "manifest": {k: v for k, v in manifest.items() if v or k not in _SINCE_VERSION_2},
        "attachments": list(program.attachments),
        "notes": program.notes,
        "imports": {"kernels": program.kernels.imports, "runner": program.runner.imports},
    } | ({} if is_plain else {"files": list(program.files), "variants": len(program.variants)})
    return {
        "model.json": json.dumps(description).encode(),
        "kernels.bin": program.kernels.code,
        "runner.bin": program.runner.code,
        "steps.bin": program.steps.tobytes(),
        **{_FILES + name: memoryview(data) for name, data in program.files.items()},
        **{_ATTACHED + name: memoryview(data) for name, data in program.attachments.items()},
    }


def _write_weights(archive: zipfile.ZipFile, file: BinaryIO, folder: str, weights: Any) -> int:
    # Huge pages can map the weights only if the file has them on such a boundary.
    alignment = system.HUGE_PAGE if weights.nbytes >= 4 * system.HUGE_PAGE else _PAGE
    padding, name = folder + "padding", folder + "weights.bin"
    headers = 2 * _HEADER_BYTES + len(padding + name) + _ZIP64_FIELD_BYTES
    archive.writestr(zipfile.ZipInfo(padding), bytes(-(file.tell() + headers) % alignment))
    with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
        member.write(weights.data)
    return file.tell() - int(weights.nbytes)


def read(path: Path) -> Program:
    try:
        with path.open("rb") as file:
            return _read(file)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise Error(f"{path}: cannot read the file: {error.strerror}") from None
    except Exception as error:  # zipfile raises a dozen unrelated types for damaged headers.
        raise Error(f"{path}: the file is damaged ({error}); copy or compile it again") from None


def read_into_memory(path: Path) -> Program:
    """With its weights where a compile would have put them."""
    program = read(path)
    weights = system.allocate(program.weights.nbytes)
    weights[:] = program.weights
    return replace(program, weights=weights)


def is_saved_model(path: Path) -> bool:
    """Whether the file starts like one, even if it is damaged further on."""
    try:
        with path.open("rb") as file:
            return _has_signature(_archive_in(file))
    except (OSError, LookupError, struct.error):
        return False


def _has_signature(file: BinaryIO) -> bool:
    start = file.read(_HEADER_BYTES + len("model.json"))
    return start.startswith(b"PK") and start.endswith(b"model.json")


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self.file, self.start, self._size, self._at = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("cannot seek before the start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._at, 0)
        self.file.seek(self.start + self._at)
        data = self.file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def _archive_in(file: BinaryIO) -> Any:
    """The whole file, or in a shared library the section that holds the model."""
    size = os.fstat(file.fileno()).st_size
    if file.read(len(elf.SIGNATURE)) == elf.SIGNATURE:
        if section := elf.section_named(system.map_file(file, 0, size).data, SECTION):
            return _Window(file, section.offset, section.size)
    return _Window(file, 0, size)


def _read(whole: BinaryIO) -> Program:
    if not _has_signature(file := _archive_in(whole)):
        raise Error("this is not a saved Tilewright model; make one with `tilewright compile`")
    with zipfile.ZipFile(file) as archive:
        return _read_program(archive, file, "")


def _read_program(archive: zipfile.ZipFile, file: _Window, folder: str) -> Program:
    description = json.loads(archive.read(folder + "model.json"))
    if description.get("format") != FORMAT:
        raise Error("this archive is not a saved Tilewright model")
    if description["version"] not in range(1, VERSION + 1):
        raise Error(f"format version {description['version']} needs a newer Tilewright")
    manifest = _manifest(description["manifest"])
    kernels, runner = (
        Image(archive.read(f"{folder}{name}.bin"), description["imports"][name])
        for name in ("kernels", "runner")
    )
    steps = np.frombuffer(archive.read(folder + "steps.bin"), np.int64).copy()
    weights = _mapped(archive, file, folder + "weights.bin", _PAGE)
    files = {x: archive.read(folder + _FILES + x) for x in description.get("files", ())}
    parts, variants = (
        tuple(_read_program(archive, file, folder + _folder(kind, k)) for k in range(count))
        for kind, count in zip(
            _NESTED, (len(manifest.links), description.get("variants", 0)), strict=True
        )
    )
    attached = {x: _mapped(archive, file, _ATTACHED + x, 1) for x in description["attachments"]}
    notes = [KernelNote(*note) for note in description.get("notes", ())]
    return Program(
        manifest, kernels, runner, steps, weights, files, parts, attached, variants, notes
    )


def _mapped(archive: zipfile.ZipFile, file: _Window, name: str, alignment: int) -> Any:
    member = archive.getinfo(name)
    # Reading through checks the checksum without making the weights resident.
    with archive.open(member) as stream:
        while stream.read(_READ_BYTES):
            pass
    file.seek(member.header_offset + _HEADER_BYTES - 4)
    start = member.header_offset + _HEADER_BYTES + sum(struct.unpack("<HH", file.read(4)))
    if member.compress_type != zipfile.ZIP_STORED or start % alignment:
        raise Error("the archive was repacked, so its weights cannot be mapped; use the original")
    return system.map_file(file.file, file.start + start, member.file_size)


def _manifest(fields: dict[str, Any]) -> Manifest:
    for side in ("inputs", "outputs"):
        fields[side] = [
            TensorSpec(name, dtype, tuple(shape)) for name, dtype, shape in fields[side]
        ]
    fields["steps"] = [StepInfo(*step) for step in fields["steps"]]
    fields["nesting"] = fields["nesting"] and Nesting(*fields["nesting"])
    fields["links"] = [Link(*link) for link in fields.get("links", ())]
    if "device" in fields:
        kind, capability, kernels, images = fields["device"]
        fields["device"] = DeviceCode(kind, capability, [DeviceKernel(*x) for x in kernels], images)
    return Manifest(**fields)
