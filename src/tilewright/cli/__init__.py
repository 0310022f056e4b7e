"""The `tilewright` command."""

import sys
import warnings

from tilewright.cli.commands import app
from tilewright.errors import Error


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"tilewright: warning: {message}\n"
    try:
        app(prog_name="tilewright")
    except Error as error:
        sys.exit(f"tilewright: error: {error}")
