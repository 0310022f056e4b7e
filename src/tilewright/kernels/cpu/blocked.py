"""The template for products with constant float32 weights, by any method of multiplying.

    for each task: a block of rows, and a run of panels of columns
        for each chunk of the depth
            copy that chunk of the rows, in the method's form
            for each panel: multiply, and after the last chunk run the epilogue

A convolution's taps count as more depth.
"""

from dataclasses import dataclass

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.cpu.contraction import has_constant_right, panel_variants
from tilewright.kernels.cpu.methods import multiplier_for
from tilewright.kernels.cpu.multiplier import Panel
from tilewright.kernels.cpu.product import Product, product_of
from tilewright.kernels.cpu.tile import piece
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.tensor import Tensor, compute
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need


@dataclass(frozen=True)
class Blocking:
    method: str
    lanes: int
    rows: int  # of a register tile
    vectors: int  # across a register tile, and so across a panel
    tiles: int  # of rows, in a task
    panels: int  # in a task
    chunk: int  # steps of depth that are multiplied together: whole taps, or an even part of one
    rows_outer: bool  # whether threads divide the rows, rather than the columns
    prefetch: bool
    line: int = 0  # if it is set, every task has this many rows, whatever `tiles` says

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


def suits_blocking(site: Site, product: Product) -> bool:
    is_fixed = all(isinstance(n, int) and n > 0 for n in (product.depth, product.columns))
    return (
        is_fixed and has_constant_right(site, product) and product.right_buffer.dtype == "float32"
    )


@template
def blocked(b: Builder, site: Site, **parameters: int) -> None:
    """Takes the fields of `Blocking`."""
    t, product = Blocking(**parameters), product_of(Hooks(site.blocks))  # type: ignore[arg-type]
    need(suits_blocking(site, product), "it takes constant float32 weights")
    need(min(t.width, t.rows, t.tiles, t.panels, t.chunk) >= 1, "sizes must be positive")
    is_aligned = product.depth % t.chunk == 0 or t.chunk % product.depth == 0
    need(is_aligned or arith.product(product.taps) == 1, "a chunk may not end inside a later tap")
    need(product.rows % (t.line or 1) == 0, "a line must divide the rows")
    _Writer(b, site, product, t).write()


class _Writer:
    def __init__(self, b: Builder, site: Site, product: Product, blocking: Blocking) -> None:
        self.b, self.product, self.blocking = b, product, blocking
        p, t = product, blocking
        self.depth = arith.estimate(p.depth * arith.product(p.taps))
        self.chunks = -(-self.depth // t.chunk)
        self.panels = arith.ceildiv(p.columns, t.width)
        self.runs = arith.ceildiv(self.panels, t.panels)
        self.multiplier = multiplier_for(t.method)(
            b, site, self._weights(), t.lanes, t.rows, t.panels, t.prefetch
        )

    def _weights(self) -> Tensor:
        p, t = self.product, self.blocking

        def element(batch: Index, panel: Index, chunk: Index, step: Index, lane: Index) -> Expr:
            k, column = chunk * t.chunk + step, panel * t.width + lane
            *taps, own = arith.unravel(k, [*p.taps, p.depth])
            is_real = ex.below(k, self.depth) & ex.below(column, p.columns)
            return p.right(batch, taps, own, column, is_real)

        shape = [p.batches, self.runs * t.panels, self.chunks, t.chunk, t.width]
        return compute("weights", shape, element)

    def write(self) -> None:
        b, p, t = self.b, self.product, self.blocking
        size = t.line or t.tiles * t.rows
        blocks, most = arith.ceildiv(p.rows, size), arith.minimum(size, p.rows)
        grid = [blocks, p.batches, self.runs] if t.rows_outer else [p.batches, self.runs, blocks]
        with b.tasks(grid) as task:
            block, batch, run = task if t.rows_outer else (task[2], *task[:2])
            first, count = block * size, piece(p.rows, size, block)
            left = self.multiplier.allocate(1, most)
            shape = [t.panels, most if self.chunks > 1 else 0, t.width]
            sums = b.allocate("partial", shape, "float32", "thread")
            with b.loop("chunk", self.chunks) as chunk:
                self._prepare(left, batch, first, count, chunk)
                with b.loop("panel", arith.minimum(t.panels, self.panels - run * t.panels)) as step:
                    number = run * t.panels + step
                    for condition, _, columns in panel_variants(number, p.columns, t.width):
                        with b.when(condition):
                            panel = Panel(batch, number, chunk, columns)
                            self._multiply(panel, first, count, sums, step)

    def _prepare(
        self, left: Buffer, batch: Index, first: Index, count: Index, chunk: Index
    ) -> None:
        b, p, t = self.b, self.product, self.blocking
        start = chunk * t.chunk
        if not p.copies_left and self.depth % t.chunk == 0:
            self.multiplier.prepare(
                batch, chunk, count, lambda row, k: p.left(batch, first + row, start + k)
            )
            return
        run = t.chunk if self.depth == p.depth else min(t.chunk, arith.estimate(p.depth))
        with b.loop("row", count) as row, b.loop("part", t.chunk // run) as part:
            *taps, own = arith.unravel(start + part * run, [*p.taps, p.depth])
            for k, _ in b.vectors("k", run, t.lanes):
                is_real = ex.below(start + part * run + k * (self.depth == p.depth), self.depth)
                value = p.left_at_tap(batch, first + row, taps, own + k, is_real)
                b.store(left, (0, row, part * run + k), value)
        self.multiplier.prepare(batch, chunk, count)

    def _multiply(
        self, panel: Panel, first: Index, count: Index, sums: Buffer, step: Index
    ) -> None:
        b, p = self.b, self.product
        is_last, start = ex.at_most(self.chunks - 1, panel.slot), panel.number * self.blocking.width
        for tile in self.multiplier.products(panel, count, self.blocking.line or p.rows):
            if self.chunks > 1:
                with b.when(ex.below(0, panel.slot)):
                    tile.update(lambda row, column, total: total + sums[step, row, column])
                with b.when(~is_last):
                    for row, column, total in tile.results():
                        b.store(sums, (step, row, column), total)
            with b.when(is_last):
                for row, column, total in tile.results(panel.columns):
                    p.hooks.store(b, p.position(panel.batch, first + row, start + column), total)
