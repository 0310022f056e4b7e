"""Shrinks a buffer that is written and read within one step of a loop to what that step needs."""

import itertools
from dataclasses import dataclass

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.loop.expr import Buffer
from tilewright.loop.nest import Placed, placed_blocks
from tilewright.loop.region import covering_range
from tilewright.loop.stmt import For, Function

_MOST_REGISTER_BYTES = 4096


@dataclass(frozen=True)
class Window:
    """In each step of `loop`, `private` holds the part of a buffer that begins at `starts`."""

    loop: Var
    private: Buffer
    starts: tuple[Index, ...]


def windows(function: Function) -> dict[Buffer, Window]:
    placed = list(placed_blocks(function.body))
    found = {}
    for buffer in dict.fromkeys(each.block.buffer for each in placed if each.loops):
        users = [each for each in placed if each.accesses(buffer)]
        loop = None if buffer in function.outputs else _innermost_shared_loop(buffer, users)
        if loop is None:
            continue
        accesses = [(at, x.sharing(buffer, loop)) for x in users for at in x.accesses(buffer)]
        ranges = [
            covering_range([(at[axis], inner) for at, inner in accesses], size)
            for axis, size in enumerate(buffer.shape)
        ]
        private = Buffer(buffer.name, [length for _, length in ranges], buffer.dtype, "thread")
        if arith.bounds(private.nbytes)[1] <= _MOST_REGISTER_BYTES:
            private.scope = "register"
        found[buffer] = Window(loop.var, private, tuple(start for start, _ in ranges))
    return found


def _innermost_shared_loop(buffer: Buffer, users: list[Placed]) -> For | None:
    """A buffer that no block reads is one that a template reads, after every loop here."""
    writers = [user for user in users if user.block.buffer is buffer]

    def holds_all(loops: tuple[For, ...]) -> bool:
        is_shared = len(set(loops)) == 1 and loops[0].kind != "vectorized"
        return is_shared and not any(writer.reduces(loops[0]) for writer in writers)

    shared = list(
        itertools.takewhile(holds_all, zip(*[user.loops for user in users], strict=False))
    )
    return shared[-1][0] if shared and len(writers) < len(users) else None
