"""The table of commands. Each only reads its arguments, calls the library and prints."""

from typing import Annotated

import typer

import tilewright
from tilewright.cli import building, compression, running, scripts, serving, tuning

app = typer.Typer(
    help="Compiles deep-learning models to native code.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


app.command("compile")(building.compile_command)
app.command()(building.export)
app.command()(running.run)
app.command()(running.inspect)
app.command()(running.bench)
app.command()(tuning.tune)
app.command()(compression.compress)
app.command()(serving.serve)
app.command()(tuning.merge)
app.command()(tuning.records)
app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})(
    scripts.tvm
)
