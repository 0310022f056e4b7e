"""Gives a command its model: compiled with the options that were typed, or loaded."""

from pathlib import Path
from typing import Any

import tilewright
from tilewright.cli.options import (
    parse_pins,
    track,
)
from tilewright.errors import Error
from tilewright.runtime import saved
from tilewright.runtime.model import Model


def compile_model(
    source: Any,
    target: str | None,
    threads: int | None,
    shapes: list[str] | None,
    precision: str | None,
    database: Path | None,
) -> Model:
    pins = parse_pins(shapes)
    return tilewright.compile(
        source,
        target=target or "cpu",
        threads=threads,
        shapes=pins,
        precision=precision or "float32",
        database=database,
        progress=track,
    )


def open_model(
    path: Path,
    target: str | None,
    threads: int | None,
    shapes: list[str] | None,
    precision: str | None,
    database: Path | None,
) -> Model:
    if not saved.is_saved_model(path):
        return compile_model(path, target, threads, shapes, precision, database)
    if target or shapes or precision or database:
        raise Error(f"{path} is already compiled, so options for compiling do not apply")
    return tilewright.load(path, threads)
