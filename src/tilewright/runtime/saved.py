"""The saved-model file: an uncompressed ZIP archive whose weights are aligned for mapping."""

import json
import struct
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import system
from tilewright.runtime.files import replacing
from tilewright.runtime.nesting import Nesting
from tilewright.runtime.program import (
    DeviceCode,
    DeviceKernel,
    Image,
    Link,
    Manifest,
    Program,
    StepInfo,
    TensorSpec,
)

FORMAT, VERSION = "tilewright-model", 2
# A model for the CPU alone needs nothing newer, so every release reads it.
NATIVE_VERSION = 1

_HEADER_BYTES, _ZIP64_FIELD_BYTES = 30, 20
_PAGE = 4096
_ATTACHED, _FILES = "attached/", "files/"
_SINCE_VERSION_2 = ("device", "engine", "links", "results")
_READ_BYTES = 1 << 18


def write(program: Program, path: Path) -> None:
    programs = {"": program} | {_folder(k): part for k, part in enumerate(program.parts)}
    members: dict[str, Any] = {}
    for folder, each in programs.items():
        members |= {folder + name: data for name, data in _members(each).items()}
    try:
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
            for folder, each in programs.items():
                _write_weights(archive, file, folder, each.weights)
    except OSError as error:
        raise Error(f"{path}: cannot write the file: {error.strerror}") from None


def _folder(part: int) -> str:
    return f"parts/{part}/"


def _members(program: Program) -> dict[str, Any]:
    manifest = asdict(program.manifest)
    description = {
        "format": FORMAT,
        "version": NATIVE_VERSION if program.is_native else VERSION,
        "manifest": {k: v for k, v in manifest.items() if v or k not in _SINCE_VERSION_2},
        "attachments": list(program.attachments),
        "imports": {"kernels": program.kernels.imports, "runner": program.runner.imports},
    } | ({} if program.is_native else {"files": list(program.files)})
    return {
        "model.json": json.dumps(description).encode(),
        "kernels.bin": program.kernels.code,
        "runner.bin": program.runner.code,
        "steps.bin": program.steps.tobytes(),
        **{_FILES + name: memoryview(data) for name, data in program.files.items()},
        **{_ATTACHED + name: memoryview(data) for name, data in program.attachments.items()},
    }


def _write_weights(archive: zipfile.ZipFile, file: BinaryIO, folder: str, weights: Any) -> None:
    # Huge pages can map the weights only if the file has them on such a boundary.
    alignment = system.HUGE_PAGE if weights.nbytes >= 4 * system.HUGE_PAGE else _PAGE
    padding, name = folder + "padding", folder + "weights.bin"
    headers = 2 * _HEADER_BYTES + len(padding + name) + _ZIP64_FIELD_BYTES
    archive.writestr(zipfile.ZipInfo(padding), bytes(-(file.tell() + headers) % alignment))
    with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
        member.write(weights.data)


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


def is_saved_model(path: Path) -> bool:
    """Whether the file starts like one, even if it is damaged further on."""
    try:
        with path.open("rb") as file:
            return _has_signature(file)
    except OSError:
        return False


def _has_signature(file: BinaryIO) -> bool:
    start = file.read(_HEADER_BYTES + len("model.json"))
    return start.startswith(b"PK") and start.endswith(b"model.json")


def _read(file: BinaryIO) -> Program:
    if not _has_signature(file):
        raise Error("this is not a saved Tilewright model; make one with `tilewright compile`")
    with zipfile.ZipFile(file) as archive:
        return _read_program(archive, file, "")


def _read_program(archive: zipfile.ZipFile, file: BinaryIO, folder: str) -> Program:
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
    parts = [_read_program(archive, file, folder + _folder(k)) for k in range(len(manifest.links))]
    attached = {x: _mapped(archive, file, _ATTACHED + x, 1) for x in description["attachments"]}
    return Program(manifest, kernels, runner, steps, weights, files, tuple(parts), attached)


def _mapped(archive: zipfile.ZipFile, file: BinaryIO, name: str, alignment: int) -> Any:
    member = archive.getinfo(name)
    # Reading through checks the checksum without making the weights resident.
    with archive.open(member) as stream:
        while stream.read(_READ_BYTES):
            pass
    file.seek(member.header_offset + _HEADER_BYTES - 4)
    start = member.header_offset + _HEADER_BYTES + sum(struct.unpack("<HH", file.read(4)))
    if member.compress_type != zipfile.ZIP_STORED or start % alignment:
        raise Error("the archive was repacked, so its weights cannot be mapped; use the original")
    return system.map_file(file, start, member.file_size)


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
