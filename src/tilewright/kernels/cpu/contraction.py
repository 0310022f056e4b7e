"""The register-tiled template for matrix products and convolutions, on every instruction set.

for each task: a block of rows, and a run of panels of columns
    copy the block of the left operand, if it cannot be read in place
    for each panel, for each chunk of the depth
        for each tile of rows
            accumulate the tile in registers, prefetching the next chunk of weights
            after the last chunk, run the epilogue on the registers
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tilewright import arith
from tilewright.arith import Index, Opaque, Var
from tilewright.kernels.access import is_contiguous
from tilewright.kernels.cpu.packing import pack
from tilewright.kernels.cpu.product import LeftReader, Product, Taps, product_of
from tilewright.kernels.cpu.tile import (
    RegisterTile,
    piece,
    prefetch_share,
    prefetch_start,
    row_tiles,
)
from tilewright.kernels.cpu.transposing import copy_matrix
from tilewright.kernels.inlining import TILED_TYPES
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.rewrite import loads, only_if
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need

# Elements. A longer panel would leave the second-level cache before it is read.
_MOST_PREFETCHED = 80_000

# Gives the right operand at a tap, a depth and a column of a chunk.
RightReader = Callable[[Sequence[Index], Index, Index], Expr]


@dataclass(frozen=True)
class Tiling:
    lanes: int
    rows: int  # of a register tile
    vectors: int  # across a register tile, and so across a panel
    tiles: int  # of rows, in a task
    panels: int  # in a task
    chunk: int  # steps of depth before a tile leaves the registers
    unroll: int
    rows_outer: bool  # whether threads divide the rows, rather than the columns
    prefetch: bool
    copy_right: bool  # for a right operand that is not constant
    line: int = 0  # if it is set, every task has this many rows, whatever `tiles` says
    dot: str = ""  # the primitive that multiplies words of bytes

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


@template
def contraction(b: Builder, site: Site, **parameters: int) -> None:
    """Takes the fields of `Tiling`."""
    tiling = Tiling(**parameters)  # type: ignore[arg-type]
    sizes = (tiling.width, tiling.rows, tiling.tiles, tiling.panels, tiling.chunk, tiling.unroll)
    need(min(sizes) >= 1, "sizes must be positive")
    product = product_of(Hooks(site.blocks), tiling.dot)
    need(product.dtype in TILED_TYPES, f"the template takes {TILED_TYPES}")
    is_narrow = product.right_buffer.dtype != product.dtype
    need(has_constant_right(site, product) or not is_narrow, "narrow weights must be constant")
    is_even = tiling.chunk % tiling.unroll == 0 and product.depth % tiling.unroll == 0
    need(is_even, "the unrolling must divide the chunk and the depth")
    need(product.rows % (tiling.line or 1) == 0, "a line must divide the rows")
    _Writer(b, site, product, tiling).write()


def has_constant_right(site: Site, product: Product) -> bool:
    return product.right_buffer in site.function.constants and product.is_right_distinct


def panel_variants(panel: Index, columns: Index, width: int) -> list[tuple[Expr, Index, Index]]:
    """When each kind of panel applies, its number, and how many columns it has."""
    if not isinstance(columns, int):
        return [(ex.TRUE, panel, arith.minimum(width, columns - panel * width))]
    whole, rest = divmod(columns, width)
    if not rest or not whole:
        return [(ex.TRUE, panel, rest or width)]
    is_whole = ex.below(panel, whole)
    return [(is_whole, panel, width), (~is_whole, whole, rest)]


@dataclass(frozen=True)
class _Chunk:
    """What the tiles of one task share while they work on one chunk of one panel."""

    batch: Index
    first_row: Index
    panel: Index
    number: Index
    columns: Index  # that the panel really has
    left: LeftReader
    right: RightReader
    partial: Buffer


class _Writer:
    def __init__(self, b: Builder, site: Site, product: Product, tiling: Tiling) -> None:
        self.b, self.product, self.tiling = b, product, tiling
        self.dtype = product.dtype
        self.size = tiling.line or tiling.tiles * tiling.rows
        self.block_rows = arith.minimum(self.size, product.rows)
        self.panels = arith.ceildiv(product.columns, tiling.width)
        self.chunks = arith.maximum(arith.ceildiv(product.depth, tiling.chunk), 1)
        line = product.padded_line
        self._keeps_to_lines = line > 0 and line % tiling.rows == 0 and self.size % tiling.rows == 0
        is_packed = has_constant_right(site, product)
        self.packed = pack(site, product, tiling.width, tiling.chunk) if is_packed else None

    def write(self) -> None:
        b, p, t, size = self.b, self.product, self.tiling, self.size
        blocks, runs = arith.ceildiv(p.rows, size), arith.ceildiv(self.panels, t.panels)
        grid = [blocks, p.batches, runs] if t.rows_outer else [p.batches, runs, blocks]
        with b.tasks(grid) as task:
            block, batch, run = task if t.rows_outer else (task[2], *task[:2])
            first, count = block * size, piece(p.rows, size, block)
            left = p.left_block(b, batch, first, count, self.block_rows, t.lanes)
            kept = self.block_rows if self.chunks != 1 else 0
            sums = b.allocate("partial", [kept, t.width], self.dtype, "thread")
            with b.loop("panel", arith.minimum(t.panels, self.panels - run * t.panels)) as step:
                variants = panel_variants(run * t.panels + step, p.columns, t.width)
                for condition, panel, columns in variants:
                    with b.when(condition), b.loop("chunk", self.chunks) as number:
                        for right in self._right_readers(batch, panel, number, columns, count):
                            chunk = _Chunk(batch, first, panel, number, columns, left, right, sums)
                            for tile in row_tiles(b, count, t.rows, t.line or p.rows):
                                self._tile(chunk, *tile)

    def _steps(self, chunk: Index) -> Index:
        return piece(self.product.depth, self.tiling.chunk, chunk)

    def _right_readers(
        self, batch: Index, panel: Index, chunk: Index, columns: Index, rows: Index
    ) -> Iterator[RightReader]:
        """Yields each way to read the right operand, under the condition for it."""
        b, t, packed = self.b, self.tiling, self.packed
        if packed is None:
            yield self._unpacked_reader(batch, panel, chunk, columns)
            return
        read = partial(packed.read, (batch, panel, chunk))
        is_shared = ex.below(t.rows, rows) & packed.is_slow_to_read
        if is_shared is not ex.TRUE:
            with b.when(~is_shared):
                yield read
        if is_shared is not ex.FALSE:
            with b.when(is_shared):
                copy = b.allocate("right", [t.chunk, t.width], self.dtype, "thread")
                with b.loop("k", self._steps(chunk) // t.unroll) as turn, b.lanes(t.lanes) as lane:
                    for step, vector in itertools.product(range(t.unroll), range(t.vectors)):
                        at = turn * t.unroll + step, vector * t.lanes + lane
                        b.store(copy, at, read((), *at))
                yield lambda taps, k, column: copy[k, column]

    def _unpacked_reader(
        self, batch: Index, panel: Index, chunk: Index, columns: Index
    ) -> RightReader:
        b, p, t = self.b, self.product, self.tiling

        def in_place(taps: Sequence[Index], k: Index, column: Index) -> Expr:
            at = chunk * t.chunk + k, panel * t.width + column
            return p.right(batch, taps, *at, ex.below(column, columns))

        if not t.copy_right:
            return in_place
        if self._deep_right:
            return self._transposed(in_place, self._steps(chunk), columns)
        copy = b.allocate("right", [*p.taps, t.chunk, t.width], self.dtype, "thread")
        with b.loop("vector", self._vectors(columns)) as vector:
            is_whole = ex.at_most((vector + 1) * t.lanes, columns)
            is_empty = ex.at_most(columns, vector * t.lanes)
            for condition in (is_whole, ~is_whole & ~is_empty, is_empty):
                with b.when(condition), b.loops("tap", p.taps) as taps:
                    with b.loop("k", self._steps(chunk)) as k, b.lanes(t.lanes) as lane:
                        column = vector * t.lanes + lane
                        at = chunk * t.chunk + k, panel * t.width + column
                        known = {is_empty: ex.FALSE, is_whole: ex.TRUE}
                        guard = known.get(condition, ex.below(column, columns))
                        b.store(copy, (*taps, k, column), p.right(batch, taps, *at, guard))
        return lambda taps, k, column: copy[(*taps, k, column)]

    @cached_property
    def _deep_right(self) -> Callable[[Index, Index], list[ex.Load]] | None:
        """If each column is one run of memory, it gives the loads that start a column."""
        p = self.product
        run, column = Var("run", p.depth * arith.product(p.taps)), Var("column", p.columns)
        k, *taps = arith.unravel(run.index, [p.depth, *p.taps])
        sample = p.right(Var("batch", p.batches).index, taps, k, column.index, ex.TRUE)
        if p.dot.terms > 1 or not is_contiguous(sample, run) or is_contiguous(sample, column):
            return None
        return lambda batch, at: loads(p.right(batch, [0] * len(p.taps), 0, at, ex.TRUE))

    def _transposed(self, read: RightReader, steps: Index, columns: Index) -> RightReader:
        b, p, t = self.b, self.product, self.tiling
        shape, window = [t.chunk, *p.taps], arith.product(p.taps)
        room = arith.ceildiv(t.chunk * window, t.lanes) * t.lanes
        copy = b.allocate("right", [room, t.width], self.dtype, "thread")

        def element(row: Index, column: Index, guard: Expr) -> Expr:
            k, *taps = arith.unravel(row, shape)
            return only_if(guard, read(taps, k, column), 0)

        copy_matrix(b, copy, steps * window, self._vectors(columns) * t.lanes, element, t.lanes)
        return lambda taps, k, column: copy[arith.ravel((k, *taps), shape), column]

    def _vectors(self, columns: Index) -> int:
        t = self.tiling
        return -(-columns // t.lanes) if isinstance(columns, int) else t.vectors

    def _tile(self, chunk: _Chunk, number: Index, first: Index, height: int) -> None:
        b, p, t = self.b, self.product, self.tiling
        tile = RegisterTile(b, first, height, self._vectors(chunk.columns), t.lanes, self.dtype)
        is_first, is_last = ex.at_most(chunk.number, 0), ex.at_most(self.chunks - 1, chunk.number)
        with b.when(is_first):
            block, packed = (chunk.batch, chunk.panel, chunk.number), self.packed
            tile.fill((lambda row, column: packed.first_sum(block, column)) if packed else None)
        if self.chunks != 1:
            with b.when(~is_first):
                tile.fill(lambda row, column: chunk.partial[row, column])
        for taps, rows in self._taps(chunk.first_row + first, height):
            with b.loop("k", self._steps(chunk.number) // t.unroll) as turn:
                self._prefetch(chunk, number, taps, turn)
                for k in (turn * t.unroll + step for step in range(t.unroll)):
                    left = partial(chunk.left, taps, chunk.number * t.chunk + k)
                    tile.add_product(left, partial(chunk.right, taps, k), t.dot, rows)
        with b.when(is_last):
            for row, column, total in tile.results(chunk.columns):
                at = p.position(chunk.batch, chunk.first_row + row, chunk.panel * t.width + column)
                p.hooks.store(b, at, total)
        if self.chunks != 1:
            with b.when(~is_last):
                for row, column, total in tile.results():
                    b.store(chunk.partial, (row, column), total)

    def _taps(self, first: Index, height: int) -> Iterator[Taps]:
        if self._keeps_to_lines:
            yield from self.product.real_taps(self.b, first, height)
            return
        with self.b.loops("tap", self.product.taps) as taps:
            yield taps, range(height)

    def _prefetch_next_panel(
        self, chunk: _Chunk, tile: Index, taps: Sequence[Index], turn: Index
    ) -> None:
        """Of weights that are inputs, a panel is most often one run of memory."""
        p, t = self.product, self.tiling
        window, tiles = arith.product(p.taps), arith.ceildiv(self.block_rows, t.rows)
        if not self._deep_right or arith.bounds(p.depth * window)[1] * t.width > _MOST_PREFETCHED:
            return
        shape = self.chunks, tiles, *p.taps, t.chunk // t.unroll
        turns = arith.ravel((chunk.number, tile, *taps, turn), shape)
        first, *others = self._deep_right(chunk.batch, (chunk.panel + 1) * t.width)
        # Past the last panel, an index that is read or checked would itself be out of range.
        if not others and not any(isinstance(x, Opaque) for x in arith.leaves(first.offset)):
            prefetch_share(self.b, first.buffer, first.offset, turns, t.width * t.unroll, tiles)

    def _prefetch(self, chunk: _Chunk, tile: Index, taps: Sequence[Index], turn: Index) -> None:
        t, packed = self.tiling, self.packed
        if packed is None and t.prefetch:
            self._prefetch_next_panel(chunk, tile, taps, turn)
        elif packed is not None and t.prefetch:
            tiles = arith.ceildiv(self.block_rows, t.rows)
            start = prefetch_start(packed.buffer, (chunk.batch, chunk.panel, chunk.number), tiles)
            turns = arith.ravel((tile, *taps, turn), (1, *self.product.taps, t.chunk // t.unroll))
            elements = packed.per_step * t.unroll
            if self._keeps_to_lines and isinstance(tiles, int) and tiles > 2:
                # The first and the last tile may each pass over a line of taps.
                down, across = self.product.taps
                turns -= across * (t.chunk // t.unroll)
                elements = -(-elements * tiles * down // (tiles * down - 2))
            prefetch_share(self.b, packed.buffer, start, turns, elements, tiles)
