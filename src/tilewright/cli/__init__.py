"""The `tilewright` command."""

import sys
import warnings

from tilewright.cli import interrupts
from tilewright.cli.commands import app
from tilewright.errors import Error


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"tilewright: warning: {message}\n"
    interrupts.exit_if_unanswered()
    try:
        app(prog_name="tilewright")
    except Error as error:
        sys.exit(f"tilewright: error: {error}")
