"""A private, zero-padded copy of the input that a block of a convolution's pixels needs.

With it the register tile has no edge cases. The padded images of a batch are stacked along their
height, so that a block can run on from one image into the next. In three dimensions each plane of
output is such an image, and the strip has a layer for each tap of depth.
"""

from collections.abc import Callable, Sequence

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.cpu.words import Dot
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.ops.window import Convolution, Slide
from tilewright.schedule.template import Hooks

# Pixels this many elements apart would compete for the same few sets of the first-level cache.
_ALIASING_STRIDE = 256


class Strip:
    """With `is_planar`, each channel is kept apart, which suits input that is channels-first."""

    def __init__(self, hooks: Hooks, conv: Convolution, dot: Dot, is_planar: bool) -> None:
        self._hooks, self._conv, self._dot = hooks, conv, dot
        self._is_planar = is_planar and len(conv.window) > 1
        self._deep, self._window = conv.window[:-2], conv.window[-2:]
        shape = hooks.anchor.buffer.shape
        self._planes, self._positions = (
            shape[: 1 + len(self._deep)],
            shape[1 + len(self._deep) : -1],
        )
        self._images, self._channels = arith.product(self._planes), conv.weights.shape[-2]
        self._words = arith.ceildiv(self._channels, dot.terms)
        self._padded = [
            (count - 1) * slide.stride + slide.span
            for count, slide in zip(self._positions, self._window, strict=True)
        ]
        self._line = arith.product(self._positions[1:])

    def _top(self, line: Index) -> Index:
        """The first stacked input line under a line of output."""
        image, position = arith.unravel(line, [self._images, self._positions[0]])
        return image * self._padded[0] + position * self._window[0].stride

    def _most_lines(self, pixels: Index) -> Index:
        slide, is_aligned = self._window[0], pixels % self._line == 0
        further = pixels // self._line - 1 if is_aligned else arith.ceildiv(pixels - 1, self._line)
        crossings = arith.minimum(self._images - 1, arith.ceildiv(further, self._positions[0]))
        lines = further * slide.stride + slide.span + crossings * max(slide.span - slide.stride, 0)
        return arith.minimum(lines, self._images * self._padded[0])

    def _place(self, pixel: Sequence[Index], channel: Index) -> tuple[Index, ...]:
        return (*pixel[:-1], channel, pixel[-1]) if self._is_planar else (*pixel, channel)

    def copy(
        self, b: Builder, channel: Index, first: Index, count: Index, most: Index, lanes: int
    ) -> Callable[[Sequence[Index], Index, Index], Expr]:
        """Copies what `count` pixels from `first` need, and returns the reader of that copy."""
        window, layers = self._window, [slide.taps for slide in self._deep]
        spare = lanes if self._words % _ALIASING_STRIDE == 0 and not self._is_planar else 0
        shape = [*layers, self._most_lines(most), *self._padded[1:]]
        shape = list(self._place(shape, self._words + spare))
        strip = b.allocate("strip", shape, self._hooks.anchor.buffer.dtype, "thread")
        top = self._top(first // self._line)
        lines = self._top((first + count - 1) // self._line) + window[0].span - top
        looped = [] if self._is_planar else self._padded[1:]
        with b.loops("layer", layers) as layer, b.loop("line", lines) as line:
            image, height = arith.unravel(top + line, [self._images, self._padded[0]])
            item, *plane = arith.unravel(image, self._planes)
            with b.loops("pixel", looped) as pixel:
                source = list(map(Slide.source, self._deep, plane, layer))
                source += [at - x.before for at, x in zip((height, *pixel), window, strict=False)]
                is_inside = ex.all_of(map(ex.within, source, self._conv.data.shape[1:]))
                write = self._write_planes if self._is_planar else self._write_channels
                with b.when(is_inside):
                    write(b, strip, (*layer, line, *pixel), lanes, (item, *source), channel)
                with b.when(~is_inside):
                    write(b, strip, (*layer, line, *pixel), lanes, None, channel)

        def read(taps: Sequence[Index], k: Index, row: Index) -> Expr:
            along = arith.unravel((first + row) % self._line, self._positions[1:])
            corner = [self._top((first + row) // self._line) - top]
            corner += [at * slide.stride for at, slide in zip(along, window[1:], strict=True)]
            steps = zip(corner, taps[len(layers) :], window, strict=True)
            at = [start + tap * slide.dilation for start, tap, slide in steps]
            return strip[self._place([*taps[: len(layers)], *at], k)]

        return read

    def _write_channels(
        self,
        b: Builder,
        strip: Buffer,
        pixel: Sequence[Index],
        lanes: int,
        source: Sequence[Index] | None,
        channel: Index,
    ) -> None:
        for k in self._dot.positions(b, self._channels, lanes):
            b.store(strip, (*pixel, k), self._word(source, channel, k))

    def _write_planes(
        self,
        b: Builder,
        strip: Buffer,
        pixel: Sequence[Index],
        lanes: int,
        source: Sequence[Index] | None,
        channel: Index,
    ) -> None:
        width = self._padded[-1]
        start = arith.minimum(self._conv.window[-1].before, width) if source else width
        end = arith.minimum(start + self._conv.data.shape[-2], width)
        with b.loop("channel", self._words) as k:
            for low, high, is_data in ((0, start, False), (start, end, True), (end, width, False)):
                for x, _ in b.vectors("x", high - low, lanes):
                    at = (*source, x) if source and is_data else None
                    b.store(strip, (*pixel, k, low + x), self._word(at, channel, k))

    def _word(self, pixel: Sequence[Index] | None, channel: Index, k: Index) -> Expr:
        data = self._conv.data

        def element(at: Index, exists: Expr) -> Expr:
            if pixel is None:
                return ex.const(self._conv.fill, data.dtype)
            return self._hooks.load(data, (*pixel, channel + at), exists)

        return self._dot.left_word(element, k, self._channels)
