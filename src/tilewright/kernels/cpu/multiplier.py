"""Multiplies a task's private block of rows by panels of packed weights, tile by tile."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.cpu.tile import RegisterTile, prefetch_share, prefetch_start, row_tiles
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.tensor import Tensor, compute
from tilewright.schedule.template import Site

# Gives the left operand at a row of a block and a depth.
Rows = Callable[[Index, Index], Expr]


@dataclass(frozen=True)
class Panel:
    """One block of weights: a panel of columns, at one `slot` of the depth."""

    batch: Index
    number: Index
    slot: Index
    columns: Index  # that it really has


class Multiplier:
    """The plain method, and the frame for the others.

    `weights` is (batch, panel, slot, depth, column). Panels are used `run` at a time: all of a
    run's at one slot, and then the next slot. They are packed in that order.
    """

    # Packed rows of weights that one turn of the inner loop takes.
    rows_per_turn = 1

    def __init__(
        self,
        b: Builder,
        site: Site,
        weights: Tensor,
        lanes: int,
        height: int,
        run: int = 1,
        prefetch: bool = True,
    ) -> None:
        self.b, self.site, self.lanes, self.height = b, site, lanes, height
        self._run, self._prefetches = run, prefetch
        self.depth, self.width = map(arith.estimate, weights.shape[-2:])
        encoded = self._encode(weights)
        batches, panels, slots, *block = encoded.shape

        def element(batch: Index, turn: Index, slot: Index, step: Index, *at: Index) -> Expr:
            return encoded[(batch, turn * run + step, slot, *at)]

        shape = (batches, panels // run, slots, run, *block)
        self.weights = site.pack(compute("packed", shape, element))

    def _encode(self, weights: Tensor) -> Tensor:
        return weights

    def allocate(self, slots: int, rows: Index) -> Buffer:
        """The task's left operand, as (slot, row, depth). With one slot, each reuses it."""
        self._slots, self._most_rows = slots, rows
        # Odd sizes spread rows and slots over the sets of the cache.
        pitch = (arith.ceildiv(self.depth, self.lanes) // 2 * 2 + 1) * self.lanes
        self.left = self.b.allocate(
            "left", [slots, rows + 1 - rows % 2, pitch], "float32", "thread"
        )
        return self.left

    def held(self, slot: Index) -> Index:
        return slot if self._slots > 1 else 0

    def prepare(self, batch: Index, slot: Index, count: Index, source: Rows | None = None) -> None:
        """Readies `count` rows, which come from `source` or are already in the buffer."""
        if source:
            with self.b.loop("row", count) as row:
                for k, _ in self.b.vectors("k", self.depth, self.lanes):
                    self.b.store(self.left, (self.held(slot), row, k), source(row, k))

    def products(self, panel: Panel, count: Index, all_rows: Index) -> Iterator[RegisterTile]:
        """Yields each tile of sums, inside its loop."""
        for number, first, height in row_tiles(self.b, count, self.height, all_rows):
            tile = RegisterTile(self.b, first, height, self.vectors(panel), self.lanes, "float32")
            tile.fill()
            for k in self.turns(panel, number, self.depth):
                tile.add_product(*self.operands(panel, k))
            yield tile

    def vectors(self, panel: Panel) -> int:
        return -(-(panel.columns if isinstance(panel.columns, int) else self.width) // self.lanes)

    def _block(self, panel: Panel) -> tuple[Index, ...]:
        return panel.batch, panel.number // self._run, panel.slot, panel.number % self._run

    def operands(
        self, panel: Panel, k: Index
    ) -> tuple[Callable[[Index], Expr], Callable[[Index], Expr]]:
        """The left one by row, and the right one by column."""
        return (
            lambda row: self.left[self.held(panel.slot), row, k],
            lambda column: self.weights[(*self._block(panel), k, column)],
        )

    def turns(self, panel: Panel, tile: Index, count: int) -> Iterator[Index]:
        """The inner loop, which also fetches a share of the next block of weights."""
        with self.b.loop("k", count) as k:
            if self._prefetches:
                tiles = arith.ceildiv(self._most_rows, self.height)
                # Turns that read all over a block need the whole of it early, even with one tile.
                passes = tiles if self.rows_per_turn == 1 else 2
                start = prefetch_start(self.weights, self._block(panel), passes)
                elements = self.rows_per_turn * self.width
                prefetch_share(self.b, self.weights, start, tile * count + k, elements, tiles)
            yield k
