"""Where the blocks of a function stand among its loops, and how to change them there."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.rewrite import LoadRule, rewrite
from tilewright.loop.stmt import Block, Body, For, Stmt
from tilewright.loop.tensor import Reduce


@dataclass(frozen=True)
class Placed:
    """A block and the loops around it, outermost first."""

    loops: tuple[For, ...]
    block: Block

    @property
    def stage(self) -> Stmt:
        return self.loops[0] if self.loops else self.block

    def bound(self, index: Index) -> Index:
        """An index over the block's axes, over its loops instead."""
        return arith.substitute(
            index, dict(zip(self.block.all_axes, self.block.bindings, strict=True))
        )

    def accesses(self, buffer: Buffer) -> list[tuple[Index, ...]]:
        found = [read.indices for read in self.block.reads if read.buffer is buffer]
        found += [self.block.indices] if self.block.buffer is buffer else []
        return [tuple(map(self.bound, indices)) for indices in found]

    def inside(self, loop: For) -> list[Var]:
        return [inner.var for inner in self.loops[self.loops.index(loop) + 1 :]]

    def sharing(self, buffer: Buffer, loop: For) -> list[Var]:
        """The loops whose steps all use one copy of a buffer that is placed in `loop`."""
        threads = [x.var for x in self.loops if x.thread.startswith(("threadIdx", "vthread"))]
        return self.inside(loop) + threads * buffer.is_cooperative

    def moves(self, loop: For) -> bool:
        """Whether the loop goes from element to element."""
        return any(
            arith.depends_on(x, loop.var) for x in self.block.bindings[: len(self.block.axes)]
        )

    def reduces(self, loop: For) -> bool:
        return any(
            arith.depends_on(x, loop.var) for x in self.block.bindings[len(self.block.axes) :]
        )


def placed_blocks(body: Body, around: tuple[For, ...] = ()) -> Iterator[Placed]:
    """In execution order. What a template wrote holds no blocks."""
    for stmt in body:
        if isinstance(stmt, Block):
            yield Placed(around, stmt)
        elif isinstance(stmt, For):
            yield from placed_blocks(stmt.body, (*around, stmt))


def replaced(body: Body, changes: Mapping[Stmt, Body]) -> Body:
    """Loops that are left empty go too."""
    result: list[Stmt] = []
    for stmt in body:
        if stmt in changes:
            result += changes[stmt]
        elif not isinstance(stmt, For) or (inner := replaced(stmt.body, changes)) == stmt.body:
            result.append(stmt)
        elif inner:
            result.append(replace(stmt, body=inner))
    return tuple(result)


def map_blocks(body: Body, change: Callable[[Block], Block]) -> Body:
    return replaced(body, {placed.block: (change(placed.block),) for placed in placed_blocks(body)})


def rebound(body: Body, values: Mapping[Var, Index], guard: Expr = ex.TRUE) -> Body:
    """`body` after loop variables have been replaced, running only where `guard` holds."""

    def change(block: Block) -> Block:
        bindings = tuple(arith.substitute(binding, values) for binding in block.bindings)
        return replace(block, bindings=bindings, guard=rewrite(block.guard, values) & guard)

    return map_blocks(body, change)


def wrapped(loops: list[For] | tuple[For, ...], body: Body) -> Body:
    """`body` inside loops like `loops`, whose own bodies are dropped."""
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return body


def rewritten(
    definition: Expr | Reduce, values: Mapping[Var, Index], on_load: LoadRule | None = None
) -> Expr | Reduce:
    if isinstance(definition, Reduce):
        value, where = (
            rewrite(part, values, on_load) for part in (definition.value, definition.where)
        )
        return replace(definition, value=value, where=where)
    return rewrite(definition, values, on_load)
