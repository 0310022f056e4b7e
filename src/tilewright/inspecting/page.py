"""A profile as one HTML page, with no script in it."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

from tilewright.bench import peak
from tilewright.inspecting import charts
from tilewright.inspecting.markup import tag
from tilewright.inspecting.profile import HEADINGS, Profile
from tilewright.loop.printer import show
from tilewright.loop.stmt import Function
from tilewright.program.listing import listing
from tilewright.target import Target

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --ink: #2f7ed8; --rule: #8884 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em }
h1, h3, p, td { overflow-wrap: anywhere } h2 { margin-top: 1.6em } h3 { font-size: 1em }
a { color: var(--ink) } nav a { margin-right: 1.2em }
.scroll, pre { max-height: 32em; overflow: auto; border: 1px solid var(--rule) }
pre { padding: .6em; font-size: 12px } summary { cursor: pointer }
table { border-collapse: collapse; width: 100% } th { position: sticky; top: 0; background: Canvas }
td, th { padding: .2em .6em; text-align: left; border-bottom: 1px solid var(--rule) }
.number { text-align: right; white-space: nowrap } td { vertical-align: top }
td:not(.number) { min-width: 11em }
svg { display: block; fill: var(--ink) } svg text { fill: CanvasText; font-size: 12px }
path { fill: none } .grid { stroke: var(--rule) } .edge { stroke: #888 }
.roof { stroke: #d9622b; stroke-width: 2 } .soft { fill-opacity: .45; stroke: var(--ink) }
"""


def _table(
    headings: Sequence[str], rows: Iterable[Sequence[Element | str]], numbers: range
) -> Element:
    def line(name: str, cells: Sequence[Element | str]) -> Element:
        marked = (tag(name, x, class_="number" * (k in numbers)) for k, x in enumerate(cells))
        return tag("tr", *marked)

    table = tag("table", line("th", headings), *(line("td", cells) for cells in rows))
    return tag("div", table, class_="scroll")


def _kernels(profile: Profile) -> Iterator[Element]:
    yield tag("p", "Winograd's method and integer products can pass the float32 peak.")
    linked: list[list[Element | str]] = [
        [tag("a", cells[0], href=f"#kernel-{row.number}"), *cells[1:]]
        for row, cells in profile.table()
    ]
    yield _table(HEADINGS, linked, range(4))


def _graph(profile: Profile) -> Iterator[Element]:
    if profile.rows:
        yield tag("p", "The kernels in order, each with its time and the results that it reads.")
        yield tag("div", charts.fused_graph(profile.rows), class_="scroll")


def _roofline(profile: Profile) -> Iterator[Element]:
    if profile.peak and (rows := [row for row in profile.rows if row.rate and row.note.nbytes]):
        bandwidth = peak.bytes_per_second(profile.model.threads)
        text = f"The slope is main memory, at {bandwidth / 1e9:.0f} GB/s. A kernel above it has its"
        yield tag("p", f"{text} data in cache. Larger dots take more time.")
        yield charts.roofline(rows, profile.peak, bandwidth)


def _arena(profile: Profile) -> Iterator[Element]:
    ends = (offset + size for row in profile.rows for offset, size, _ in row.note.blocks)
    if nbytes := max(ends, default=0):
        yield tag("p", f"Where each tensor lies while it is needed, in {nbytes / 1e6:.3g} MB.")
        yield charts.arena(profile.rows, nbytes)


def _tuning(profile: Profile) -> Iterator[Element]:
    report = getattr(profile.model, "report", None)
    if report is not None and hasattr(report, "tasks"):
        gain = f"make it {report.measured_gain:.2f}x as fast" if report.tuned_kernels else "won"
        yield tag("p", f"In {report.trials} trials, {report.tuned_kernels} tuned kernel(s) {gain}.")
        rows = [
            [x.name, str(x.trials), f"{x.default_seconds * 1e6:.1f}", f"{x.best_seconds * 1e6:.1f}"]
            for x in report.tasks
            if x.trials
        ]
        yield _table(("kernel", "trials", "default µs", "best µs"), rows, range(1, 4))
    elif tuned := [str(row.number) for row in profile.rows if row.note.is_tuned]:
        yield tag("p", f"These kernels have schedules from a database: {', '.join(tuned)}.")


def _compression(profile: Profile) -> Iterator[Element]:
    report = getattr(profile.model, "report", None)
    if report is not None and hasattr(report, "layers"):
        yield tag("pre", str(report))
        rows = [
            [x.name, x.precision, str(x.original_channels), str(x.channels)] for x in report.layers
        ]
        yield _table(("layer", "precision", "channels before", "after"), rows, range(2, 4))


def _functions(profile: Profile) -> Iterator[tuple[Function, Target] | None]:
    """One for each row."""
    program = profile.model.program
    for part in program.parts or [program]:
        found = next((x for x in profile.assembled if x.program.notes is part.notes), None)
        if found:
            yield from ((function, found.target) for function in found.functions)
        else:
            yield from [None] * len(part.notes or part.manifest.steps)


def _code(profile: Profile) -> Iterator[Element]:
    if not profile.assembled:
        yield tag("p", "For loops and assembly, inspect the file that this was compiled from.")
    first: dict[Function, int] = {}
    for row, source in zip(profile.rows, _functions(profile), strict=True):
        yield tag("h3", f"{row.number}: {row.kernel}", id=f"kernel-{row.number}")
        yield tag("p", f"{row.seconds * 1e6:.1f} µs; {', '.join(row.layers)}")
        if source and (twin := first.setdefault(source[0], row.number)) != row.number:
            yield tag("p", "Its code is that of ", tag("a", str(twin), href=f"#kernel-{twin}"), ".")
        elif source:
            texts = {"Loops": show(source[0]), "Assembly": listing(*source, is_assembly=True)}
            yield from (tag("details", tag("summary", k), tag("pre", x)) for k, x in texts.items())


_SECTIONS = {
    "Kernels": _kernels,
    "Graph": _graph,
    "Roofline": _roofline,
    "Arena": _arena,
    "Tuning": _tuning,
    "Compression": _compression,
    "Code": _code,
}


def page_of(profile: Profile, title: str) -> str:
    sections = {name: parts for name, write in _SECTIONS.items() if (parts := [*write(profile)])}
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", title),
        tag("style", _STYLE),
    ]
    body = [tag("h1", title), tag("p", profile.summary)]
    body.append(tag("nav", *(tag("a", name, href=f"#{name}") for name in sections)))
    body += [tag("section", tag("h2", name), *parts, id=name) for name, parts in sections.items()]
    page = tag("html", tag("head", *head), tag("body", *body), lang="en")
    return "<!doctype html>\n" + tostring(page, "unicode", method="html")
