"""How a block's reads move through memory."""

from collections.abc import Sequence

from tilewright import arith
from tilewright.arith import Index, Opaque, Var
from tilewright.loop.expr import Checked, Expr, IndexValue, Load, NonNegative
from tilewright.loop.rewrite import loads, walk


def stride(offset: Index, axis: Var) -> Index | None:
    """The step of `offset` along `axis`, or None if it is uneven or comes from data."""
    if any(isinstance(leaf, Opaque) and axis in leaf.leaves for leaf in arith.leaves(offset)):
        return None
    return arith.coefficient(offset, axis)


def is_contiguous(value: Expr, axis: Var) -> bool:
    """Whether a vector along `axis` needs only whole-vector loads and broadcasts."""
    return all(stride(read.offset, axis) in (0, 1) for read in loads(value))


def moving(axes: Sequence[Var]) -> list[Var]:
    return [axis for axis in axes if axis.extent != 1]


def mergeable_run(axes: Sequence[Var], values: Sequence[Expr], offsets: Sequence[Index]) -> int:
    """How many trailing `axes` can act as one without bringing a division into any index."""
    nodes = walk(*values)
    indices = [*offsets, *(node.offset for node in nodes if isinstance(node, Load))]
    indices += [node.index for node in nodes if isinstance(node, IndexValue | NonNegative)]
    if any(isinstance(node, Checked) and set(axes[-2:]) & node.leaves for node in nodes):
        return min(len(axes), 1)
    count = min(len(axes), 1)
    while count < len(axes):
        outer, inner = axes[-count - 1], axes[-count]
        for index in indices:
            step = stride(index, inner)
            if step is None or stride(index, outer) != step * inner.extent:
                return count
        count += 1
    return count
