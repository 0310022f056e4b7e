"""What a launch can do before the one before it has ended: anything that touches only constants."""

from collections.abc import Set

from tilewright import arith
from tilewright.arith import Opaque
from tilewright.loop import primitives
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Checked
from tilewright.loop.launch import Launch
from tilewright.loop.rewrite import loads, walk
from tilewright.loop.stmt import Body, Stmt, buffers_read, buffers_written, expressions

# More would push each other out of the L2 cache before they are read.
_LINE_BYTES, _MOST_WARMED_BYTES = 128, 12 << 20


def split_at_inputs(launch: Launch, constants: Set[Buffer]) -> tuple[Body, Body]:
    """The statements that need nothing from earlier launches, and the rest."""

    def depends(stmt: Stmt) -> bool:
        touched = (buffers_read((stmt,)) | buffers_written((stmt,))) - constants
        may_fail = any(isinstance(x, Checked) for x in walk(*expressions((stmt,))))
        return may_fail or any(x.scope in ("global", "texture") for x in touched)

    first = next((k for k, stmt in enumerate(launch.body) if depends(stmt)), len(launch.body))
    return launch.body[:first], launch.body[first:]


def warming(launch: Launch, constants: Set[Buffer]) -> Body:
    """The grid asks for each line of its constants once, unless data chooses which are read."""
    reads = [x for x in loads(*expressions(launch.body)) if x.buffer in constants]
    chosen = {x.buffer for x in reads if any(isinstance(y, Opaque) for y in arith.leaves(x.offset))}
    b, threads = Builder(), launch.block.extent * launch.threads
    for buffer in dict.fromkeys(x.buffer for x in reads if x.buffer not in chosen):
        if arith.bounds(buffer.nbytes)[1] <= _MOST_WARMED_BYTES:
            lines = arith.ceildiv(buffer.nbytes, _LINE_BYTES)
            with b.loop("turn", arith.ceildiv(lines, arith.maximum(threads, 1))) as turn:
                line = turn * threads + launch.block.index * launch.threads + launch.thread.index
                b.prefetch(buffer, line * (_LINE_BYTES // primitives.itemsize(buffer.dtype)))
    return b.finish()
