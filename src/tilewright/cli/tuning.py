"""The commands that make and read tuning databases: `tune`, `merge` and `records`."""

from pathlib import Path
from typing import Annotated

import typer

import tilewright
from tilewright.cli.options import (
    Precision,
    Shapes,
    Target,
    Threads,
    check_output,
    model_files,
    parse_pins,
)
from tilewright.database import Database
from tilewright.errors import Error
from tilewright.runtime import saved


def tune(
    model: Annotated[Path, typer.Argument(help="An ONNX or .pt2 file.")],
    budget: Annotated[float, typer.Option(help="Seconds.")] = 60,
    database: Annotated[
        Path | None, typer.Option(help="Default: MODEL with the ending .tuning.db.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also save the compiled model.")
    ] = None,
    target: Target = None,
    threads: Threads = None,
    shape: Shapes = None,
    precision: Precision = None,
    cluster: Annotated[
        str | None, typer.Option(help="A Dask scheduler, such as tls://host:8786.")
    ] = None,
) -> None:
    """Search for faster schedules. Running it again goes on from where it was."""
    from tilewright.cli import tuning_tables

    if not model.is_file() or saved.is_saved_model(model):
        raise Error(f"{model} is not an ONNX or .pt2 file")
    database = database or model.parent / f"{model.stem}.tuning.db"
    if output is not None:
        if output.resolve() == database.resolve():
            raise Error(f"{output} is also the database; choose another --output")
        check_output(output, [*model_files(model), database])
    with tuning_tables.live_progress() as progress:
        tuned = tilewright.tune(
            model,
            budget=budget,
            database=database,
            target=target or "cpu",
            threads=threads,
            shapes=parse_pins(shape),
            precision=precision or "float32",
            cluster=cluster,
            progress=progress,
        )
    tuning_tables.print_result(tuned.report, database)
    if output is not None:
        tuned.save(output)


def merge(
    database: Annotated[Path, typer.Argument(help="It is made if it does not exist.")],
    others: Annotated[list[Path], typer.Argument(help="They are left as they are.")],
) -> None:
    """Add the records of other tuning databases to one."""
    for path in others:
        with Database(path, must_exist=True) as other, Database(database) as opened:
            opened.merge(other)


def records(database: Annotated[Path, typer.Argument(help="A tuning database.")]) -> None:
    """Print every record of a tuning database as a line of JSON."""
    with Database(database, must_exist=True) as opened:
        print(*opened.export(), sep="\n")
