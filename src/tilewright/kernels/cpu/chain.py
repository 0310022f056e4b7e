"""The template that runs several layers line by line, so that what they hand on stays in cache.

    for each task: an image, and a band of its lines
        for each line of the band
            run the layers before the window on the lines that it newly covers
            run the window's layer, and those after it, on this line

Each layer is written by its own template, whose tasks become the lines. An intermediate tensor
shrinks to a ring of the few lines that its reader needs.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.layers import data_of
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.rewrite import rewrite
from tilewright.loop.stmt import Block
from tilewright.ops.window import Convolution, Pooling, Slide, is_pointwise
from tilewright.schedule.template import Hooks, Site, template, write_template
from tilewright.schedule.tree import need


def downward(anchor: Block) -> Slide | None:
    """How a layer moves from line to line, unless each pixel needs only itself."""
    tag = anchor.tag
    if isinstance(tag, Convolution | Pooling) and not is_pointwise(tag.window):
        return tag.window[0]
    return None


@dataclass(frozen=True)
class _Ring:
    """The last few lines of `whole`, as (line, pixel, channel)."""

    whole: Buffer
    kept: Buffer

    def place(self, indices: Sequence[Index]) -> tuple[Index, ...]:
        (count, length, _), shape = self.kept.shape, self.whole.shape
        if length == shape[-2]:
            line, pixel = arith.recombine(arith.ravel(indices[:-2], shape[:-2])), indices[-2]
        else:
            row = arith.recombine(arith.ravel(indices[:-1], shape[:-1]))
            line, pixel = row // length, row % length
        return line % count, pixel, indices[-1]


class _LineBuilder(Builder):
    """Writes into `outer` the part of a template's work that belongs to one of its `lines`."""

    def __init__(self, outer: Builder, rings: dict[Buffer, _Ring], line: Index, lines: Index):
        super().__init__(outer)
        self._rings, self._line, self._lines = rings, line, lines

    @contextmanager
    def tasks(self, extents: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        ends = [k for k in range(len(extents) + 1) if arith.product(extents[:k]) == self._lines]
        need(ends, "the tasks of a chained layer must begin with its lines")
        with self.loops("part", extents[ends[0] :]) as part:
            yield (*arith.unravel(self._line, extents[: ends[0]]), *part)

    def store(self, buffer: Buffer, indices: Sequence[Index], value: Expr) -> None:
        if ring := self._rings.get(buffer):
            buffer, indices = ring.kept, ring.place(indices)
        super().store(buffer, indices, rewrite(value, on_load=self._load))

    def _load(self, read: Load) -> Expr:
        ring = self._rings.get(read.buffer)
        return ex.load(ring.kept, ring.place(read.indices), read.guard) if ring else read


@template
def chain(b: Builder, site: Site, *, layers: Sequence[Sequence[Any]], bands: int) -> None:
    """A layer is its template, its count of blocks, the rows in its line, and its parameters."""
    edges = list(itertools.accumulate((count for _, count, _, _ in layers), initial=0))
    need(edges[-1] == len(site.blocks) and bands >= 1, "the layers must share out the blocks")
    sites = [site.part(start, end) for start, end in itertools.pairwise(edges)]
    anchors, results = [Hooks(x.blocks).anchor for x in sites], [x.blocks[-1].buffer for x in sites]
    for block in site.blocks:
        allowed = {data_of(block)} if block in anchors else set()
        need({x.buffer for x in block.reads} & {*results} <= allowed, "only data may be handed on")
    need(list(map(data_of, anchors[1:])) == results[:-1], "each layer must feed the next")
    slides = {k: slide for k, anchor in enumerate(anchors) if k and (slide := downward(anchor))}
    need(len(slides) <= 1, "only one layer after the first may have a window")
    turn, slide = next(iter(slides.items()), (0, Slide(1)))
    lengths = [length for _, _, length, _ in layers]
    totals = [arith.product(x.shape[:-1]) for x in results]
    wanted = [x.shape[-2] for x in results] if turn else lengths[:1] * len(layers)
    is_even = min(lengths) >= 1 and all(n % m == 0 for n, m in zip(totals, lengths, strict=True))
    need(lengths == wanted and is_even, "the lines do not fit the layers")
    lines = [total // length for total, length in zip(totals, lengths, strict=True)]
    images, height = results[-1].shape[:2] if turn else (1, lines[-1])

    def write(numbers: range, line: Index) -> None:
        for k in numbers:
            name, _, _, parameters = layers[k]
            write_template(_LineBuilder(b, rings, line, lines[k]), sites[k], name, parameters)

    with b.tasks([images, bands]) as (image, band):
        rings = {}
        for k, whole in enumerate(results[:-1]):
            count = 1 << (slide.span - 1).bit_length() if k + 1 == turn else 1
            shape = [count, lengths[k], whole.shape[-1]]
            rings[whole] = _Ring(whole, b.allocate("ring", shape, whole.dtype, "thread"))
        first = band * height // bands
        with b.loop("line", (band + 1) * height // bands - first) as step:
            if turn:
                above, top = results[0].shape[1], slide.source(first + step, 0)
                known = arith.minimum(step, 1) * max(slide.span - slide.stride, 0)
                start = arith.maximum(top + known, 0)
                with b.loop("fresh", arith.minimum(top + slide.span, above) - start) as fresh:
                    write(range(turn), image * above + start + fresh)
            write(range(turn, len(layers)), image * height + first + step)
