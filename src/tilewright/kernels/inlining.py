"""Decides which tensors of a fused kernel are recomputed where they are read, not stored."""

from collections.abc import Collection

from tilewright import arith
from tilewright.kernels.access import is_contiguous, moving
from tilewright.loop.cost import arithmetic_cost
from tilewright.loop.expr import Buffer
from tilewright.loop.stmt import Block
from tilewright.ops.matmul import MatrixProduct
from tilewright.ops.window import Convolution
from tilewright.schedule import Schedule

# A step this cheap is recomputed a few times rather than stored and loaded.
_CHEAP_COST, _CHEAP_REPEATS, _WIDENING_COST = 2, 3, 3
_SMALL_GROUPS = (2, 4, 8)
# A float32 sum of more terms than this visibly drifts, unless it is kept in parts or in float64.
MOST_FLOAT32_TERMS = 256
TILED_TYPES = ("float32", "float64", "int32")


def is_tiled(block: Block) -> bool:
    """Whether a template for products suits a block."""
    is_product = isinstance(block.tag, Convolution | MatrixProduct)
    return is_product and block.buffer.dtype in TILED_TYPES and not has_small_groups(block)


def has_small_groups(block: Block) -> bool:
    """Whether a convolution's groups have too few columns, so that vectors should span them."""
    tag = block.tag
    if not isinstance(tag, Convolution) or tag.groups == 1:
        return False
    *taps, inputs, channels = tag.weights.shape
    outputs = channels // tag.groups
    is_short = arith.bounds(arith.product(taps) * inputs)[1] <= MOST_FLOAT32_TERMS
    return outputs == 1 or (outputs in _SMALL_GROUPS and inputs in (1, outputs) and is_short)


def readers(schedule: Schedule, block: Block) -> list[Block]:
    return [user for user in schedule.blocks if any(x.buffer is block.buffer for x in user.reads)]


def inline_producers(schedule: Schedule, kept: Collection[Buffer] = ()) -> None:
    """Goes from the output backwards, so that the readers of each block are already final."""
    for name in reversed([block.name for block in schedule.blocks]):
        block = schedule.block(name)
        if block.reduction or block.buffer in (*kept, *schedule.function.outputs):
            continue
        users = readers(schedule, block)
        if not any(map(is_tiled, users)) and _is_worth_inlining(block, users):
            schedule.compute_inline(name)


def _is_worth_inlining(block: Block, users: list[Block]) -> bool:
    evaluations = sum(
        arith.product(axis.extent for axis in user.all_axes)
        for user in users
        for read in user.reads
        if read.buffer is block.buffer
    )
    repeats = arith.estimate(evaluations) / max(arith.estimate(block.buffer.size), 1)
    if repeats <= 1:
        return True
    is_simple = all(is_contiguous(block.value, axis) for axis in moving(block.axes)[-1:])
    cost = arithmetic_cost(block.value)
    # Widening bytes again is cheaper than reading four times as much.
    if cost <= _WIDENING_COST and {x.dtype for x in block.reads} == {"uint8"}:
        return is_simple
    return is_simple and (cost == 0 or (cost <= _CHEAP_COST and repeats <= _CHEAP_REPEATS))
