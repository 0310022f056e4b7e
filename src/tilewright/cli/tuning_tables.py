"""Shows how tuning goes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tilewright.tuning.model import Report

_MOST_LIVE_ROWS = 15


def _table(report: Report, most_rows: int | None = None) -> Table:
    title = f"{report.trials} trials in {report.seconds:.0f} s"
    title += f"; the kernels alone suggest {report.expected_gain:.2f}x"
    table = Table("kernel", title=title, box=None)
    for heading in ("calls", "trials", "default µs", "best µs"):
        table.add_column(heading, justify="right", no_wrap=True)
    for task in report.tasks[:most_rows]:
        times = (task.default_seconds, task.best_seconds)
        shown = (f"{seconds * 1e6:.1f}" if task.trials else "" for seconds in times)
        table.add_row(Text(task.name), str(task.calls), str(task.trials), *shown)
    return table


@contextmanager
def live_progress() -> Iterator[Callable[[Report], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    # A thread that redraws would disturb the measuring.
    with Live(
        "Compiling", console=Console(stderr=True), transient=True, auto_refresh=False
    ) as live:
        live.refresh()
        yield lambda report: live.update(_table(report, _MOST_LIVE_ROWS), refresh=True)


def print_result(report: Report, database: Path) -> None:
    Console().print(_table(report))
    if report.tuned_kernels:
        print(
            f"{report.tuned_kernels} tuned kernel(s) make it {report.measured_gain:.2f}x as fast."
        )
    else:
        print("Nothing clearly beat the default schedules in the whole model, so they stay.")
    print(f"The records are in {database}.")
