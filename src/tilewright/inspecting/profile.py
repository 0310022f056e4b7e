"""Times each kernel of a model."""

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import observing, pipeline
from tilewright.bench import peak, timing
from tilewright.errors import Error
from tilewright.program.listing import Assembled
from tilewright.runtime.files import replacing
from tilewright.runtime.model import Model
from tilewright.runtime.program import KernelNote, Program
from tilewright.target import Target, parse_target
from tilewright.target.cpu import INSTRUCTION_SETS

_LEAST_RUNS, _MOST_LAYER_CHARACTERS = 3, 60
HEADINGS = ("#", "µs", "time", "of peak", "algorithm", "kernel", "layers")


@dataclass(frozen=True)
class Row:
    """One kernel's call. `multiply_adds` is 0 where it has none, or they are not known."""

    number: int
    kernel: str
    layers: list[str]
    seconds: float
    multiply_adds: int
    note: KernelNote

    @property
    def algorithm(self) -> str:
        return self.note.algorithm

    @property
    def rate(self) -> float:
        return self.multiply_adds / self.seconds if self.seconds else 0


@dataclass(frozen=True)
class Profile:
    """`rows` are in the order that they run. `peak` is in float32 multiply-adds a second."""

    model: Model
    rows: list[Row]
    peak: float | None
    assembled: list[Assembled] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    @property
    def summary(self) -> str:
        text = f"{len(self.rows)} kernel(s) take {self.seconds * 1e3:.3f} ms"
        if not self.peak:
            return f"{text}."
        peak = f"{self.peak / 5e8:.0f} GFLOP/s"
        return f"{text} on {self.model.threads} thread(s), whose float32 peak is {peak}."

    def table(self) -> list[tuple[Row, list[str]]]:
        """The cells under `HEADINGS`, slowest first."""
        total, table = self.seconds or 1, []
        for row in sorted(self.rows, key=lambda row: -row.seconds):
            cells = [str(row.number), f"{row.seconds * 1e6:.1f}", f"{row.seconds / total:.1%}"]
            cells.append(f"{row.rate / self.peak:.0%}" if self.peak and row.rate else "")
            table.append((row, [*cells, row.algorithm, row.kernel, ", ".join(row.layers)]))
        return table

    def __str__(self) -> str:
        lines = [list(HEADINGS), *([*map(printable, cells)] for _, cells in self.table())]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

        def shown(cells: list[str]) -> str:
            pads = [str.rjust] * 4 + [str.ljust] * 2
            padded = [pad(x, width) for pad, x, width in zip(pads, cells, widths, strict=False)]
            cut = "…" * (len(cells[-1]) > _MOST_LAYER_CHARACTERS)
            return "  ".join([*padded, cells[-1][:_MOST_LAYER_CHARACTERS] + cut]).rstrip()

        return "\n".join([*map(shown, lines), self.summary])

    def __repr__(self) -> str:
        return f"<profile: {self.summary}>"

    def save(self, path: str | os.PathLike[str], title: str = "A model") -> None:
        """Writes one HTML page, which needs no other file."""
        from tilewright.inspecting.page import page_of

        page = page_of(self, title).encode(errors="replace")
        try:
            with replacing(Path(path).expanduser()) as file:
                file.write(page)
        except OSError as error:
            raise Error(f"{path}: cannot write the file: {error.strerror}") from None


def printable(text: str) -> str:
    """A name cannot then steer a terminal."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def _notes(program: Program) -> Iterator[KernelNote]:
    """Another engine's part has none, and nor has a file that was saved without them."""
    first = 0
    for part in program.parts or [program]:
        notes = part.notes or [KernelNote()] * len(part.manifest.steps)
        for note in notes:
            blocks = [] if program.parts else note.blocks
            yield note._replace(after=[first + k for k in note.after], blocks=blocks)
        first += len(notes)


def host_of(model: Model) -> Target | None:
    if not model.program.is_native:
        return None
    features = set(model.program.manifest.features)
    name = next(name for name, isa in INSTRUCTION_SETS.items() if features >= set(isa.features))
    return parse_target(name, model.threads)


def profile(model: Model, feed: Mapping[str, Any] | None, seconds: float) -> Profile:
    typical = timing.random_feed(model)
    feed = typical if feed is None else feed
    model.time_steps(feed)
    runs: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < _LEAST_RUNS or time.perf_counter() < deadline:
        runs.append([each for _, each in model.time_steps(feed)])
    # Work is counted only for the sizes that the kernels were cut for.
    is_typical = all(tuple(np.shape(feed[name])) == x.shape for name, x in typical.items())
    steps = zip(model.program.manifest.steps, np.median(runs, axis=0).tolist(), strict=True)
    rows = []
    for number, note in enumerate(_notes(model.program)):
        own = list(itertools.islice(steps, note.steps))
        kernel, layers, _ = own[0][0] if own else ("nothing", [], 0)
        work = sum(step.multiply_adds for step, _ in own) * is_typical
        rows.append(Row(number, kernel, list(layers), sum(x for _, x in own), work, note))
    host = host_of(model)
    return Profile(model, rows, peak.multiply_adds_per_second(host) if host else None)


def inspect(
    model: Any, feed: Mapping[str, Any] | None = None, seconds: float = 1, **options: Any
) -> Profile:
    """Compiles with `options` and profiles. Its page then has each kernel's loops and assembly."""
    with observing.observed_by(recording(assembled := list[Assembled]())):
        compiled = pipeline.compile(model, **options)
    return replace(profile(compiled, feed, seconds), assembled=assembled)


def recording(assembled: list[Assembled]) -> observing.Observer:
    return lambda stage, result: assembled.extend([result] * isinstance(result, Assembled))
