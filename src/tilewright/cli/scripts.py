"""The command that runs a program for TVM."""

import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from tilewright.errors import Error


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
