"""The template for products with few rows, which read each weight once and so need no tiles."""

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.gpu.formats import QUAD, format_named
from tilewright.kernels.gpu.operands import Operands, Reader
from tilewright.kernels.gpu.threads import Teams, fold
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer
from tilewright.schedule.template import Site, template
from tilewright.schedule.tree import need

MOST_ROWS = 8


@template
def gpu_thin_product(
    b: Builder, site: Site, *, format: str, threads: int, span: int, shuffles: bool, pack: bool
) -> None:
    """A team of `span` threads takes one column, with a sum for every row."""
    operands, form, teams = (
        Operands(site),
        format_named(format, False),
        Teams(threads, span, shuffles),
    )
    operands.require(form)
    g, run = operands.geometry, QUAD * form.terms
    need(isinstance(g.rows, int) and 0 < g.rows <= MOST_ROWS, f"it takes up to {MOST_ROWS} rows")
    rows = arith.estimate(g.rows)
    left, right = operands.left(form), operands.right(form, 1, run * span, pack)
    with teams.over(b, [g.batches, g.columns]) as ((batch, column), thread, is_own):
        member = teams.place(thread)[1]

        def quad(read: Reader, line: Index, step: Index, dtype: str) -> Buffer:
            held = b.register("held", run, dtype)
            with b.lanes(run) as lane:
                b.store(
                    held, [lane], read(batch, line, (step * span + member) * run + lane, ex.TRUE)
                )
            return held

        def add(totals: Buffer, step: Index) -> None:
            weights = quad(right, column, step, form.right)
            with b.unrolled("row", rows) as row:
                data = quad(left, row, step, form.left)
                with b.unrolled("word", QUAD) as word:
                    places = [word * form.terms + term for term in range(form.terms)]
                    words = (form.word([side[k] for k in places]) for side in (data, weights))
                    b.store(totals, [row], form.added(totals[row], *words))

        totals = fold(b, "add", form.total, rows, arith.ceildiv(operands.depth, run * span), add)
        joined = teams.join(b, thread, "add", [totals[row] for row in range(rows)])
        for row, total in enumerate(joined):
            b.store(totals, [row], total)
        with b.when(is_own & ex.below(member, 1)), b.unrolled("row", rows) as at:
            operands.hooks.store(b, g.position(batch, at, column), totals[at])
