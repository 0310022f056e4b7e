"""What a program needs to know of each stage of a kernel, whichever generator wrote it."""

from dataclasses import dataclass

from tilewright import arith
from tilewright.arith import Index, Symbol
from tilewright.arith.expr import Atom
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer
from tilewright.loop.rewrite import walk
from tilewright.loop.stmt import Allocate, Body, For, Prefetch, Store, expressions, statements


@dataclass(frozen=True)
class Stage:
    """Its operands are the number of its step, then `buffers`, then `sizes`.

    A CPU's threads take at least `grain` of its `tasks` at once. On a GPU each task is a block.
    """

    entry: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    tasks: Index
    grain: int = 1
    scratch_bytes: Index = 0
    features: tuple[str, ...] = ()  # that it needs beyond its instruction set


def operands_of(body: Body) -> tuple[list[Buffer], list[Symbol]]:
    nodes = walk(*expressions(body))
    buffers = [node.buffer for node in nodes if isinstance(node, ex.Load)]
    atoms: set[Atom] = {leaf for node in nodes for leaf in node.leaves}
    indices: list[Index] = []
    for stmt in statements(body):
        if isinstance(stmt, Store | Prefetch | Allocate):
            buffers.append(stmt.buffer)
        if isinstance(stmt, Store):
            indices += stmt.indices
        elif isinstance(stmt, For | Prefetch):
            indices.append(stmt.var.extent if isinstance(stmt, For) else stmt.offset)
    buffers = list(dict.fromkeys(buffers))
    indices += [size for buffer in buffers for size in buffer.shape + buffer.outer_shape]
    sizes = arith.symbols(atoms.union(*map(arith.leaves, indices)))
    return [buffer for buffer in buffers if buffer.scope in ("global", "texture")], sizes
