"""The command that compresses a model."""

from pathlib import Path
from typing import Annotated

import typer

import tilewright
from tilewright.cli import options
from tilewright.errors import Error
from tilewright.runtime import saved
from tilewright.runtime.files import replacing


def compress(
    model: Annotated[Path, typer.Argument(help="An ONNX or .pt2 file.")],
    data: Annotated[
        Path, typer.Option(help="An .npz file of typical inputs, stacked along the first axis.")
    ],
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            help="FILE.tw, or FILE.onnx for QDQ. May be repeated. Default: MODEL.small.tw.",
        ),
    ] = None,
    quantize: Annotated[
        str, typer.Option(help="int8, int8-weights, int4-weights or none.")
    ] = "int8",
    prune: Annotated[float, typer.Option(help="The share of channels to remove.")] = 0,
    latency_ms: Annotated[float | None, typer.Option(help="Prune until a call takes this.")] = None,
    distill: Annotated[bool, typer.Option("--distill", help="Train it. Needs torch.")] = False,
    epochs: Annotated[int | None, typer.Option(min=1, help="Distil for so many.")] = None,
    max_error: Annotated[
        str | None, typer.Option(help="Relative L2; 0.05 by default. With none, it only reports.")
    ] = None,
    calibration: Annotated[str, typer.Option(help="mse, minmax, percentile or kl.")] = "mse",
    per_tensor: Annotated[
        bool, typer.Option("--per-tensor", help="One fixed scale for each activation.")
    ] = False,
    plan: Annotated[Path | None, typer.Option(help="Used if it exists, or else written.")] = None,
    track: Annotated[
        list[str] | None, typer.Option(help="An operator or a pattern of names, to compare.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write the report there, as JSON.")
    ] = None,
    target: options.Target = None,
    threads: options.Threads = None,
    shape: options.Shapes = None,
    precision: options.Precision = None,
    database: options.Tuning = None,
) -> None:
    """Quantise, prune and distil a model, and say what that cost."""
    if saved.is_saved_model(model):
        raise Error(f"{model} is already compiled; give the ONNX file")
    outputs = output or [model.parent / f"{model.stem}.small.tw"]
    written = [*outputs, *filter(None, (report, plan))]
    for path in written:
        options.check_output(path, [*options.model_files(model), data, database or model])
    if len({path.resolve() for path in written}) < len(written):
        raise Error("two of the outputs, the report and the plan are one file")
    small = tilewright.compress(
        model,
        data,
        quantize=None if quantize.lower() == "none" else quantize,
        prune=prune,
        latency=latency_ms and latency_ms / 1e3,
        distill=epochs or distill,
        calibration=calibration,
        per_tensor=per_tensor,
        plan=plan,
        track=track or False,
        target=target or "cpu",
        threads=threads,
        shapes=options.parse_pins(shape),
        precision=precision or "float32",
        database=database,
        progress=options.track,
        **{} if max_error is None else {"max_error": _limit(max_error)},  # type: ignore[arg-type]
    )
    print(small.report)
    # A model that ONNX cannot express must not cost the saved one.
    for path in sorted(outputs, key=lambda path: path.suffix.lower() == ".onnx"):
        (small.export_onnx if path.suffix.lower() == ".onnx" else small.save)(path)
        print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")
    if report:
        try:
            with replacing(report) as file:
                file.write(small.report.to_json().encode())
        except OSError as error:
            raise Error(f"{report}: cannot write the file: {error.strerror}") from None


def _limit(text: str) -> float | None:
    try:
        return None if text.strip().lower() == "none" else float(text)
    except ValueError:
        raise Error(f"--max-error must be a number such as 0.05, or none, not {text!r}") from None
