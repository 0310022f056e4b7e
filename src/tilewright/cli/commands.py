"""The commands. Each only reads its arguments, calls the library and prints."""

import runpy
import sys
import time
import traceback
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright
from tilewright import observing
from tilewright.bench import peers, timing
from tilewright.cli import arrays, compression, serving
from tilewright.cli.options import (
    Precision,
    Shapes,
    Target,
    Threads,
    Tuning,
    check_output,
    model_files,
    parse_pins,
    track,
)
from tilewright.database import Database
from tilewright.errors import Error, TuningWarning
from tilewright.runtime import saved
from tilewright.runtime.model import Model
from tilewright.runtime.program import TensorSpec

app = typer.Typer(
    help="Compiles deep-learning models to native code.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

AnyModel = Annotated[
    Path, typer.Argument(help="An ONNX or .pt2 file, or a model saved by `compile`.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="FILE.npy, NAME=FILE.npy or FILE.npz. May be repeated."),
]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"tilewright {tilewright.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command("compile")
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
    _open(model, target, threads, shape, precision, database).save(output)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB, in {time.perf_counter() - start:.1f} s")


@app.command()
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
        opened = _open(model, target, threads, shape, precision, database)
    header = tilewright.export(opened, output, name=name, cc=cc)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB, with {header}")


@app.command()
def run(
    model: AnyModel,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="FILE.npz, or FILE.npy for a single output."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Name the first node that differs from ONNX Runtime.")
    ] = False,
    target: Target = None,
    threads: Threads = None,
    shape: Shapes = None,
    precision: Precision = None,
    database: Tuning = None,
) -> None:
    """Run a model on arrays from files. Without --output, print the results."""
    if output is not None:
        arrays.check_ending(output)
        check_output(output, [model, *(arrays.split(text)[1] for text in inputs or ())])
    if check and (saved.is_saved_model(model) or model.suffix == ".pt2"):
        raise Error(f"ONNX Runtime cannot read {model}; give the ONNX file with --check")
    opened = _open(model, target, threads, shape, precision, database)
    is_random = check and not inputs
    feed = timing.random_feed(opened) if is_random else arrays.read(inputs or (), opened)
    results = opened.run(feed)
    if output is not None:
        arrays.write(output, results)
    for name, array in results.items():
        print(TensorSpec(name, array.dtype.name, array.shape))
        if output is None and not check:
            print(array)
    if check:
        from tilewright.cli import checking

        def compile_part(part: Any) -> Model:
            with warnings.catch_warnings(action="ignore", category=TuningWarning):
                return _compile(part, target, threads, shape, precision, database)

        checking.check(model, feed, results, precision or "float32", compile_part)


@app.command()
def inspect(
    model: AnyModel,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="FILE.html: also write a page.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time it.")] = 1,
    target: Target = None,
    threads: Threads = None,
    shape: Shapes = None,
    precision: Precision = None,
    database: Tuning = None,
) -> None:
    """Show each kernel's layers, time and algorithm, on random inputs unless some are given."""
    from tilewright.inspecting.profile import recording

    if output is not None:
        if output.suffix.lower() not in (".html", ".htm"):
            raise Error(f"{output}: a page's name ends in .html")
        check_output(output, [*model_files(model), database or model])
    with observing.observed_by(recording(assembled := list[Any]())):
        opened = _open(model, target, threads, shape, precision, database)
    profile = opened.profile(arrays.read(inputs, opened) if inputs else None, seconds)
    if output is not None:
        replace(profile, assembled=assembled).save(output, model.name)
    print(profile)


@app.command()
def bench(
    model: AnyModel,
    against: Annotated[
        str, typer.Option(help="Engines to compare with: onnxruntime,openvino.")
    ] = "",
    inputs: Inputs = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to time each engine.")
    ] = 2,
    target: Target = None,
    threads: Threads = None,
    shape: Shapes = None,
    precision: Precision = None,
    database: Tuning = None,
) -> None:
    """Time a model, on random inputs unless some are given, and check it against other engines."""
    names = list(dict.fromkeys(against.replace(",", " ").split()))
    if unknown := [name for name in names if name not in peers.PEERS]:
        raise Error(f"unknown engine {unknown[0]!r}; --against takes {','.join(peers.PEERS)}")
    if names and saved.is_saved_model(model):
        raise Error(f"other engines cannot read {model}; give the ONNX file with --against")
    start = time.perf_counter()
    opened = _open(model, target, threads, shape, precision, database)
    print(f"{model}: ready in {time.perf_counter() - start:.1f} s, {opened.threads} thread(s)")
    feed = arrays.read(inputs, opened) if inputs else timing.random_feed(opened)
    for name, array in feed.items():
        print(TensorSpec(name, array.dtype.name, array.shape))
    results = timing.compare(opened, model, names, feed, seconds, track)
    for name, result in results.items():
        line = f"{name:<12}{result.seconds * 1e3:10.3f} ms"
        if name != timing.OURS:
            ratio = result.seconds / results[timing.OURS].seconds
            line += (
                f"   Tilewright is {ratio:.2f}x as fast; outputs differ by {result.difference:.1e}"
            )
        print(line)
    from tilewright.bench.tolerance import allowed_error

    worst, result = max(results.items(), key=lambda item: item[1].difference)
    allowed = allowed_error(precision or "float32", result.difference, model, feed)
    if result.difference > allowed:
        raise Error(f"the outputs differ from {worst}'s by over {allowed:.2g} (relative L2)")


@app.command()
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
    from tilewright.cli import tuning

    if not model.is_file() or saved.is_saved_model(model):
        raise Error(f"{model} is not an ONNX or .pt2 file")
    database = database or model.parent / f"{model.stem}.tuning.db"
    if output is not None:
        if output.resolve() == database.resolve():
            raise Error(f"{output} is also the database; choose another --output")
        check_output(output, [*model_files(model), database])
    with tuning.live_progress() as progress:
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
    tuning.print_result(tuned.report, database)
    if output is not None:
        tuned.save(output)


app.command()(compression.compress)
app.command()(serving.serve)


@app.command()
def merge(
    database: Annotated[Path, typer.Argument(help="It is made if it does not exist.")],
    others: Annotated[list[Path], typer.Argument(help="They are left as they are.")],
) -> None:
    """Add the records of other tuning databases to one."""
    for path in others:
        with Database(path, must_exist=True) as other, Database(database) as opened:
            opened.merge(other)


@app.command()
def records(database: Annotated[Path, typer.Argument(help="A tuning database.")]) -> None:
    """Print every record of a tuning database as a line of JSON."""
    with Database(database, must_exist=True) as opened:
        print(*opened.export(), sep="\n")


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def tvm(
    script: Annotated[Path, typer.Argument(help="A Python program that imports tvm.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to it.")] = None,
) -> None:
    """Run a program that was written for Apache TVM."""
    from tilewright.tvm import install

    if not script.is_file():
        raise Error(f"{script}: there is no such file")
    install()
    sys.argv = [str(script), *(arguments or ())]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Error:
        # The line of the program that failed matters as much as the message.
        traceback.print_exc()
        raise typer.Exit(1) from None


def _compile(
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


def _open(
    path: Path,
    target: str | None,
    threads: int | None,
    shapes: list[str] | None,
    precision: str | None,
    database: Path | None,
) -> Model:
    if not saved.is_saved_model(path):
        return _compile(path, target, threads, shapes, precision, database)
    if target or shapes or precision or database:
        raise Error(f"{path} is already compiled, so options for compiling do not apply")
    return tilewright.load(path, threads)
