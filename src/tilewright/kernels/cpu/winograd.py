"""Winograd's convolution, with its transforms fused into cached blocks.

    for each task: a block of patches, and a run of panels of output channels
        transform the block's input patches
        for each panel
            for each point of the transformed patch: a matrix product, in register tiles
            transform each patch back, and run the epilogue

The last two axes of the window are transformed. The phases of a stride, and the taps of any other
axis, count as more input channels.

The transforms mix a patch's pixels, so one NaN or infinity would spoil them all. A patch that comes
out non-finite is therefore computed again by the definition.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.access import is_contiguous
from tilewright.kernels.cpu.methods import multiplier_for
from tilewright.kernels.cpu.multiplier import Panel
from tilewright.kernels.cpu.tile import piece
from tilewright.kernels.cpu.toom_cook import POINTS, into_pixels, into_points, weight_at
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.tensor import Tensor, combine, compute
from tilewright.ops.window import Convolution, Slide
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need

SIDES = tuple(span - 2 for span in POINTS)


@dataclass(frozen=True)
class Patching:
    side: int  # of a patch of output, were the window 3x3
    lanes: int
    rows: int  # patches in a register tile
    vectors: int  # across a register tile, and so across a panel
    tiles: int  # in a task
    panels: int  # in a task
    method: str = "plain"


@dataclass(frozen=True)
class Axis:
    """How one axis of a window is cut. One that is not transformed has a phase for each tap."""

    span: int
    taps: int  # in each phase
    phases: int

    @property
    def side(self) -> int:
        return self.span - self.taps + 1


def patch_axes(window: Sequence[Slide], side: int) -> list[Axis]:
    """At least two, of which the first stands for no real axis if the window has only one."""
    axes = [Axis(1, 1, 1)] * (len(window) == 1)
    for position, slide in enumerate(window, -len(window)):
        taps = -(-slide.taps // slide.stride)
        is_transformed = position >= -2 and slide.dilation == 1 and 1 < taps <= side + 1
        axes.append(
            Axis(side + 2, taps, slide.stride) if is_transformed else Axis(1, 1, slide.taps)
        )
    return axes


def suits_winograd(site: Site, conv: object, side: int) -> bool:
    if not isinstance(conv, Convolution) or conv.weights not in site.function.constants:
        return False
    has_transform = any(axis.span > 1 for axis in patch_axes(conv.window, side))
    return has_transform and conv.groups == 1 and conv.data.dtype == "float32"


@template
def winograd(b: Builder, site: Site, **parameters: int) -> None:
    """Takes the fields of `Patching`."""
    hooks, patching = Hooks(site.blocks), Patching(**parameters)  # type: ignore[arg-type]
    sizes = patching.lanes, patching.rows, patching.vectors, patching.tiles, patching.panels
    need(patching.side in SIDES and min(sizes) >= 1, "sides are 2 or 4, sizes positive")
    message = "it takes a channels-last float32 convolution with a short window of constant weights"
    need(suits_winograd(site, hooks.anchor.tag, patching.side), message)
    _Writer(b, site, hooks, patching).write()


class _Writer:
    def __init__(self, b: Builder, site: Site, hooks: Hooks, patching: Patching) -> None:
        assert isinstance(hooks.anchor.tag, Convolution)
        self.b, self.hooks, self.conv, self.p = b, hooks, hooks.anchor.tag, patching
        self.axes = patch_axes(self.conv.window, patching.side)
        self.down, self.across = self.axes[-2:]
        self.points = self.down.span * self.across.span
        self.rank = len(self.conv.window)
        images, *space, self.columns = hooks.anchor.buffer.shape
        self.space = [1] * (self.rank == 1) + space
        self.channels, self.width = self.conv.weights.shape[-2], patching.lanes * patching.vectors
        self.phases = [axis.phases for axis in self.axes]
        counts = (
            arith.ceildiv(n, axis.side) for n, axis in zip(self.space, self.axes, strict=True)
        )
        self.grid = [images, *counts]
        self.patches = arith.product(self.grid)
        self.panels = arith.ceildiv(self.columns, self.width)
        self.block = arith.minimum(patching.tiles * patching.rows, self.patches)
        channel = arith.Var("channel", self.channels)
        sample = hooks.load(self.conv.data, (*[0] * (self.rank + 1), channel.index))
        self.is_planar = not is_contiguous(sample, channel)
        self.depth = math.prod(self.phases) * self.channels
        self.multiplier = multiplier_for(patching.method)(
            b, site, self._transformed_weights(), patching.lanes, patching.rows
        )

    def _parts_of(self, k: Index) -> tuple[list[Index], Index]:
        """The phases and the channel of a step of depth. Steps follow the order of the input."""
        if self.is_planar:
            *phases, channel, last = arith.unravel(
                k, [*self.phases[:-1], self.channels, self.phases[-1]]
            )
            return [*phases, last], channel
        *phases, channel = arith.unravel(k, [*self.phases, self.channels])
        return phases, channel

    def _transformed_weights(self) -> Tensor:
        down, across, weights = self.down, self.across, self.conv.weights
        rest = self.depth, self.width

        def padded(panel: Index, y: Index, x: Index, k: Index, lane: Index) -> Expr:
            phases, channel = self._parts_of(k)
            steps = zip(self._along(y, x), self.axes, phases, strict=True)
            taps = [tap * axis.phases + phase for tap, axis, phase in steps][-self.rank :]
            at = (*taps, channel, panel * self.width + lane)
            is_real = ex.all_of(map(ex.below, at, weights.shape))
            return ex.cast(ex.load(weights, at, is_real), "float64")

        def first(panel: Index, y: Index, *at: Index) -> Expr:
            return weight_at(y, down.span, down.taps, lambda tap: plain[(panel, tap, *at)])

        def second(panel: Index, y: Index, x: Index, *at: Index) -> Expr:
            exact = weight_at(x, across.span, across.taps, lambda tap: half[(panel, y, tap, *at)])
            return ex.cast(exact, "float32")

        plain = compute("plain", (self.panels, down.taps, across.taps, *rest), padded)
        half = compute("half", (self.panels, down.span, across.taps, *rest), first)
        whole = compute("transformed", (self.panels, down.span, across.span, *rest), second)
        return compute(
            "points",
            (1, self.panels, self.points, *rest),
            lambda _, panel, point, *at: whole[
                (panel, point // across.span, point % across.span, *at)
            ],
        )

    def write(self) -> None:
        b, p = self.b, self.p
        size = p.tiles * p.rows
        grid = [arith.ceildiv(self.patches, size), arith.ceildiv(self.panels, p.panels)]
        with b.tasks(grid) as (block, run):
            first, count = block * size, piece(self.patches, size, block)
            inputs = self.multiplier.allocate(self.points, self.block)
            products = b.allocate("products", [*inputs.shape[:2], self.width], "float32", "thread")
            if self.is_planar:
                with b.loop("patch", count) as patch:
                    self._gather(first + patch, inputs, patch)
            with b.loop("patch", count) as patch:
                self._transform_input(first + patch, inputs, patch)
            with b.loop("point", self.points) as point:
                self.multiplier.prepare(0, point, count)
            with b.loop("panel", arith.minimum(p.panels, self.panels - run * p.panels)) as step:
                panel = run * p.panels + step
                with b.loop("point", self.points) as point:
                    weights = Panel(0, panel, point, self.width)
                    for tile in self.multiplier.products(weights, count, self.patches):
                        for row, column, total in tile.results():
                            b.store(products, (point, row, column), total)
                with b.loop("patch", count) as patch:
                    self._transform_output(first + patch, products, patch, panel)

    def _along(self, y: Index, x: Index) -> list[Index]:
        return [*[0] * (len(self.axes) - 2), y, x]

    def _pixel(self, patch: Index, y: Index, x: Index) -> list[Index]:
        """The image and the position in it, counted from the corner of a patch of output."""
        image, *counts = arith.unravel(patch, self.grid)
        steps = zip(counts, self.axes, self._along(y, x), strict=True)
        return [image, *[count * axis.side + step for count, axis, step in steps][-self.rank :]]

    def _source(self, pixel: Sequence[Index], taps: Sequence[Index]) -> tuple[list[Index], Expr]:
        """The input pixel under some taps, and whether it is inside the image."""
        at = list(map(Slide.source, self.conv.window, pixel[1:], taps[-self.rank :]))
        return [pixel[0], *at], ex.all_of(map(ex.within, at, self.conv.data.shape[1:]))

    def _input(self, pixel: Sequence[Index], taps: Sequence[Index], channel: Index) -> Expr:
        """Zero in the padding."""
        at, is_inside = self._source(pixel, taps)
        return self.hooks.load(self.conv.data, (*at, channel), is_inside)

    def _loaded(self, values: Sequence[Expr], lane: Index) -> list[Expr]:
        """Each in a register, so that it is read once however often it is used."""
        registers = [self.b.register("value", self.p.lanes, "float32") for _ in values]
        for register, value in zip(registers, values, strict=True):
            self.b.store(register, [lane], value)
        return [register[lane] for register in registers]

    def _gather(self, patch: Index, inputs: Buffer, row: Index) -> None:
        """Puts the channels of a patch last, so that one vector can hold all phases of a stem."""
        b, height, width, run = self.b, self.down.span, self.across.span, self.phases[-1]
        first = self._source(self._pixel(patch, 0, 0), [0] * len(self.phases))
        last = self._source(self._pixel(patch, height - 1, width - 1), [n - 1 for n in self.phases])
        is_interior = first[1] & last[1]
        for condition in (is_interior, ~is_interior):
            with b.when(condition), b.loop("y", height) as y:
                with b.short_loop("run", self.depth // run) as part, b.lanes(run) as lane:
                    phases, channel = self._parts_of(part * run + lane)
                    for x in range(width):
                        at, is_inside = self._source(self._pixel(patch, y, x), phases)
                        guard = ex.TRUE if condition is is_interior else is_inside
                        value = self.hooks.load(self.conv.data, (*at, channel), guard)
                        b.store(inputs, (y * width + x, row, part * run + lane), value)

    def _transform_input(self, patch: Index, inputs: Buffer, row: Index) -> None:
        b, height, width = self.b, self.down.span, self.across.span
        half = b.allocate("half", [width, height, self.p.lanes], "float32", "thread")
        run = self.depth if self.is_planar else self.channels

        def element(y: Index, x: Index, k: Index) -> Expr:
            if self.is_planar:
                return inputs[y * width + x, row, k]
            return self._input(self._pixel(patch, y, x), *self._parts_of(k))

        with b.loop("phase", self.depth // run) as phase:
            for step, lane in b.vectors("channel", run, self.p.lanes):
                k = phase * run + step
                with b.loop("y", height) as y:
                    line = self._loaded([element(y, x, k) for x in range(width)], lane)
                    for point, value in enumerate(into_points(line)):
                        b.store(half, (point, y, lane), value)
                with b.loop("x", width) as x:
                    line = self._loaded([half[x, y, lane] for y in range(height)], lane)
                    for point, value in enumerate(into_points(line)):
                        b.store(inputs, (point * width + x, row, k), value)

    def _transform_output(self, patch: Index, products: Buffer, row: Index, panel: Index) -> None:
        b, lanes, height, width = self.b, self.p.lanes, self.down.span, self.across.span
        sides = self.down.side, self.across.side
        half = b.allocate("half", [sides[0], width, lanes], "float32", "thread")
        pixels = b.allocate("pixels", [*sides, lanes], "float32", "thread")
        counts = arith.unravel(patch, self.grid)[-2:]
        real = list(map(piece, self.space[-2:], sides, counts))
        for column, lane in b.vectors("column", piece(self.columns, self.width, panel), lanes):
            channel = panel * self.width + column
            with b.loop("x", width) as x:
                line = [products[y * width + x, row, column] for y in range(height)]
                for y, value in enumerate(into_pixels(self._loaded(line, lane), sides[0])):
                    b.store(half, (y, x, lane), value)
            # Zero times every pixel: NaN exactly if one of them is not finite.
            (poison,) = self._loaded([ex.const(0, "float32")], lane)
            assert isinstance(poison, ex.Load)
            with b.loop("y", sides[0]) as at:
                line = self._loaded([half[at, x, lane] for x in range(width)], lane)
                for x, value in enumerate(into_pixels(line, sides[1])):
                    b.store(pixels, (at, x, lane), value)
                    b.store(poison.buffer, [lane], ex.apply("fma", value, 0, poison))
            with b.when(ex.apply("ne", poison, poison)), b.loops("pixel", real) as place:
                b.store(
                    pixels, (*place, lane), self._direct(self._pixel(patch, *place), channel, lane)
                )
            with b.loops("pixel", real) as place:
                self.hooks.store(b, (*self._pixel(patch, *place), channel), pixels[(*place, lane)])

    def _direct(self, pixel: Sequence[Index], channel: Index, lane: Index) -> Expr:
        b, total = self.b, self.b.register("direct", self.p.lanes, "float32")
        b.store(total, [lane], ex.const(0, "float32"))
        with b.loops("tap", self.conv.weights.shape[:-1]) as (*taps, k):
            term = self._input(pixel, taps, k) * self.conv.weights[(*taps, k, channel)]
            b.store(total, [lane], combine("add", total[lane], term))
        return total[lane]
