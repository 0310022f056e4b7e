"""The template for matrix products and convolutions, which are products with a gathered left side.

A block stages both operands in shared memory, a chunk of the depth at a time, and fetches the next
chunk while it multiplies. Where results are few, the depth is shared out as well: among `slices` of
a block, and among `splits` of the grid, whose sums a second launch adds.
"""

from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.gpu.formats import QUAD, as_type, format_named
from tilewright.kernels.gpu.multiplying import Spread, Sums
from tilewright.kernels.gpu.operands import Operands
from tilewright.kernels.gpu.staging import Loader, Tile, tile_words
from tilewright.kernels.gpu.threads import items
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.schedule.template import Site, template
from tilewright.schedule.tree import need

_SPARE_COLUMNS = 8


@dataclass(frozen=True)
class Tiling:
    """A block's `rows` and `columns`, and the `words` of a chunk. `Spread` has the others."""

    format: str
    tensor_cores: bool
    rows: int
    columns: int
    down: int
    across: int
    words: int
    slices: int = 1
    splits: int = 1
    pack: bool = False

    @cached_property
    def spread(self) -> Spread:
        return Spread(self.rows, self.columns, self.down, self.across, self.tensor_cores)

    @property
    def threads(self) -> int:
        return self.spread.threads * self.slices

    @property
    def chunk_words(self) -> int:
        return tile_words(self.rows, self.words) + tile_words(self.columns, self.words)

    @property
    def held_words(self) -> int:
        """Of the next chunk, in each thread."""
        sides = self.rows, self.columns
        return sum(-(-side * self.words // (QUAD * self.threads)) * QUAD for side in sides)

    @property
    def registers(self) -> int:
        """An estimate, for each thread."""
        fragments = QUAD * (self.down * (1 + self.tensor_cores) + self.across)
        sums = self.down * self.across * self.spread.unit.sums
        return sums + fragments + 2 * self.held_words + 24

    @property
    def _result_words(self) -> int:
        return self.slices * self.rows * (self.columns + _SPARE_COLUMNS)

    @property
    def passes(self) -> int:
        """The results leave through the memory of the chunks, so many rows at a time."""
        counts = [n for n in range(1, self.down + 1) if self.down % n == 0]
        return next(
            (n for n in counts if self._result_words <= 2 * self.chunk_words * n), self.down
        )

    @property
    def shared_words(self) -> int:
        return max(2 * self.chunk_words, self._result_words // self.passes)

    @property
    def is_even(self) -> bool:
        steps, rest = divmod(self.words, self.slices * self.spread.unit.words)
        has_runs = self.words <= 4 * QUAD or self.words % (4 * QUAD) == 0
        return (
            self.spread.is_even and steps > 0 and not rest and has_runs and not self.columns % QUAD
        )


@template
def gpu_product(b: Builder, site: Site, **parameters: Any) -> None:
    """Takes the fields of `Tiling`."""
    need(min(x for x in parameters.values() if type(x) is int) >= 1, "sizes must be positive")
    tiling = Tiling(**parameters)
    need(tiling.is_even and tiling.threads > 1, "the sizes must divide each other")
    _Writer(b, Operands(site), tiling).write()


class _Writer:
    def __init__(self, b: Builder, operands: Operands, tiling: Tiling) -> None:
        self.b, self.operands, self.tiling, self.g = b, operands, tiling, operands.geometry
        self.form = format_named(tiling.format, tiling.tensor_cores)
        operands.require(self.form)
        shape = [tiling.splits, self.g.batches, self.g.rows, self.g.columns]
        self.parts = Buffer("parts", shape, self.form.total)

    def write(self) -> None:
        b, t, g = self.b, self.tiling, self.g
        tiles = arith.ceildiv(g.columns, t.columns), arith.ceildiv(g.rows, t.rows)
        with b.tasks([t.splits, g.batches, *tiles]) as place, b.threads(t.threads) as self.thread:
            self.split, self.batch, across, down = place
            self.top, self.left = down * t.rows, across * t.columns
            self.memory = b.allocate("tiles", [t.shared_words], "int32", "shared")
            self.slice = self.thread // t.spread.threads
            sums = Sums(b, self.thread % t.spread.threads, t.spread, self.form)
            self._multiply(sums)
            for number in range(t.passes):
                self._store(sums, number)
        if t.splits > 1:
            self._add_splits()

    def _loaders(self) -> tuple[Loader, Loader]:
        t, o, form = self.tiling, self.operands, self.form
        left, right = o.left(form), o.right(form, t.columns, t.words * form.terms, t.pack)
        loader = partial(Loader, self.b, (self.thread, t.threads))
        is_deep, is_rounded = o.is_right_deep and not t.pack, o.is_right_rounded(form, t.pack)
        return (
            loader((t.rows, t.words), form, partial(left, self.batch), o.is_left_deep),
            loader((t.columns, t.words), form, partial(right, self.batch), is_deep, is_rounded),
        )

    def _multiply(self, sums: Sums) -> None:
        b, t, loaders = self.b, self.tiling, self._loaders()
        chunks = arith.ceildiv(self.operands.depth, t.words * self.form.terms)
        each = arith.ceildiv(chunks, t.splits)
        first = self.split * each
        count = each if each * t.splits == chunks else arith.minimum(each, chunks - first)

        def tiles(turn: Index) -> tuple[Tile, Tile]:
            start = turn % 2 * t.chunk_words
            later = start + tile_words(t.rows, t.words)
            return Tile(self.memory, start, t.rows, t.words), Tile(
                self.memory, later, t.columns, t.words
            )

        def fetch(turn: Index) -> None:
            # The weights come first, as they need not wait for the launch before.
            for loader, top in ((loaders[1], self.left), (loaders[0], self.top)):
                with b.when(ex.below(turn, count)):
                    loader.fetch(top, (first + turn) * t.words)

        fetch(0)
        with b.loop("chunk", count) as turn:
            for loader, tile in zip(loaders, tiles(turn), strict=True):
                loader.put(tile)
            # After the barrier, NVIDIA's compiler would move these loads down past the products.
            fetch(turn + 1)
            b.barrier()
            share = t.words // t.slices
            sums.add_product(*tiles(turn), self.slice * share, share)

    def _store(self, sums: Sums, number: int) -> None:
        """By way of shared memory, so that the epilogue is written once, and on whole vectors."""
        b, t, g = self.b, self.tiling, self.g
        rows, width = t.rows // t.passes, t.columns + _SPARE_COLUMNS

        def slot(slice_: Index, row: Index, column: Index) -> Expr:
            return self.memory[(slice_ * rows + row) * width + column]

        b.barrier()
        for row, column, total in sums.each(number * t.down // t.passes, t.down // t.passes):
            b.assign(slot(self.slice, row - number * rows, column), as_type(total, "int32"))
        b.barrier()
        count = rows * t.columns // QUAD
        with b.loop("turn", -(-count // t.threads)) as turn:
            item = turn * t.threads + self.thread
            row, quad = arith.unravel(item, [rows, t.columns // QUAD]) if rows > 1 else (0, item)
            at = self.top + number * rows + row
            with b.when(ex.below(item, count) & ex.below(at, g.rows)), b.lanes(QUAD) as lane:
                column = quad * QUAD + lane
                terms = [as_type(slot(k, row, column), self.form.total) for k in range(t.slices)]
                place, total = (self.batch, at, self.left + column), reduce(Expr.__add__, terms)
                with b.when(ex.below(place[2], g.columns)):
                    if t.splits > 1:
                        b.store(self.parts, (self.split, *place), total)
                    else:
                        self.operands.hooks.store(b, g.position(*place), total)

    def _add_splits(self) -> None:
        b, g = self.b, self.g
        lanes = QUAD if g.columns % QUAD == 0 else 1
        with items(b, [g.batches, g.rows, g.columns // lanes]) as (batch, row, vector):
            with b.lanes(lanes) as lane:
                place = batch, row, vector * lanes + lane
                terms = [self.parts[(k, *place)] for k in range(self.tiling.splits)]
                self.operands.hooks.store(b, g.position(*place), reduce(Expr.__add__, terms))
