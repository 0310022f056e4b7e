"""Finds the accesses in a vector loop that one instruction can make for all its lanes."""

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.expr import Buffer, Expr, NonNegative

# The C type that moves so many bytes, and its zero.
RAW_TYPES = {2: ("u16", "0"), 4: ("u32", "0"), 8: ("uint2", "ZERO2"), 16: ("uint4", "ZERO4")}


def piece_bytes(buffer: Buffer, lane: Var) -> int:
    return min(arith.estimate(lane.extent) * primitives.itemsize(buffer.dtype), max(RAW_TYPES))


def for_all_lanes(condition: Expr, lane: Var) -> Expr | None:
    """The condition without the lane, if the lanes always agree on it."""
    parts = []
    for part in ex.conjuncts(condition):
        if lane in part.leaves and isinstance(part, NonNegative):
            part = ex.at_most(0, part.index // lane.extent)
        if lane in part.leaves:
            return None
        parts.append(part)
    return ex.all_of(parts)


def vector_start(buffer: Buffer, offset: Index, lane: Var) -> Index | None:
    """The first lane's offset, if the lanes are neighbours and their vector is aligned.

    Every buffer starts on a multiple of 16 bytes, except a box inside another.
    """
    first, size = offset - lane, primitives.itemsize(buffer.dtype)
    is_run = arith.estimate(lane.extent).bit_count() == 1 and not arith.depends_on(first, lane)
    is_memory = buffer.scope in ("global", "shared") and buffer.outer_shape == buffer.shape
    is_memory |= buffer.scope == "texture" and lane.extent % 4 == 0
    return first if is_run and is_memory and first * size % piece_bytes(buffer, lane) == 0 else None
