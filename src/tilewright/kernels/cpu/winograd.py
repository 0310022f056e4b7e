"""Winograd's 3x3 convolution, F(2x2) and F(4x4), with its transforms fused into cached blocks.

    for each task: a block of patches, and a run of panels of output channels
        transform the block's input patches
        for each panel
            for each point of the transformed patch: a matrix product, in register tiles
            transform each patch back, and run the epilogue

The transforms mix a patch's pixels, so one NaN or infinity would spoil them all. A patch that comes
out non-finite is therefore computed again by the definition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.cpu.methods import multiplier_for
from tilewright.kernels.cpu.multiplier import Panel
from tilewright.kernels.cpu.tile import piece
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.tensor import Tensor, combine, compute
from tilewright.ops.window import Convolution
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need

# Besides 0 and infinity, polynomials are evaluated at plus and minus these, by the side of a patch.
# 3/2 and 2/3 give half the rounding error of the usual 1 and 2.
POINTS = {2: (1.0,), 4: (1.5, 2 / 3)}


@dataclass(frozen=True)
class Patching:
    side: int  # of a patch of output
    lanes: int
    rows: int  # patches in a register tile
    vectors: int  # across a register tile, and so across a panel
    tiles: int  # in a task
    panels: int  # in a task
    method: str = "plain"


def suits_winograd(site: Site, conv: object) -> bool:
    if not isinstance(conv, Convolution) or conv.weights not in site.function.constants:
        return False
    is_plain = [(slide.taps, slide.stride, slide.dilation) for slide in conv.window] == [
        (3, 1, 1)
    ] * 2
    return is_plain and conv.groups == 1 and conv.data.dtype == "float32"


@template
def winograd(b: Builder, site: Site, **parameters: int) -> None:
    """Takes the fields of `Patching`."""
    hooks, patching = Hooks(site.blocks), Patching(**parameters)  # type: ignore[arg-type]
    message = "it takes a plain 3x3 float32 convolution, channels-last, with constant weights"
    need(suits_winograd(site, hooks.anchor.tag), message)
    sizes = patching.lanes, patching.rows, patching.vectors, patching.tiles, patching.panels
    need(patching.side in POINTS and min(sizes) >= 1, "sides are 2 or 4, sizes positive")
    _Writer(b, site, hooks, patching).write()


def _finite_points(side: int) -> list[float]:
    return [0.0, *(sign * point for point in POINTS[side] for sign in (1, -1))]


def _weighted(terms: Sequence[tuple[float, Expr]]) -> Expr | None:
    """Terms with a weight of 1 come first, so that the others are fused multiply-adds."""
    kept = sorted((term for term in terms if abs(term[0]) > 1e-12), key=lambda term: term[0] != 1)
    scaled = [value if weight == 1 else value * float(weight) for weight, value in kept]
    return reduce(lambda total, term: combine("add", total, term), scaled) if scaled else None


def _into_points(side: int, pixels: Sequence[Expr]) -> list[Expr]:
    """The input transform of one line. Opposite points share their even and odd halves."""
    points = _finite_points(side)

    def part(roots: Sequence[float], parity: slice) -> Expr:
        weights = np.polynomial.polynomial.polyfromroots(roots).round(12)
        total = _weighted(list(zip(weights.tolist(), pixels, strict=False))[parity])
        assert total is not None
        return total

    results = [part(points[1:], slice(None))]
    for point in POINTS[side]:
        others = [other for other in points if other != point]
        even, odd = part(others, slice(0, None, 2)), part(others, slice(1, None, 2))
        results += [even + odd, even - odd]
    return [*results, part(points, slice(None))]


def _into_pixels(side: int, values: Sequence[Expr]) -> list[Expr]:
    """The output transform of one line."""
    pairs = list(zip(POINTS[side], values[1:-1:2], values[2:-1:2], strict=True))
    results = []
    for power in range(side):
        terms = [(point**power, x - y if power % 2 else x + y) for point, x, y in pairs]
        total = _weighted([*terms, (power == 0, values[0]), (power == side - 1, values[-1])])
        assert total is not None
        results.append(total)
    return results


def _weight_at(side: int, point: Index, tap: Callable[[int], Expr]) -> Expr:
    """The weight transform of one line, in float64, at one of its points."""
    points = _finite_points(side)
    scales = [np.prod([p - other for other in points if other != p]) for p in points]
    table = [
        [p**power / scale for power in range(3)] for p, scale in zip(points, scales, strict=True)
    ]

    def factor(power: int) -> Expr:
        chosen: Expr = ex.const(power == 2, "float64")
        for number in reversed(range(len(points))):
            chosen = ex.select(ex.at_most(point, number), table[number][power], chosen)
        return chosen

    return reduce(Expr.__add__, (factor(power) * tap(power) for power in range(3)))


class _Writer:
    def __init__(self, b: Builder, site: Site, hooks: Hooks, patching: Patching) -> None:
        assert isinstance(hooks.anchor.tag, Convolution)
        self.b, self.hooks, self.conv, self.p = b, hooks, hooks.anchor.tag, patching
        self.images, *self.space, self.columns = hooks.anchor.buffer.shape
        self.depth, self.width = self.conv.weights.shape[2], patching.lanes * patching.vectors
        self.span = patching.side + 2
        self.grid = [self.images, *(arith.ceildiv(size, patching.side) for size in self.space)]
        self.patches, self.panels = (
            arith.product(self.grid),
            arith.ceildiv(self.columns, self.width),
        )
        self.block = arith.minimum(patching.tiles * patching.rows, self.patches)
        self.multiplier = multiplier_for(patching.method)(
            b, site, self._transformed_weights(), patching.lanes, patching.rows
        )

    def _transformed_weights(self) -> Tensor:
        side, rest = self.p.side, (self.depth, self.width)

        def padded(panel: Index, y: Index, x: Index, k: Index, lane: Index) -> Expr:
            column = panel * self.width + lane
            read = ex.load(self.conv.weights, (y, x, k, column), ex.below(column, self.columns))
            return ex.cast(read, "float64")

        def down(panel: Index, y: Index, *at: Index) -> Expr:
            return _weight_at(side, y, lambda tap: plain[(panel, tap, *at)])

        def across(panel: Index, y: Index, x: Index, *at: Index) -> Expr:
            return ex.cast(_weight_at(side, x, lambda tap: half[(panel, y, tap, *at)]), "float32")

        plain = compute("plain", (self.panels, 3, 3, *rest), padded)
        half = compute("half", (self.panels, self.span, 3, *rest), down)
        whole = compute("transformed", (self.panels, self.span, self.span, *rest), across)
        return compute(
            "points",
            (1, self.panels, self.span**2, *rest),
            lambda _, panel, point, *at: whole[(panel, point // self.span, point % self.span, *at)],
        )

    def write(self) -> None:
        b, p, span = self.b, self.p, self.span
        size = p.tiles * p.rows
        with b.tasks([arith.ceildiv(self.patches, size), arith.ceildiv(self.panels, p.panels)]) as (
            block,
            run,
        ):
            first, count = block * size, piece(self.patches, size, block)
            inputs = self.multiplier.allocate(span**2, self.block)
            products = b.allocate("products", [*inputs.shape[:2], self.width], "float32", "thread")
            with b.loop("patch", count) as patch:
                self._transform_input(first + patch, inputs, patch)
            with b.loop("point", span**2) as point:
                self.multiplier.prepare(0, point, count)
            with b.loop("panel", arith.minimum(p.panels, self.panels - run * p.panels)) as step:
                panel = run * p.panels + step
                with b.loop("point", span**2) as point:
                    weights = Panel(0, panel, point, self.width)
                    for tile in self.multiplier.products(weights, count, self.patches):
                        for row, column, total in tile.results():
                            b.store(products, (point, row, column), total)
                with b.loop("patch", count) as patch:
                    self._transform_output(first + patch, products, patch, panel)

    def _corner(self, patch: Index) -> tuple[Index, Index, Index]:
        image, y, x = arith.unravel(patch, self.grid)
        return image, y * self.p.side, x * self.p.side

    def _input(self, image: Index, y: Index, x: Index, channel: Index) -> Expr:
        """Zero in the padding, from whose corner `y` and `x` count."""
        at = [i - slide.before for i, slide in zip((y, x), self.conv.window, strict=True)]
        is_inside = ex.all_of(map(ex.within, at, self.conv.data.shape[1:3]))
        return self.hooks.load(self.conv.data, (image, *at, channel), is_inside)

    def _loaded(self, values: Sequence[Expr], lane: Index) -> list[Expr]:
        """Each in a register, so that it is read once however often it is used."""
        registers = [self.b.register("value", self.p.lanes, "float32") for _ in values]
        for register, value in zip(registers, values, strict=True):
            self.b.store(register, [lane], value)
        return [register[lane] for register in registers]

    def _transform_input(self, patch: Index, inputs: Buffer, row: Index) -> None:
        b, side, line = self.b, self.p.side, range(self.span)
        image, top, left = self._corner(patch)
        half = b.allocate("half", [self.span, self.span, self.p.lanes], "float32", "thread")
        for channel, lane in b.vectors("channel", self.depth, self.p.lanes):
            with b.loop("y", self.span) as y:
                pixels = self._loaded(
                    [self._input(image, top + y, left + x, channel) for x in line], lane
                )
                for point, value in enumerate(_into_points(side, pixels)):
                    b.store(half, (point, y, lane), value)
            with b.loop("x", self.span) as x:
                values = self._loaded([half[x, y, lane] for y in line], lane)
                for point, value in enumerate(_into_points(side, values)):
                    b.store(inputs, (point * self.span + x, row, channel), value)

    def _transform_output(self, patch: Index, products: Buffer, row: Index, panel: Index) -> None:
        b, side, lanes, line = self.b, self.p.side, self.p.lanes, range(self.span)
        image, top, left = self._corner(patch)
        half = b.allocate("half", [side, self.span, lanes], "float32", "thread")
        pixels = b.allocate("pixels", [side, side, lanes], "float32", "thread")
        real = [
            arith.minimum(side, size - at) for size, at in zip(self.space, (top, left), strict=True)
        ]
        is_whole = self.columns % self.width == 0
        columns = (
            self.width if is_whole else arith.minimum(self.width, self.columns - panel * self.width)
        )
        for column, lane in b.vectors("column", columns, lanes):
            channel = panel * self.width + column
            with b.loop("x", self.span) as x:
                values = self._loaded(
                    [products[y * self.span + x, row, column] for y in line], lane
                )
                for y, value in enumerate(_into_pixels(side, values)):
                    b.store(half, (y, x, lane), value)
            # Zero times every pixel: NaN exactly if one of them is not finite.
            (poison,) = self._loaded([ex.const(0, "float32")], lane)
            assert isinstance(poison, ex.Load)
            with b.loop("y", side) as at:
                values = _into_pixels(side, self._loaded([half[at, x, lane] for x in line], lane))
                for x, value in enumerate(values):
                    b.store(pixels, (at, x, lane), value)
                    b.store(poison.buffer, [lane], ex.apply("fma", value, 0, poison))
            with b.when(ex.apply("ne", poison, poison)), b.loops("pixel", real) as (down, across):
                b.store(
                    pixels,
                    (down, across, lane),
                    self._direct(image, top + down, left + across, channel, lane),
                )
            with b.loops("pixel", real) as (down, across):
                self.hooks.store(
                    b, (image, top + down, left + across, channel), pixels[down, across, lane]
                )

    def _direct(self, image: Index, y: Index, x: Index, channel: Index, lane: Index) -> Expr:
        b, total = self.b, self.b.register("direct", self.p.lanes, "float32")
        b.store(total, [lane], ex.const(0, "float32"))
        with b.loops("tap", [3, 3, self.depth]) as (down, across, k):
            term = (
                self._input(image, y + down, x + across, k)
                * self.conv.weights[down, across, k, channel]
            )
            b.store(total, [lane], combine("add", total[lane], term))
        return total[lane]
