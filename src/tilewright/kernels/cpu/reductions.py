"""Templates for reductions that are not matrix products: pools, depthwise convolution, sums."""

import itertools
from collections.abc import Mapping, Sequence

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.kernels.access import mergeable_run, moving, stride
from tilewright.kernels.inlining import MOST_FLOAT32_TERMS
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.rewrite import LoadRule, loads, rewrite
from tilewright.loop.stmt import Block
from tilewright.loop.tensor import Combiner, Reduce, combine, identity
from tilewright.ops.window import Convolution
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need

MOST_UNROLLED_TAPS = 7
_INDEPENDENT_SUMS = 4


def _total_dtype(reduction: Reduce, sums: int = 1) -> str:
    terms = arith.bounds(arith.product(axis.extent for axis in reduction.axes))[1] / sums
    is_long_sum = reduction.combiner == "add" and terms > MOST_FLOAT32_TERMS
    return (
        "float64" if is_long_sum and reduction.value.dtype == "float32" else reduction.value.dtype
    )


def _start(b: Builder, reduction: Reduce, lanes: int, dtype: str) -> Buffer:
    total = b.register("total", lanes, dtype)
    with b.lanes(lanes) as lane:
        b.store(total, [lane], identity(reduction.combiner, dtype))
    return total


def _accumulate(b: Builder, reduction: Reduce, total: Buffer, lane: Index, value: Expr) -> None:
    b.store(total, [lane], combine(reduction.combiner, total[lane], ex.cast(value, total.dtype)))


def _only_reduction(site: Site) -> tuple[Hooks, Reduce]:
    hooks = Hooks(site.blocks)
    need(not hooks.producers, "inline the blocks before the reduction first")
    assert hooks.anchor.reduction is not None
    return hooks, hooks.anchor.reduction


def fold_lanes(
    b: Builder,
    reduction: Reduce,
    at: Mapping[Var, Index],
    lanes: int,
    on_load: LoadRule | None = None,
) -> Expr:
    """One element of a reduction, with vectors that run along its last axes."""
    axes = moving(reduction.axes)
    split = len(axes) - mergeable_run(axes, [reduction.value, reduction.where], [])
    outer, inner = axes[:split], [axis.extent for axis in axes[split:]]
    length = arith.product(inner)
    while lanes > 1 and lanes // 2 >= arith.bounds(length)[1]:
        lanes //= 2
    count = _INDEPENDENT_SUMS if arith.bounds(length)[1] >= 2 * _INDEPENDENT_SUMS * lanes else 1
    dtype = _total_dtype(reduction, count * lanes)
    totals = [_start(b, reduction, lanes, dtype) for _ in range(count)]
    with b.loops("r", [axis.extent for axis in outer]) as steps:

        def add(total: Buffer, lane: Index, position: Index) -> None:
            values = {**at, **dict(zip(axes, steps + arith.unravel(position, inner), strict=True))}
            with b.when(rewrite(reduction.where, values, on_load)):
                _accumulate(b, reduction, total, lane, rewrite(reduction.value, values, on_load))

        rounds = length // (count * lanes) if count > 1 else 0
        with b.loop("round", rounds) as turn:
            for number, total in enumerate(totals):
                with b.lanes(lanes) as lane:
                    add(total, lane, (turn * count + number) * lanes + lane)
        done = rounds * count * lanes
        rest = length % (count * lanes) if count > 1 else length
        for position, lane in b.vectors("rest", rest, lanes):
            add(totals[0], lane, done + position)
    result = totals[0]
    with b.lanes(lanes) as lane:
        for other in totals[1:]:
            _accumulate(b, reduction, result, lane, other[lane])
    return ex.cast(join_lanes(b, reduction.combiner, result), reduction.value.dtype)


def join_lanes(b: Builder, combiner: Combiner, register: Buffer) -> Expr:
    """Reduces a vector, whose length is a power of two, to one number."""
    while (lanes := arith.estimate(register.size) // 2) >= 1:
        half = b.register("half", lanes, register.dtype)
        with b.lanes(lanes) as lane:
            b.store(half, [lane], ex.apply(combiner, register[lane], register[lane + lanes]))
        register = half
    return register[0]


@template
def reduce_along_lanes(b: Builder, site: Site, *, lanes: int) -> None:
    """A task for each result, with vectors along the reduced data."""
    hooks, reduction = _only_reduction(site)
    axes = hooks.anchor.axes
    with b.tasks([axis.extent for axis in axes]) as indices:
        total = fold_lanes(b, reduction, dict(zip(axes, indices, strict=True)), lanes)
        hooks.store(b, indices, total)


@template
def reduce_tiles(
    b: Builder, site: Site, *, lanes: int, rows: int, vectors: int, column_blocks: int
) -> None:
    """Keeps results in registers: `vectors` along the last axis, by `rows` on the one before.

    The innermost reduction axis is unrolled, so that the rows of a sliding window share loads.
    """
    hooks, reduction = _only_reduction(site)
    need(moving(hooks.anchor.axes), "the result is a single element")
    need(min(lanes, rows, vectors, column_blocks) >= 1, "sizes must be positive")
    _Tiles(b, hooks, reduction, lanes, rows).write(vectors, column_blocks)


def spans_groups(block: Block, lanes: int) -> bool:
    """Whether a vector holds several groups of a convolution, each with several channels."""
    tag = block.tag
    if not isinstance(tag, Convolution) or tag.groups == 1:
        return False
    inputs, channels = tag.weights.shape[-2:]
    return 1 < arith.estimate(inputs) < lanes and inputs == channels // tag.groups


def unrolled_axis(block: Block) -> Var | None:
    """The last axis of a reduction, or in small groups the last of the window, if it is short."""
    assert block.reduction is not None
    axes = block.reduction.axes
    if isinstance(block.tag, Convolution) and block.tag.groups > 1:
        axes = axes[:-1] if block.buffer.shape[-1] != block.tag.groups else axes
    last = moving(axes)[-1:]
    is_short = last and isinstance(last[0].extent, int) and last[0].extent <= MOST_UNROLLED_TAPS
    return last[0] if is_short else None


class _Tiles:
    def __init__(self, b: Builder, hooks: Hooks, reduction: Reduce, lanes: int, rows: int) -> None:
        self.b, self.hooks, self.reduction, self.lanes, self.rows = b, hooks, reduction, lanes, rows
        axes = moving(hooks.anchor.axes)
        *self.outer, self.row, self.column = axes if len(axes) > 1 else [Var("row", 1), *axes]
        self.tap = unrolled_axis(hooks.anchor) or Var("tap", 1)
        # Lanes that belong to different groups shuffle one loaded vector, by known amounts.
        self.shuffled = reduction.axes[-1] if spans_groups(hooks.anchor, lanes) else Var("k", 1)
        self.looped = [x for x in moving(reduction.axes) if x not in (self.tap, self.shuffled)]
        self.taps = range(arith.estimate(self.tap.extent))
        parts = ex.conjuncts(reduction.where)
        per_tile = [p for p in parts if not p.leaves & {self.row, self.tap, self.column}]
        per_lane = [
            p for p in parts if self.column in p.leaves or not isinstance(p, ex.NonNegative)
        ]
        per_row = [p for p in parts if p not in per_tile + per_lane]
        # Only a condition that is linear in the row and known before the loops is tested once.
        uneven = [p for p in per_row if not self._is_edge_test(p)]
        self.per_tile, self.per_lane = ex.all_of(per_tile), ex.all_of(per_lane + uneven)
        self.per_row = ex.all_of(p for p in per_row if p not in uneven)

    def _is_edge_test(self, part: Expr) -> bool:
        is_linear = isinstance(part, ex.NonNegative) and stride(part.index, self.row) is not None
        return is_linear and not part.leaves & {*self.looped, *self.outer}

    def write(self, vectors: int, column_blocks: int) -> None:
        b, width = self.b, vectors * self.lanes
        whole = self.column.extent // width
        each = arith.ceildiv(whole, column_blocks)
        row_tiles = arith.ceildiv(self.row.extent, self.rows)
        grid = [*(axis.extent for axis in self.outer), row_tiles, column_blocks]
        with b.tasks(grid) as (*outer, row_tile, block):
            at = dict(zip(self.outer, outer, strict=True))
            for condition, first, count, is_interior in self._row_variants(row_tile, row_tiles):
                rows = [first + step for step in range(count)]
                with b.when(condition):
                    with b.loop("column", arith.minimum(each, whole - block * each)) as step:
                        start = (block * each + step) * width
                        self._tile(at, rows, is_interior, start, width, width)
                    rest = self.column.extent % width
                    with b.when(ex.at_most(column_blocks - 1, block) & ex.below(0, rest)):
                        most = rest if isinstance(rest, int) else width
                        self._tile(at, rows, is_interior, whole * width, most, rest)

    def _is_interior(self, first: Index) -> Expr:
        last = first + self.rows - 1
        corners = itertools.product((first, last), self.taps)
        inside = (rewrite(self.per_row, {self.row: row, self.tap: tap}) for row, tap in corners)
        return ex.below(last, self.row.extent) & ex.all_of(inside)

    def _row_variants(self, tile: Index, tiles: Index) -> list[tuple[Expr, Index, int, bool]]:
        """When each kind of tile applies, its first row and height, and if it avoids edges."""
        first, extent = tile * self.rows, self.row.extent
        if isinstance(tiles, int) and isinstance(extent, int):
            ends = sorted({t for t in (0, 1, tiles - 2, tiles - 1) if 0 <= t < tiles})
            edges = [t for t in ends if self._is_interior(t * self.rows) is not ex.TRUE]
            low = min((t for t in ends if t not in edges), default=tiles)
            high = max((t for t in ends if t not in edges), default=-1)
            if len(edges) + max(high - low + 1, 0) == tiles:
                is_middle = ex.at_most(low, tile) & ex.at_most(tile, high)
                return [(is_middle, first, self.rows, True)] * (low <= high) + [
                    (ex.same(tile, t), t * self.rows, min(self.rows, extent - t * self.rows), False)
                    for t in edges
                ]
        interior = self._is_interior(first)
        return [(interior, first, self.rows, True), (~interior, first, self.rows, False)]

    def _tile(
        self,
        at: Mapping[Var, Index],
        rows: Sequence[Index],
        is_interior: bool,
        start: Index,
        width: int,
        used: Index,
    ) -> None:
        """The results in `rows` and in `used` columns from `start`, of at most `width`."""
        b, reduction, lanes = self.b, self.reduction, self.lanes
        offsets, dtype = range(0, width, lanes), _total_dtype(reduction)
        totals = {
            key: _start(b, reduction, lanes, dtype) for key in itertools.product(rows, offsets)
        }

        def is_real(row: Index) -> Expr:
            return ex.TRUE if is_interior else ex.below(row, self.row.extent)

        with b.loops("r", [axis.extent for axis in self.looped]) as steps:
            known = {**at, **dict(zip(self.looped, steps, strict=True))}
            with (
                b.when(rewrite(self.per_tile, known)),
                b.loop("k", self.shuffled.extent, "unrolled") as known[self.shuffled],
            ):
                for offset in offsets:
                    with b.lanes(lanes) as lane, b.when(ex.below(offset + lane, used)):
                        for number, tap in self._in_memory_order(len(rows)):
                            row, column = rows[number], start + offset + lane
                            values = {**known, self.row: row, self.tap: tap, self.column: column}
                            counted = self.per_lane if is_interior else self.per_row & self.per_lane
                            with b.when(is_real(row) & rewrite(counted, values)):
                                term = rewrite(reduction.value, values)
                                _accumulate(b, reduction, totals[row, offset], lane, term)
        for offset in offsets:
            with b.lanes(lanes) as lane, b.when(ex.below(offset + lane, used)):
                for row in rows:
                    values = {**at, self.row: row, self.column: start + offset + lane}
                    indices = [values.get(axis, 0) for axis in self.hooks.anchor.axes]
                    with b.when(is_real(row)):
                        total = ex.cast(totals[row, offset][lane], reduction.value.dtype)
                        self.hooks.store(b, indices, total)

    def _in_memory_order(self, rows: int) -> list[tuple[int, int]]:
        """Pairs of row and tap, ordered so that a loaded vector is used up before the next."""
        sliding = [x.offset for x in loads(self.reduction.value) if self.row in x.leaves]
        steps = [stride(offset, axis) for offset in sliding[:1] for axis in (self.row, self.tap)]
        per_row, per_tap = [abs(arith.estimate(step or 0)) for step in steps] or (0, 1)
        pairs = itertools.product(range(rows), self.taps)
        return sorted(pairs, key=lambda pair: pair[0] * per_row + pair[1] * per_tap)
