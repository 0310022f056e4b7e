"""The options that several commands take, and their checks."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from tilewright.errors import Error
from tilewright.progress import Item

AnyModel = Annotated[
    Path, typer.Argument(help="An ONNX or .pt2 file, or a model saved by `compile`.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="FILE.npy, NAME=FILE.npy or FILE.npz. May be repeated."),
]
Threads = Annotated[int | None, typer.Option(help="Default: the cores that this process may use.")]
Target = Annotated[
    str | None,
    typer.Option(
        help="cpu (the default), cuda, opencl, tensorrt, avx2, 'llvm -mcpu=...' and so on."
        " To compile or export for several CPUs, put commas between them."
    ),
]
Precision = Annotated[
    str | None, typer.Option(help="float32 (the default), or fast: about 11 bits in products.")
]
Tuning = Annotated[
    Path | None, typer.Option("--database", help="Use the schedules that `tune` stored there.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="Pins a symbolic size (batch=1) or an input (x=1x3x224x224)."),
]


def model_files(model: Path) -> list[Path]:
    """With those that may hold its weights."""
    return [model, Path(f"{model}.data"), Path(f"{model}_data")]


def parse_pins(texts: list[str] | None) -> dict[str, int | list[int]]:
    return dict(map(_parse_pin, texts or ()))


def _parse_pin(text: str) -> tuple[str, int | list[int]]:
    name, _, value = text.rpartition("=")
    sizes = re.split(r"[x,]", value.replace(" ", "").strip("[]()").rstrip(","))
    if not name.strip() or not all(size.isdecimal() for size in sizes):
        raise Error(f"--shape {text!r} should look like batch=1 or input=1x3x224x224")
    return name.strip(), int(value) if value.strip().isdecimal() else list(map(int, sizes))


def check_output(output: Path, sources: Iterable[Path]) -> None:
    if not output.parent.is_dir():
        raise Error(f"{output}: the folder {output.parent} does not exist")
    if output.exists() and any(path.exists() and output.samefile(path) for path in sources):
        raise Error(f"{output} is also an input; choose another --output")


def track(items: Sequence[Item], title: str, /) -> Iterable[Item]:
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, title, console=Console(stderr=True), transient=True, auto_refresh=False)
