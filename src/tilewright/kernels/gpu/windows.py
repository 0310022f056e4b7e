"""The template for depthwise convolutions, pools, and other short sums with many results."""

import itertools

from tilewright import arith
from tilewright.arith import Index, Opaque, Var
from tilewright.kernels.access import moving
from tilewright.kernels.gpu.threads import items
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.rewrite import rewrite
from tilewright.loop.stmt import Block
from tilewright.loop.tensor import combine, identity
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need

_MOST_TAPS, _MOST_UNROLLED_TERMS = 7, 64


def tile_axes(block: Block) -> tuple[list[Var], Var, Var]:
    """The outer axes of the result, and those of a tile's rows and of its lanes."""
    *outer, row, column = [Var("row", 1), Var("column", 1), *moving(block.axes)]
    return outer, row, column


@template
def gpu_windows(b: Builder, site: Site, *, threads: int, rows: int, lanes: int) -> None:
    """A thread keeps `lanes` results along the last axis, by `rows` on the one before.

    It loads a line of the window once, for all its rows.
    """
    hooks = Hooks(site.blocks)
    need(not hooks.producers, "inline the blocks before the reduction first")
    need(min(threads - 1, rows, lanes) >= 1, "sizes must be positive")
    anchor, reduction = hooks.anchor, hooks.anchor.reduction
    assert reduction is not None
    outer, row, column = tile_axes(anchor)
    need(row.extent % rows == 0 and column.extent % lanes == 0, "the tile must divide the result")
    looped, tap = moving(reduction.axes), Var("tap", 1)
    if looped and isinstance(looped[-1].extent, int) and looped[-1].extent <= _MOST_TAPS:
        *looped, tap = looped
    terms = arith.bounds(arith.product(axis.extent for axis in reduction.axes))[1]
    shape = [*(axis.extent for axis in outer), row.extent // rows, column.extent // lanes]
    with items(b, shape, threads) as (*place, top, vector):
        lane = Var("lane", lanes)
        at: dict[Var, Index] = dict(zip(outer, place, strict=True))
        at[column] = vector * lanes + lane.index
        totals = b.allocate("totals", [rows, lanes], reduction.value.dtype, "register")
        with b.unrolled("row", rows) as k, b.lanes(lanes) as own:
            b.store(totals, [k, own], identity(reduction.combiner, totals.dtype))
        held: dict[Expr, Buffer] = {}

        def on_load(read: Load) -> Expr:
            if any(isinstance(leaf, Opaque) for leaf in read.leaves):
                return read
            if ex.all_of(map(ex.within, read.indices, read.buffer.shape)) is ex.TRUE:
                # Every row then loads the same weight, wherever the window lies.
                return ex.select(read.guard, loaded(read.buffer[read.indices]), 0)
            return loaded(read)

        def loaded(read: Expr) -> Expr:
            if read not in held:
                held[read] = b.register("held", lanes, read.dtype)
                with b.lanes(lanes) as own:
                    b.store(held[read], [own], rewrite(read, {lane: own}))
            return held[read][lane.index]

        extents = [axis.extent for axis in looped]
        kind = "unrolled" if terms <= _MOST_UNROLLED_TERMS else "serial"
        with b.loop("line", arith.product(extents), kind) as line:  # type: ignore[arg-type]
            at |= dict(zip(looped, arith.unravel(line, extents), strict=True))
            for k, step in itertools.product(range(rows), range(arith.estimate(tap.extent))):
                values = {**at, row: top * rows + k, tap: step}
                counts = rewrite(reduction.where, values)
                term = rewrite(reduction.value, values, on_load, counts)
                total = totals[k, lane.index]
                total = ex.select(counts, combine(reduction.combiner, total, term), total)
                with b.lanes(lanes) as own:
                    b.store(totals, [k, own], rewrite(total, {lane: own}))
        with b.unrolled("row", rows) as k, b.lanes(lanes) as own:
            at |= {row: top * rows + k, column: vector * lanes + own}
            hooks.store(b, [at.get(axis, 0) for axis in anchor.axes], totals[k, own])
