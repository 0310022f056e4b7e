"""Statements and functions. All are immutable, so a refused rewrite changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

from tilewright import arith
from tilewright.arith import Index, Opaque, Var
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.rewrite import loads, rewrite
from tilewright.loop.tensor import Reduce, Tensor, stages

LoopKind = Literal["serial", "parallel", "vectorized", "unrolled"]
WARP = 32


@dataclass(frozen=True, eq=False)
class For:
    var: Var
    body: Body
    kind: LoopKind = "serial"
    thread: str = ""  # the GPU index, such as "blockIdx.x", that the loop is bound to


@dataclass(frozen=True, eq=False)
class If:
    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class Store:
    buffer: Buffer
    indices: tuple[Index, ...]
    value: Expr


@dataclass(frozen=True, eq=False)
class Allocate:
    """Declares a private buffer, unset, for the rest of the enclosing body."""

    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Prefetch:
    """Asks for an element to be brought into the second-level cache. It may be out of range."""

    buffer: Buffer
    offset: Index


@dataclass(frozen=True, eq=False)
class Barrier:
    """Every thread of a GPU block waits here, and then sees what the others have stored."""


@dataclass(frozen=True, eq=False)
class Shuffle:
    """Sets a scalar register to `value` as the thread whose number differs by `bits` has it.

    That thread is in the same warp, and the whole warp must take part.
    """

    buffer: Buffer
    value: Expr
    bits: int


@dataclass(frozen=True, eq=False)
class MatrixStep:
    """A warp adds the product of 16 rows and 8 columns, each 8 words deep, to its sums.

    A word is an int32 that holds one, two or four numbers of the type `operands`. Beside bytes of
    either sign, those of `right` are signed. With `g, t = divmod(thread % 32, 4)`, a thread holds:

    - in `left`, word `t` of the rows `g` and `g + 8`, and then word `t + 4` of both;
    - in `right`, the words `t` and `t + 4` of column `g`;
    - along the last axis of `buffer`, the columns `2t` and `2t + 1` of row `g`, and of row `g + 8`.
    """

    buffer: Buffer
    indices: tuple[Index, ...]
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]
    operands: str


@dataclass(frozen=True, eq=False)
class Block:
    """The unit that schedules move: `buffer[indices] = value`, or a reduction of `value`.

    It is written over its own `axes` (then those of its reduction). `bindings` gives their values
    in terms of the loops around it, and it runs only where `guard`, over those loops, holds.
    """

    name: str
    buffer: Buffer
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]
    body: Expr | Reduce
    bindings: tuple[Index, ...] = ()
    guard: Expr = ex.TRUE
    tag: object = None
    starts_itself: bool = True  # if not, another block stores the reduction's identity

    @property
    def reduction(self) -> Reduce | None:
        return self.body if isinstance(self.body, Reduce) else None

    @property
    def value(self) -> Expr:
        return self.body.value if isinstance(self.body, Reduce) else self.body

    @property
    def all_axes(self) -> tuple[Var, ...]:
        return self.axes + (self.reduction.axes if self.reduction else ())

    @cached_property
    def reads(self) -> list[Load]:
        return loads(self.value, self.reduction.where) if self.reduction else loads(self.value)

    @property
    def is_whole(self) -> bool:
        """Whether it defines every element of its buffer, at its own axes."""
        extents = tuple(axis.extent for axis in self.axes)
        return extents == self.buffer.shape and self.indices == tuple(a.index for a in self.axes)

    def value_at(self, indices: Sequence[Index], guard: Expr = ex.TRUE) -> Expr:
        """The element that an elementwise block would store at `indices`."""
        value = rewrite(self.value, dict(zip(self.axes, indices, strict=True)), guard=guard)
        return ex.select(guard, value, 0)


Stmt: TypeAlias = For | If | Store | Allocate | Prefetch | Barrier | Shuffle | MatrixStep | Block
Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """The element of `old` at `axes` is stored in `new` at `indices`."""

    old: Buffer
    new: Buffer
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """One kernel. Threads meet between the statements of `body`.

    `constants` are the inputs known at compile time, and `packed` are tensors computed from them
    before any call. Global buffers that are none of these live only during the kernel.
    `parameters` is the order in which a user passes arrays, where that is not inputs first.
    `dense` are the constants whose values are moderate, and seldom zero.
    """

    name: str
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Body
    constants: frozenset[Buffer] = frozenset()
    packed: Mapping[Buffer, Tensor] = field(default_factory=dict)
    parameters: tuple[Buffer, ...] = ()
    layouts: tuple[Layout, ...] = ()
    is_scheduled: bool = False
    dense: frozenset[Buffer] = frozenset()
    templates: tuple[str, ...] = ()  # that wrote its body, for people to read

    @property
    def params(self) -> tuple[Buffer, ...]:
        return self.parameters or self.inputs + self.outputs

    def with_attr(self, key: str, value: object) -> Function:
        """Only "global_symbol", the function's name, means anything here."""
        return replace(self, name=str(value)) if key == "global_symbol" else self

    def script(self) -> str:
        from tilewright.loop.printer import show

        return show(self)

    __repr__ = script

    def show(self) -> None:
        print(self)


def loop_nest(
    block: Block,
    ranges: Sequence[tuple[Index, Index]] | None = None,
    name: Callable[[str], str] = str,
) -> Stmt:
    """`block` inside a plain loop for each axis: over a start and a length, or all of it."""
    spans = list(ranges or [(0, axis.extent) for axis in block.axes])
    # An empty reduction still takes one step, which stores its identity.
    spans += [(0, arith.maximum(axis.extent, 1)) for axis in block.all_axes[len(spans) :]]
    loops: list[Var] = []
    for axis, (_, length) in zip(block.all_axes, spans, strict=True):
        is_repeated = [other.name for other in block.all_axes].count(axis.name) > 1
        loops.append(
            Var(name(f"{block.name}.{axis.name}{len(loops) if is_repeated else ''}"), length)
        )
    bindings = tuple(start + loop.index for (start, _), loop in zip(spans, loops, strict=True))
    guard = ex.all_of(map(ex.within, bindings, [axis.extent for axis in block.axes]))
    nest: Stmt = replace(block, bindings=bindings, guard=guard if ranges else ex.TRUE)
    for var in reversed(loops):
        nest = For(var, (nest,))
    return nest


def function_of(
    name: str,
    inputs: Sequence[Buffer],
    outputs: Sequence[Tensor],
    constants: frozenset[Buffer] = frozenset(),
) -> Function:
    """The unscheduled function that computes `outputs`, with a uniquely named block per tensor."""
    body, taken = [], {buffer.name for buffer in inputs}
    for tensor in stages(*outputs):
        stem, count = tensor.name, 0
        while tensor.name in taken:
            count += 1
            tensor.name = f"{stem}_{count}"
        taken.add(tensor.name)
        indices = tuple(axis.index for axis in tensor.axes)
        definition = tensor.reduction or tensor.value
        block = Block(tensor.name, tensor, tensor.axes, indices, definition, tag=tensor.tag)
        body.append(loop_nest(block))
    return Function(name, tuple(inputs), tuple(outputs), tuple(body), constants)


def children(stmt: Stmt) -> Body:
    if isinstance(stmt, If):
        return stmt.body + stmt.otherwise
    return stmt.body if isinstance(stmt, For) else ()


def statements(body: Body) -> Iterator[Stmt]:
    """Every statement in `body`, outermost first."""
    stack = list(reversed(body))
    while stack:
        stmt = stack.pop()
        yield stmt
        stack.extend(reversed(children(stmt)))


def blocks(body: Body) -> list[Block]:
    return [stmt for stmt in statements(body) if isinstance(stmt, Block)]


def buffers_read(body: Body) -> set[Buffer]:
    reads = loads(*expressions(body)) + [read for block in blocks(body) for read in block.reads]
    return {read.buffer for read in reads}


def buffers_written(body: Body) -> set[Buffer]:
    """In a body without blocks."""
    return {x.buffer for x in statements(body) if isinstance(x, Store | Shuffle | MatrixStep)}


def expressions(body: Body) -> list[Expr]:
    """The conditions, stored values and indices from data in a body, outside its blocks."""
    found: list[Expr] = []
    for stmt in statements(body):
        if isinstance(stmt, If | Store | Shuffle):
            found.append(stmt.condition if isinstance(stmt, If) else stmt.value)
        if isinstance(stmt, MatrixStep):
            found += stmt.left + stmt.right
        if isinstance(stmt, For | Store):
            for index in stmt.indices if isinstance(stmt, Store) else [stmt.var.extent]:
                if any(isinstance(leaf, Opaque) for leaf in arith.leaves(index)):
                    found.append(ex.index_value(index))
    return found
