"""Primitives that copy a tensor, or change how it is stored."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright import arith
from tilewright.arith import Var
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.nest import rewritten
from tilewright.loop.stmt import Block, Body, Function, Layout, Stmt, loop_nest, statements
from tilewright.schedule import tree
from tilewright.schedule.tree import Result, changed, find_block, need

_MOST_CHECKED_ELEMENTS = 1 << 27


def buffer_of(block: Block, which: Any) -> Buffer:
    """`which` is a name, or "read" or "write" with a position."""
    read = list(dict.fromkeys(load.buffer for load in block.reads))
    named = {buffer.name: buffer for buffer in (*read, block.buffer)}
    placed = {("read", k): buffer for k, buffer in enumerate(read)} | {("write", 0): block.buffer}
    found = named.get(which) if isinstance(which, str) else placed.get(tuple(which))
    reads = [buffer.name for buffer in read]
    need(
        found,
        f"{block.name} has no buffer {which!r}; it reads {reads} and writes {block.buffer.name}",
    )
    assert found is not None
    return found


def _copy(name: str, source: Buffer, target: Buffer) -> Stmt:
    axes = tuple(Var(f"ax{position}", size) for position, size in enumerate(source.shape))
    indices = tuple(axis.index for axis in axes)
    return loop_nest(Block(name, target, axes, indices, source[indices]))


def _cache_for(function: Function, buffer: Buffer, scope: str) -> Buffer:
    """A buffer is as private and small as its loops allow. A "shared" one serves a GPU block."""
    cache = Buffer(tree.fresh_name(function, f"{buffer.name}_{scope}"), buffer.shape, buffer.dtype)
    cache.is_cooperative = scope.startswith("shared")
    return cache


def cache_read(function: Function, name: str, position: int | str, scope: str) -> Result:
    """`U[i] = f(A[i])` becomes `A_local[i] = A[i]; U[i] = f(A_local[i])`."""
    placed = find_block(function, name)
    source = buffer_of(placed.block, position if isinstance(position, str) else ("read", position))
    need(source is not placed.block.buffer, f"{name} does not read {source.name}")
    is_ready = all(writer.stage is not placed.stage for writer in tree.writers(function, source))
    need(is_ready, f"{source.name} is computed within the loops of {name}; cache it before that")
    cache = _cache_for(function, source, scope)

    def on_load(read: Load) -> Expr:
        return ex.load(cache, read.indices, read.guard) if read.buffer is source else read

    user = replace(placed.block, body=rewritten(placed.block.body, {}, on_load), tag=None)
    stage = changed(replace(function, body=(placed.stage,)), {placed.block: (user,)}).body
    return changed(function, {placed.stage: (_copy(cache.name, source, cache), *stage)}), [
        cache.name
    ]


def cache_write(function: Function, name: str, position: int | str, scope: str) -> Result:
    """`U[i] = f(i)` becomes `U_local[i] = f(i); U[i] = U_local[i]`."""
    placed = find_block(function, name)
    target = buffer_of(placed.block, position if isinstance(position, str) else ("write", position))
    need(target is placed.block.buffer, f"{name} does not write {target.name}")
    tree.need_sole_writer(function, placed)
    is_unread = all(reader.stage is not placed.stage for reader in tree.readers(function, target))
    need(is_unread, f"{target.name} is read within the loops of {name}; cache it before that")
    cache = _cache_for(function, target, scope)
    changes: dict[Stmt, Body] = {placed.block: (replace(placed.block, buffer=cache),)}
    stage = changed(replace(function, body=(placed.stage,)), changes).body
    return changed(function, {placed.stage: (*stage, _copy(cache.name, cache, target))}), [
        cache.name
    ]


def stored_buffer(function: Function, buffer: Buffer) -> Buffer:
    """What `buffer` has become through earlier changes of layout."""
    for layout in function.layouts:
        buffer = layout.new if layout.old is buffer else buffer
    return buffer


def transform_layout(function: Function, name: str, which: Any, index_map: Sequence[Any]) -> Result:
    """With `(k, j) -> (j // 16, k, j % 16)`, every `B[k, j]` becomes `B[j // 16, k, j % 16]`.

    If the buffer is a parameter, callers must then pass it in the new layout.
    """
    buffer = buffer_of(find_block(function, name).block, which)
    tree.need_no_template_reader(function, buffer)
    is_templated = any(
        getattr(stmt, "buffer", None) is buffer and not isinstance(stmt, Block)
        for stmt in statements(function.body)
    )
    need(not is_templated, f"a template already writes {buffer.name}")
    old = stored_buffer(function, buffer)
    sizes = [size for size in old.shape if isinstance(size, int)]
    is_checkable = len(sizes) == len(old.shape) and math.prod(sizes) <= _MOST_CHECKED_ELEMENTS
    need(
        is_checkable, f"{old.name} needs a fixed shape of at most {_MOST_CHECKED_ELEMENTS} elements"
    )
    axes = tuple(Var(f"ax{position}", size) for position, size in enumerate(sizes))
    indices = tuple(arith.from_json(index, axes) for index in index_map)
    grid = dict(zip(axes, np.indices(sizes, sparse=True), strict=True))
    places = [np.asarray(arith.evaluate(index, lambda axis: grid[axis])) for index in indices]  # type: ignore[index]
    need(all(place.min(initial=0) >= 0 for place in places), "the map gives negative indices")
    shape = [int(place.max(initial=0)) + 1 for place in places]
    need(math.prod(shape) <= 4 * _MOST_CHECKED_ELEMENTS, f"the new shape {shape} is too large")
    is_used = np.zeros(shape, bool)
    is_used[tuple(places)] = True
    need(is_used.sum() == math.prod(sizes), "the map sends two elements to the same place")
    need(buffer not in function.outputs or is_used.all(), "the map leaves holes in an output")
    layout = Layout(old, Buffer(old.name, shape, old.dtype), axes, indices)
    return replace(function, layouts=(*function.layouts, layout)), []
