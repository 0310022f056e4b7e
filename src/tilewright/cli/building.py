"""The commands that write a compiled model: `compile` and `export`."""

import time
from pathlib import Path
from typing import Annotated

import typer

import tilewright
from tilewright.cli.opening import open_model
from tilewright.cli.options import (
    AnyModel,
    Precision,
    Shapes,
    Target,
    Threads,
    Tuning,
    check_output,
    model_files,
)
from tilewright.errors import Error
from tilewright.runtime import saved
from tilewright.runtime.model import Model


def compile_command(
    model: Annotated[Path, typer.Argument(help="An ONNX or .pt2 file.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: MODEL with the ending .tw.")
    ] = None,
    target: Target = None,
    threads: Threads = None,
    shape: Shapes = None,
    precision: Precision = None,
    database: Tuning = None,
) -> None:
    """Compile a model and save it."""
    start = time.perf_counter()
    if saved.is_saved_model(model):
        raise Error(f"{model} is already compiled; give the ONNX file")
    output = output or model.parent / f"{model.stem}.tw"
    check_output(output, [*model_files(model), database or model])
    open_model(model, target, threads, shape, precision, database).save(output)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB, in {time.perf_counter() - start:.1f} s")


def export(
    model: AnyModel,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="NAME.so, or NAME.a for a static one.")
    ],
    name: Annotated[
        str | None, typer.Option(help="Starts each function's name. Default: NAME.")
    ] = None,
    cc: Annotated[
        str | None, typer.Option(help="The command that links. Default: cc, or Zig's.")
    ] = None,
    target: Target = None,
    threads: Threads = None,
    shape: Shapes = None,
    precision: Precision = None,
    database: Tuning = None,
) -> None:
    """Write a model as a C library, with its header."""
    from tilewright.deploy.library import check_export

    check_output(output, [*model_files(model), database or model])
    check_export(output, name)
    if saved.is_saved_model(model) and not (target or shape or precision or database):
        # It may be for another machine.
        opened = Model(saved.read(model))
    else:
        opened = open_model(model, target, threads, shape, precision, database)
    header = tilewright.export(opened, output, name=name, cc=cc)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB, with {header}")
