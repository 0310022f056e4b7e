"""Cuts a fused kernel into layers: each is one sum, with the blocks that its template absorbs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import arith
from tilewright.kernels.access import is_contiguous, moving
from tilewright.kernels.inlining import has_small_groups, is_tiled, readers
from tilewright.loop import expr as ex
from tilewright.loop.cost import arithmetic_cost
from tilewright.loop.expr import Buffer
from tilewright.loop.stmt import Block
from tilewright.loop.tensor import stages
from tilewright.ops.attention import Attention
from tilewright.ops.matmul import MatrixProduct
from tilewright.ops.window import Convolution, Pooling
from tilewright.schedule import Schedule
from tilewright.schedule.template import is_epilogue

# Recomputing an operand for each task that needs it must cost less than a pass of its own.
_MOST_LOAD_HOOK_COST = 4


@dataclass(frozen=True)
class Layer:
    """A template that is yet to be applied."""

    template: str
    blocks: list[str]
    parameters: dict[str, Any]


def data_of(anchor: Block) -> Buffer | None:
    """What a layer that a chain can hold takes from the layer before."""
    tag = anchor.tag
    if isinstance(tag, MatrixProduct):
        return tag.left if len(tag.right.shape) == 2 else None
    return tag.data if isinstance(tag, Convolution | Pooling) and len(tag.window) == 2 else None


def handed_on(schedule: Schedule) -> list[Buffer]:
    """The results of layers that are the data of other layers."""
    data = [data_of(block) for block in schedule.blocks]
    return [x for x in data if x is not None and any(stage.reduction for stage in stages(x))]


def has_bytes(anchor: Block) -> bool:
    """Whether a product is one of bytes, with wider sums."""
    return anchor.buffer.dtype == "int32" and any(x.dtype == "int8" for x in anchor.reads)


def sums_of(schedule: Schedule, in_attention: Sequence[Buffer]) -> list[tuple[Block, list[str]]]:
    """Each reduction, with the names of all the blocks in its layer."""
    # Choose every epilogue first, so that no block is both one and an operand.
    taken = {block.name for block in schedule.blocks if block.buffer in in_attention}
    epilogues = []
    for block in schedule.blocks:
        if block.reduction and block.name not in taken:
            epilogue = [name for name in _epilogue(schedule, block) if name not in taken]
            taken.update(epilogue)
            epilogues.append((block, epilogue))
    found = []
    for block, epilogue in epilogues:
        before = _load_hooks(schedule, block, taken)
        if isinstance(block.tag, Attention) and block.tag.scores in in_attention:
            before = [x.name for x in schedule.blocks if x.buffer in block.tag.inside]
        found.append((block, [*before, block.name, *epilogue]))
    return found


def _epilogue(schedule: Schedule, anchor: Block) -> list[str]:
    users = readers(schedule, anchor)
    is_fusable = len(users) == 1 and anchor.buffer not in schedule.function.outputs
    is_fusable = is_fusable and users[0].buffer.scope != "texture"
    return [users[0].name] if is_fusable and is_epilogue(users[0], anchor) else []


def _load_hooks(schedule: Schedule, anchor: Block, taken: set[str]) -> list[str]:
    """The blocks that are better computed as `anchor` loads its operands."""
    candidates = [
        block
        for block in schedule.blocks
        if is_tiled(anchor)
        and not block.reduction
        and block.name not in taken
        and block.buffer not in schedule.function.outputs
        and readers(schedule, block) == [anchor]
        and (arithmetic_cost(block.value) <= _MOST_LOAD_HOOK_COST or _is_stem_input(block, anchor))
        and all(read.guard is ex.TRUE for read in block.reads)
        and not _is_scattered_left(block, anchor)
    ]
    return [block.name for block in candidates]


def _is_stem_input(block: Block, anchor: Block) -> bool:
    """An image is best quantised as its few planes are gathered into words."""
    is_thin = isinstance(anchor.tag, Convolution) and arith.estimate(block.buffer.shape[-1]) <= 4
    return is_thin and has_bytes(anchor)


def _is_scattered_left(block: Block, anchor: Block) -> bool:
    """Many tasks read each row of a matrix, so one that is slow to gather is gathered only once."""
    is_left = isinstance(anchor.tag, MatrixProduct) and anchor.tag.left is block.buffer
    return is_left and not is_contiguous(block.value, block.axes[-1])


def runs_along_lanes(block: Block) -> bool:
    """Whether vectors should run along the reduced data, rather than across the results."""
    assert block.reduction is not None
    results, reduced = moving(block.axes), moving(block.reduction.axes)
    if not results or not reduced:
        return not results
    if is_contiguous(block.value, results[-1]):
        return False
    if has_small_groups(block) and block.buffer.shape[-1] != getattr(block.tag, "groups", 0):
        return False
    return is_contiguous(block.value, reduced[-1]) and arith.estimate(reduced[-1].extent) >= 4


def shares_rows(blocks: Sequence[Block], depth: int) -> bool:
    """Whether the blocks agree on their first `depth` axes, and never look across them."""
    inside = {block.buffer for block in blocks}
    for block in blocks:
        if len(block.axes) < depth or block.buffer.shape[:depth] != blocks[-1].buffer.shape[:depth]:
            return False
        if block.reduction and moving(block.axes[depth:]):
            return False
        if any(
            x.buffer in inside and x.indices[:depth] != block.indices[:depth] for x in block.reads
        ):
            return False
    return True


def row_passes(schedule: Schedule) -> tuple[list[Block], int] | None:
    """The passes of a softmax or norm with what follows them, and how many axes count its rows."""
    blocks = schedule.blocks
    first = next((block for block in blocks if block.reduction), None)
    if first is None or first is blocks[-1] or is_tiled(first) or not runs_along_lanes(first):
        return None
    depth = max((k + 1 for k, axis in enumerate(first.axes) if axis.extent != 1), default=0)
    # Blocks before the first reduction join in only if they too work row by row.
    for start in (0, blocks.index(first)):
        chosen = blocks[start:]
        is_inside = all(block.buffer not in schedule.function.outputs for block in chosen[:-1])
        is_single_pass = len(chosen) == 2 and _epilogue(schedule, first)
        if is_inside and not is_single_pass and shares_rows(chosen, depth):
            return chosen, depth
    return None


def cut_reduction(schedule: Schedule, block: Block, parts: int) -> str:
    """Gives a new block that sums each of so many parts of the outermost reduced axis."""
    assert block.reduction is not None
    axis = moving(block.reduction.axes)[0]
    outer = arith.estimate(axis.extent)
    loop = schedule.get_loops(block.name)[block.all_axes.index(axis)]
    pieces = schedule.split(loop, [None, -(-outer // min(outer, parts))])[0]
    return schedule.rfactor(pieces, factor_axis=0)
