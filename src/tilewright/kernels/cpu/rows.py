"""The template for softmax and norms: every pass over a row runs while the row is in cache."""

from tilewright import arith
from tilewright.kernels.access import mergeable_run, moving
from tilewright.kernels.cpu.reductions import fold_lanes
from tilewright.kernels.layers import shares_rows
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.rewrite import rewrite
from tilewright.schedule.template import Site, template
from tilewright.schedule.tree import need


@template
def rows(b: Builder, site: Site, *, depth: int, lanes: int) -> None:
    """A task for each point of the first `depth` axes. Intermediate tensors shrink to one row."""
    need(shares_rows(site.blocks, depth), f"the blocks do not work row by row at depth {depth}")
    private: dict[Buffer, Buffer] = {}

    def on_load(read: Load) -> Expr:
        if read.buffer in private:
            return ex.load(private[read.buffer], read.indices[depth:], read.guard)
        return read

    with b.tasks(site.blocks[-1].buffer.shape[:depth]) as row:
        for block in site.blocks:
            target, prefix = block.buffer, row
            if block is not site.blocks[-1]:
                shape, prefix = target.shape[depth:], ()
                scope: ex.Scope = "register" if arith.product(shape) == 1 else "thread"
                target = private[block.buffer] = b.allocate(block.name, shape, target.dtype, scope)
            at = dict(zip(block.axes, row, strict=False))
            rest = block.axes[depth:]
            if block.reduction:
                total = fold_lanes(b, block.reduction, at, lanes, on_load)
                b.store(target, (*prefix, *[0] * len(rest)), total)
                continue
            axes = moving(rest)
            split = len(axes) - mergeable_run(axes, [block.value], [])
            inner = [axis.extent for axis in axes[split:]]
            with b.loops("i", [axis.extent for axis in axes[:split]]) as outer:
                for position, _ in b.vectors("j", arith.product(inner), lanes):
                    at |= dict(zip(axes, outer + arith.unravel(position, inner), strict=True))
                    indices = (*prefix, *(at.get(axis, 0) for axis in rest))
                    b.store(target, indices, rewrite(block.value, at, on_load))
