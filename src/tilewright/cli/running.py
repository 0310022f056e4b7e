"""The commands that run a model: `run`, `inspect` and `bench`."""

import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright import observing
from tilewright.bench import peers, timing
from tilewright.cli import arrays
from tilewright.cli.opening import compile_model, open_model
from tilewright.cli.options import (
    AnyModel,
    Inputs,
    Precision,
    Shapes,
    Target,
    Threads,
    Tuning,
    check_output,
    model_files,
    track,
)
from tilewright.errors import Error, TuningWarning
from tilewright.runtime import saved
from tilewright.runtime.model import Model
from tilewright.runtime.program import TensorSpec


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
    opened = open_model(model, target, threads, shape, precision, database)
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
                return compile_model(part, target, threads, shape, precision, database)

        checking.check(model, feed, results, precision or "float32", compile_part)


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
        opened = open_model(model, target, threads, shape, precision, database)
    profile = opened.profile(arrays.read(inputs, opened) if inputs else None, seconds)
    if output is not None:
        replace(profile, assembled=assembled).save(output, model.name)
    print(profile)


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
    opened = open_model(model, target, threads, shape, precision, database)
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
