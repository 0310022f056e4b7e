"""The drawings on a model's page. Each mark links to its kernel."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tilewright.inspecting.markup import tag
from tilewright.inspecting.profile import Row

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 1000, 340, 70, 295, 15
_LINE, _SPINE, _BAR = 20, 110, 120


def _svg(label: str, marks: Sequence[Element], height: int = _HEIGHT) -> Element:
    return tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=label)


def _linked(row: Row, tip: str, *marks: Element) -> Element:
    title = tag("title", f"{row.number}: {row.kernel}\n{tip}")
    return tag("a", title, *marks, href=f"#kernel-{row.number}")


def _x(share: float) -> float:
    return _LEFT + share * (_WIDTH - _LEFT - 2 * _MARGIN)


def _y(share: float) -> float:
    return _BOTTOM - share * (_BOTTOM - _MARGIN)


def _axes(
    names: tuple[str, str], across: dict[float, float], upward: dict[float, float]
) -> list[Element]:
    """Each tick is a value, with its share of the axis."""
    marks = [tag("text", names[0], x=_x(0.5), y=_HEIGHT - 6, text_anchor="middle")]
    turned = f"translate(14 {_y(0.5):.0f}) rotate(-90)"
    marks.append(tag("text", names[1], transform=turned, text_anchor="middle"))
    for value, share in across.items():
        marks.append(tag("path", d=f"M{_x(share):.1f} {_MARGIN}V{_BOTTOM}", class_="grid"))
        marks.append(tag("text", f"{value:g}", x=_x(share), y=_BOTTOM + 16, text_anchor="middle"))
    for value, share in upward.items():
        marks.append(tag("path", d=f"M{_LEFT} {_y(share):.1f}H{_x(1):.1f}", class_="grid"))
        marks.append(tag("text", f"{value:g}", x=_LEFT - 6, y=_y(share) + 4, text_anchor="end"))
    return marks


def fused_graph(rows: Sequence[Row]) -> Element:
    longest, edges, nodes = max(row.seconds for row in rows) or 1, [], []
    for row in rows:
        y = (row.number + 0.5) * _LINE
        for source in row.note.after:
            x, start = _SPINE - 28 * math.log(max(row.number - source, 1)), (source + 0.5) * _LINE
            path = f"M{_SPINE} {start}C{max(x, -25):.0f} {start} {max(x, -25):.0f} {y} {_SPINE} {y}"
            edges.append(tag("path", d=path, class_="edge"))
        width = max(_BAR * row.seconds / longest, 1.0)
        marks = [
            tag("circle", cx=_SPINE, cy=y, r=4),
            tag("rect", x=_SPINE + 14, y=y - 5, width=width, height=10),
            tag("text", f"{row.number}  {row.kernel}", x=_SPINE + _BAR + 24, y=y + 4),
        ]
        nodes.append(_linked(row, "\n".join(row.layers), *marks))
    return _svg("The fused graph", [*edges, *nodes], len(rows) * _LINE)


class _Decades:
    def __init__(self, values: Sequence[float]) -> None:
        self.low = math.floor(math.log10(min(values)) - 0.05)
        self.high = math.ceil(math.log10(max(values)) + 0.05)
        self.ticks = {10.0**k: self(10.0**k) for k in range(self.low, self.high + 1)}

    def __call__(self, value: float) -> float:
        return (math.log10(value) - self.low) / (self.high - self.low)


def roofline(rows: Sequence[Row], peak: float, bandwidth: float) -> Element:
    """Every row has multiply-adds and bytes."""
    points = [(2 * row.multiply_adds / row.note.nbytes, row.rate / 5e8) for row in rows]
    roof, slope, total = peak / 5e8, bandwidth / 1e9, sum(row.seconds for row in rows)
    across = _Decades([roof / slope, *(x for x, _ in points)])
    upward = _Decades([roof, *(y for _, y in points)])
    first = max(10.0**across.low, 10.0**upward.low / slope)
    corners = [(first, first * slope), (roof / slope, roof), (10.0**across.high, roof)]
    line = "L".join(f"{_x(across(x)):.1f} {_y(upward(y)):.1f}" for x, y in corners)
    marks = _axes(("operations for each byte", "GFLOP/s"), across.ticks, upward.ticks)
    marks.append(tag("path", d=f"M{line}", class_="roof"))
    for row, (x, y) in zip(rows, points, strict=True):
        radius = 3 + 14 * math.sqrt(row.seconds / total)
        dot = tag("circle", cx=_x(across(x)), cy=_y(upward(y)), r=radius, class_="soft")
        marks.append(_linked(row, f"{y:.1f} GFLOP/s at {x:.1f} operations a byte", dot))
    return _svg("The roofline", marks)


def _even_ticks(end: float, least_step: float = 0) -> dict[float, float]:
    power = 10.0 ** math.floor(math.log10(end / 4))
    step = max(next(k * power for k in (1, 2, 5, 10) if end / (k * power) <= 8), least_step)
    return {round(k * step, 9): k * step / end for k in range(int(end / step) + 1)}


def arena(rows: Sequence[Row], nbytes: int) -> Element:
    marks = _axes(("kernel", "MB"), _even_ticks(len(rows), 1), _even_ticks(nbytes / 1e6))
    for row in rows:
        for offset, size, last in row.note.blocks:
            left, top = _x(row.number / len(rows)), _y((offset + size) / nbytes)
            width, height = _x((last + 1) / len(rows)) - left, max(_y(offset / nbytes) - top, 1.0)
            block = tag("rect", x=left, y=top, width=width, height=height, class_="soft")
            marks.append(_linked(row, f"{size:,} bytes, until kernel {last}", block))
    return _svg("The arena over time", marks)
