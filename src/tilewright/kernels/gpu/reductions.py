"""Templates in which a team of threads makes each result: sums, softmax and norms."""

from collections.abc import Mapping
from functools import partial, reduce

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.kernels.access import moving
from tilewright.kernels.gpu.threads import Teams, fold, short_or_serial
from tilewright.kernels.layers import shares_rows
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.nest import rewritten
from tilewright.loop.rewrite import only_if, rewrite
from tilewright.loop.tensor import Reduce, combine
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need


def _reduced(
    b: Builder, reduction: Reduce, at: Mapping[Var, Index], teams: Teams, thread: Index, lanes: int
) -> Expr:
    """One result, in every member of a team. Each takes `lanes` neighbouring terms at a time."""
    axes = moving(reduction.axes)
    extents, member = [axis.extent for axis in axes], teams.place(thread)[1]
    length, combiner = arith.product(extents), reduction.combiner

    def add(totals: Buffer, step: Index) -> None:
        with b.lanes(lanes) as lane:
            position = (step * teams.span + member) * lanes + lane
            values = {**at, **dict(zip(axes, arith.unravel(position, extents), strict=True))}
            is_real = ex.below(position, length)
            counts = is_real & rewrite(reduction.where, values, guard=is_real)
            term = rewrite(reduction.value, values, guard=counts)
            # With no branch, the loads of all the steps can be in flight together.
            total = ex.select(counts, combine(combiner, totals[lane], term), totals[lane])
            b.store(totals, [lane], total)

    steps = arith.ceildiv(length, teams.span * lanes)
    totals = fold(b, combiner, reduction.value.dtype, lanes, steps, add)
    own = reduce(partial(ex.apply, combiner), [totals[lane] for lane in range(lanes)])
    return teams.join(b, thread, combiner, [own])[0]


@template
def gpu_reduce(
    b: Builder,
    site: Site,
    *,
    threads: int,
    span: int,
    lanes: int,
    shuffles: bool,
    interleaved: bool,
) -> None:
    """Any reduction. Teams are `interleaved` where neighbouring results read neighbouring data."""
    hooks, teams = Hooks(site.blocks), Teams(threads, span, shuffles, interleaved)
    need(lanes >= 1, "sizes must be positive")
    anchor = hooks.anchor
    reduction = rewritten(anchor.body, {}, lambda x: hooks.load(x.buffer, x.indices, x.guard))
    assert isinstance(reduction, Reduce)
    with teams.over(b, [axis.extent for axis in anchor.axes]) as (point, thread, is_own):
        total = _reduced(
            b, reduction, dict(zip(anchor.axes, point, strict=True)), teams, thread, lanes
        )
        with b.when(is_own & ex.below(teams.place(thread)[1], 1)):
            hooks.store(b, point, total)


@template
def gpu_rows(
    b: Builder, site: Site, *, depth: int, threads: int, span: int, lanes: int, shuffles: bool
) -> None:
    """A team for each point of the first `depth` axes. Only the reductions' results are kept."""
    need(shares_rows(site.blocks, depth), f"the blocks do not work row by row at depth {depth}")
    need(lanes >= 1, "sizes must be positive")
    teams, last = Teams(threads, span, shuffles), site.blocks[-1]
    known: dict[Buffer, tuple[tuple[Var, ...], Expr]] = {}

    def on_load(read: Load) -> Expr:
        if read.buffer not in known:
            return read
        axes, value = known[read.buffer]
        return only_if(read.guard, rewrite(value, dict(zip(axes, read.indices, strict=False))), 0)

    with teams.over(b, last.buffer.shape[:depth]) as (row, thread, is_own):
        for block in site.blocks:
            body = rewritten(block.body, {}, on_load)
            if isinstance(body, Reduce):
                at = dict(zip(block.axes, row, strict=False))
                body = _reduced(b, body, at, teams, thread, lanes)
            known[block.buffer] = block.axes, body
        rest, member = last.buffer.shape[depth:], teams.place(thread)[1]
        length = arith.product(rest)
        for step in short_or_serial(b, arith.ceildiv(length, span * lanes)):
            with b.lanes(lanes) as lane:
                position = (step * span + member) * lanes + lane
                indices = (*row, *arith.unravel(position, rest))
                values = dict(zip(last.axes, indices, strict=True))
                with b.when(is_own & ex.below(position, length)):
                    b.store(last.buffer, indices, rewrite(known[last.buffer][1], values))
