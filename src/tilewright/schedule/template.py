"""The primitive that replaces blocks by a parameterised template, and what a template sees."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.rewrite import rewrite
from tilewright.loop.stmt import Block, Body, Function, If, Stmt, buffers_read
from tilewright.loop.tensor import Tensor, sources
from tilewright.schedule.tree import (
    Result,
    changed,
    find_block,
    need,
    need_own_loops,
    need_sole_writer,
)

Template = TypeVar("Template", bound=Callable[..., None])
_TEMPLATES: dict[str, Callable[..., None]] = {}
# Code grows with each of these parameters.
_WRITTEN_OUT, _MOST_WRITTEN_OUT = ("lanes", "rows", "unroll", "vectors", "width"), 1024


def template(write: Template) -> Template:
    """Registers `write(builder, site, **parameters)` under its name."""
    _TEMPLATES[write.__name__] = write
    return write


class Site:
    """The blocks that a template replaces, in order. Only the last one's result is kept."""

    def __init__(self, function: Function, blocks: Sequence[Block]) -> None:
        self.function, self.blocks = function, list(blocks)
        self.packed: dict[Buffer, Tensor] = {}

    def part(self, start: int, end: int) -> "Site":
        """Some of the blocks, for another template to write."""
        part = Site(self.function, self.blocks[start:end])
        part.packed = self.packed
        return part

    def pack(self, tensor: Tensor) -> Buffer:
        """A new constant, computed from constant inputs at compile time."""
        need(set(sources(tensor)) <= self.function.constants, "only constants can be packed")
        buffer = Buffer(tensor.name, tensor.shape, tensor.dtype)
        self.packed[buffer] = tensor
        return buffer


class Hooks:
    """One reduction, with the elementwise blocks that give its operands and take its result."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        reductions = [block for block in blocks if block.reduction]
        need(len(reductions) == 1, "the template takes exactly one reduction")
        (self.anchor,) = reductions
        at = blocks.index(self.anchor)
        self.producers = {block.buffer: block for block in blocks[:at]}
        others = [block for block in blocks if block is not self.anchor]
        is_chained = any(read.buffer in self.producers for block in others for read in block.reads)
        need(not is_chained, "only the reduction may read its operands; inline the others first")
        need(len(blocks) <= at + 2, "only one block may follow the reduction; inline the others")
        self._epilogue = blocks[at + 1] if at + 1 < len(blocks) else None
        if self._epilogue:
            message = f"{self._epilogue.name} does not read {self.anchor.name} element by element"
            need(is_epilogue(self._epilogue, self.anchor), message)

    def load(self, buffer: Buffer, indices: Sequence[Index], guard: Expr = ex.TRUE) -> Expr:
        if buffer in self.producers:
            return self.producers[buffer].value_at(indices, guard)
        return ex.load(buffer, indices, guard)

    def store(self, builder: Builder, indices: Sequence[Index], total: Expr) -> None:
        """Stores the final result that follows from the reduction's `total` at `indices`."""
        block, result = self._epilogue, self.anchor.buffer
        if block is not None:
            at = dict(zip(block.axes, indices, strict=True))
            total = rewrite(block.value, at, lambda x: total if x.buffer is result else x)
        builder.store(block.buffer if block else result, indices, total)


def is_epilogue(block: Block, anchor: Block) -> bool:
    """Whether each element of `block` needs only the same element of `anchor`."""
    if block.reduction or not block.is_whole or block.buffer.shape != anchor.buffer.shape:
        return False
    reads = [read for read in block.reads if read.buffer is anchor.buffer]
    return all(read.indices == block.indices and read.guard is ex.TRUE for read in reads)


def write_template(builder: Builder, site: Site, name: str, parameters: dict[str, Any]) -> None:
    need(name in _TEMPLATES, f"there is no template {name!r}; they are {list(_TEMPLATES)}")
    _need_sizes(parameters)
    _TEMPLATES[name](builder, site, **parameters)


def _need_sizes(value: Any, name: str = "a size") -> None:
    """Parameters may come from a file, and a size that overflows would give wrong results."""
    if isinstance(value, dict):
        for key, item in value.items():
            _need_sizes(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            _need_sizes(item)
    elif isinstance(value, int | float):
        most = _MOST_WRITTEN_OUT if name in _WRITTEN_OUT else 1 << 31
        need(isinstance(value, int) and abs(value) <= most, f"{name} cannot be {value}")


def apply_template(
    function: Function, name: str, blocks: Sequence[str], parameters: dict[str, Any]
) -> Result:
    """Replaces `blocks`, and whatever loops they have, by the code that a template writes."""
    need(blocks, "no block is named")
    need(not function.layouts, "templates do not follow a change of layout")
    placed = [find_block(function, block) for block in blocks]
    for each in placed:
        need_own_loops(function, each)
        need_sole_writer(function, each)
    found = {each.stage: each.block for each in placed}
    stages = [stmt for stmt in function.body if stmt in found]
    site = Site(function, [found[stage] for stage in stages])
    outside = buffers_read(tuple(stmt for stmt in function.body if stmt not in found))
    for block in site.blocks:
        is_needed = block.buffer in outside or block.buffer in function.outputs
        need(
            block is site.blocks[-1] or not is_needed, f"{block.name} is used outside the template"
        )
    builder = Builder()
    write_template(builder, site, name, parameters)
    body = builder.finish()
    changes: dict[Stmt, Body] = dict.fromkeys(stages, ())
    changes[stages[-1]] = body if len(body) <= 1 else (If(ex.TRUE, body),)
    method = parameters.get("method", "plain")
    templates = (*function.templates, name if method == "plain" else f"{name} {method}")
    function = replace(function, packed={**function.packed, **site.packed}, templates=templates)
    return changed(function, changes), []
