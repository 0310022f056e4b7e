"""Primitives that move a block into the loops of its consumers or of its producer."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.loop import expr as ex
from tilewright.loop.expr import Expr, NonNegative
from tilewright.loop.nest import Placed, placed_blocks, replaced
from tilewright.loop.region import covering_range
from tilewright.loop.stmt import Block, Body, For, Function, loop_nest
from tilewright.schedule import tree
from tilewright.schedule.tree import Result, changed, find_block, find_loop, need

Range = tuple[Index, Index]


def _nest_over(function: Function, block: Block, ranges: Sequence[Range]) -> Body:
    """`block` in fresh loops over a start and a length for each of its axes."""
    without = changed(function, {block: ()})
    nest = loop_nest(block, ranges, lambda name: tree.fresh_name(without, name))
    return (nest,)


def _position(loop: For, placed: Placed) -> int:
    """Which statement of the loop's body holds a block."""
    path = (*placed.loops, placed.block)
    return loop.body.index(path[path.index(loop) + 1])


def compute_at(function: Function, name: str, loop_name: str) -> Result:
    """Computes, in each step of a consumer's loop, only what that step reads.

    `for i: T[i] = f(i)` and `for o: for j: U[o*4 + j] = T[o*4 + j]` become
    `for o: { for i in range(4): T[o*4 + i] = f(o*4 + i); for j: ... }`, and T shrinks to 4.
    """
    placed, path = find_block(function, name), find_loop(function, loop_name)
    block, loop = placed.block, path[-1]
    need(block.buffer not in function.outputs, f"{name} is an output; use reverse_compute_at")
    tree.need_sole_writer(function, placed)
    tree.need_no_template_reader(function, block.buffer)
    users = tree.readers(function, block.buffer)
    for user in users:
        need(loop in user.loops, f"{user.block.name} reads {name}, and is not inside {loop_name}")
    for producer in tree.producers(function, placed):
        is_apart = producer.stage not in (placed.stage, path[0])
        need(is_apart, f"its producer {producer.block.name} has been placed; move consumers first")
    reads = [(at, x.sharing(block.buffer, loop)) for x in users for at in x.accesses(block.buffer)]
    ranges = [
        covering_range([(at[axis], inner) for at, inner in reads], size)
        for axis, size in enumerate(block.buffer.shape)
    ]
    at = min(_position(loop, user) for user in users)
    before, after = (replaced(part, {block: ()}) for part in (loop.body[:at], loop.body[at:]))
    body = before + _nest_over(function, block, ranges) + after
    return changed(function, {block: (), loop: (replace(loop, body=body),)}), []


def reverse_compute_at(function: Function, name: str, loop_name: str) -> Result:
    """Computes, in each step of a producer's loop, what follows from that step's results."""
    placed, path = find_block(function, name), find_loop(function, loop_name)
    block, loop = placed.block, path[-1]
    tree.need_sole_writer(function, placed)
    tree.need_own_loops(function, placed)
    found = [x for x in tree.producers(function, placed) if not _is_start(function, x)]
    inside = [producer for producer in found if loop in producer.loops]
    need(inside, f"no producer of {name} is inside {loop_name}")
    for producer in found:
        is_done = function.body.index(producer.stage) < function.body.index(path[0])
        need(producer in inside or is_done, f"{producer.block.name} is not finished in {loop_name}")
    tiles = [_consumed_tile(block, producer, loop) for producer in inside]
    need(all(tile == tiles[0] for tile in tiles), f"the producers of {name} make different tiles")
    ranges, limits, guard = tiles[0]
    (nest,) = _nest_over(function, block, ranges)
    (moved,) = (each.block for each in placed_blocks((nest,)))
    for axis, limit in limits:
        guard = guard & ex.at_most(moved.bindings[axis] - ranges[axis][0], limit)
    guarded = replaced((nest,), {moved: (replace(moved, guard=moved.guard & guard),)})
    return changed(function, {block: (), loop: (replace(loop, body=loop.body + guarded),)}), []


def _is_start(function: Function, placed: Placed) -> bool:
    """Whether it only stores the identity of a decomposed reduction."""
    others = tree.writers(function, placed.block.buffer)
    return placed.block.starts_itself and any(not x.block.starts_itself for x in others)


def _consumed_tile(
    block: Block, producer: Placed, loop: For
) -> tuple[list[Range], list[tuple[int, Index]], Expr]:
    """The range of each axis of `block` that one step of `loop` makes ready.

    With it come the greatest offsets into those ranges that are real, and when the step runs.
    """
    source, inner = producer.block, producer.inside(loop)
    outer = producer.loops[: producer.loops.index(loop) + 1]
    need(source.is_whole, f"{source.name} computes only part of its tensor")
    if unfinished := [each.var.name for each in outer if producer.reduces(each)]:
        need(False, f"{source.name} is still being summed over {unfinished[0]} there")
    spatial = source.bindings[: len(source.axes)]
    ranges: list[Range] = [(0, axis.extent) for axis in block.axes]
    offsets: dict[int, Index] = {}
    for dimension, binding in enumerate(spatial):
        start = arith.substitute(binding, dict.fromkeys(inner, 0))
        if not any(arith.depends_on(binding, each.var) for each in outer):
            continue
        length = _dense_length(binding - start, inner)
        need(
            length is not None, f"a step of {loop.var.name} does not compute a box of {source.name}"
        )
        read = {x.indices[dimension] for x in block.reads if x.buffer is source.buffer}
        axes = [k for k, axis in enumerate(block.axes) if read == {axis.index} and k not in offsets]
        is_plain = axes and block.axes[axes[0]].extent == source.buffer.shape[dimension]
        need(is_plain, f"{block.name} reads elements of {source.name} from other steps of the loop")
        assert length is not None
        ranges[axes[0]], offsets[axes[0]] = (start, length), binding - start
    used = [arith.leaves(binding) & set(inner) for binding in spatial]
    need(sum(map(len, used)) == len(frozenset().union(*used)), "the inner loops have been fused")
    limits, guard = [], ex.TRUE
    tiled = frozenset().union(*map(arith.leaves, offsets.values())) & set(inner)
    for part in ex.conjuncts(source.guard):
        assert isinstance(part, NonNegative)
        if part.leaves.isdisjoint(inner):
            guard = guard & part  # type: ignore[assignment]
        elif part.leaves & (tiled | {each.var for each in outer}):
            rests = [(axis, part.index + offset) for axis, offset in offsets.items()]
            fitting = [(axis, rest) for axis, rest in rests if arith.leaves(rest).isdisjoint(inner)]
            need(fitting, f"the tail of {source.name} cannot be followed; split it evenly")
            limits.append(fitting[0])
    return ranges, limits, guard


def _dense_length(offset: Index, inner: Sequence[Var]) -> Index | None:
    """N, if `offset` takes each value below N as the inner loops run."""
    steps = {var: arith.coefficient(offset, var) for var in inner if arith.depends_on(offset, var)}
    length: Index = 1
    while steps:
        var = next((var for var, step in steps.items() if step == length), None)
        if var is None:
            return None
        length = length * var.extent
        del steps[var]
    return length
