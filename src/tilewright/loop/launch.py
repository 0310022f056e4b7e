"""Turns each stage of a function into a GPU launch: one body, which every thread of a grid runs.

A stage's outer parallel loop becomes the grid. If it has loops that are bound to threads, each of
its steps is a block; otherwise each is a thread. The result is always that of running the loops in
order: what stands between threads' loops is shared, and barriers part them.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.errors import Error
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.lower import lower
from tilewright.loop.rewrite import rewrite
from tilewright.loop.stmt import (
    Allocate,
    Barrier,
    Body,
    For,
    Function,
    If,
    Prefetch,
    Stmt,
    Store,
    buffers_read,
    buffers_written,
    expressions,
    statements,
)

_THREADS_FOR_TASKS, _MOST_PRIVATE_BYTES = 64, 4096


@dataclass(frozen=True)
class Launch:
    block: Var
    thread: Var
    body: Body

    @property
    def threads(self) -> int:
        return arith.estimate(self.thread.extent)

    @property
    def shared(self) -> dict[Buffer, int]:
        """Each with the byte at which it would start, if they lay in a row."""
        declared = (x.buffer for x in statements(self.body) if isinstance(x, Allocate))
        buffers = dict.fromkeys(x for x in declared if x.scope == "shared")
        starts = itertools.accumulate(map(_shared_bytes, buffers), initial=0)
        return dict(zip(buffers, starts, strict=False))

    @property
    def shared_bytes(self) -> int:
        return sum(map(_shared_bytes, self.shared))


def _shared_bytes(buffer: Buffer) -> int:
    return -(-arith.estimate(buffer.nbytes) // 16) * 16


def launches(function: Function, most_shared_bytes: int) -> list[Launch]:
    stages = tuple(part for stmt in function.body for part in _stages(stmt))
    lowered = lower(replace(function, body=stages), for_gpu=True)
    return [_launch(stage, most_shared_bytes) for stage in lowered.body]


def _stages(stmt: Stmt) -> Body:
    """A template may write several parallel loops."""
    is_group = isinstance(stmt, If) and stmt.condition is ex.TRUE
    parts = stmt.body if isinstance(stmt, If) and is_group else (stmt,)
    return parts if all(isinstance(x, For) and x.kind == "parallel" for x in parts) else (stmt,)


def _is_threads(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.thread.startswith("threadIdx")


def _has_threads(stmt: Stmt) -> bool:
    return any(map(_is_threads, statements((stmt,))))


def _nest(stmt: Stmt) -> list[For]:
    """The threads' loops that start here, directly inside each other, slowest first."""
    loops, body = list[For](), (stmt,)
    while len(body) == 1 and isinstance(body[0], For) and _is_threads(body[0]):
        loops.append(body[0])
        body = body[0].body  # type: ignore[assignment]
    return loops


def _thread_count(loops: list[For]) -> int:
    count = arith.product(loop.var.extent for loop in loops)
    if not isinstance(count, int):
        raise Error(f"{loops[0].var.name} is bound to threads, so it needs a fixed length")
    return count


def _outermost_nests(body: Body) -> Iterator[list[For]]:
    for stmt in body:
        if _is_threads(stmt):
            yield _nest(stmt)
        elif isinstance(stmt, For | If):
            yield from _outermost_nests(stmt.body + getattr(stmt, "otherwise", ()))


def _launch(stage: Stmt, most_shared_bytes: int) -> Launch:
    task, body = Var("task", 1), (stage,)
    if isinstance(stage, For) and stage.kind == "parallel":
        task, body = stage.var, stage.body  # type: ignore[assignment]
    if nests := list(_outermost_nests(body)):
        is_plain = len(nests) == len(nests[0]) == 1
        thread = nests[0][0].var if is_plain else Var("thread", max(map(_thread_count, nests)))
        _thread_count(nests[0])
        return _Placer(task, thread, most_shared_bytes).launch(body)
    count = int(max(min(arith.bounds(task.extent)[1], _THREADS_FOR_TASKS), 1))
    block, thread = Var("block", arith.ceildiv(task.extent, count)), Var("thread", count)
    number = block.index * count + thread.index
    own = _when(ex.below(number, task.extent), substituted(body, {task: number}))
    return _Placer(block, thread, most_shared_bytes).launch((For(thread, own, thread="threadIdx"),))


def _when(condition: Expr, body: Body) -> Body:
    return body if condition is ex.TRUE else (If(condition, body),)


Moves = Mapping[Buffer, tuple[Buffer, tuple[Index, ...]]]


class _Placer:
    def __init__(self, block: Var, thread: Var, room: int) -> None:
        self._block, self._thread, self._room = block, thread, room
        self._count = arith.estimate(thread.extent)
        self._moves: dict[Buffer, tuple[Buffer, tuple[Index, ...]]] = {}

    def launch(self, body: Body) -> Launch:
        placed = self._in_block(body)
        while placed and isinstance(placed[-1], Barrier):
            placed = placed[:-1]
        placed = substituted(placed, {}, self._moves) if self._moves else placed
        return Launch(self._block, self._thread, placed)

    def _in_block(self, body: Body, waits: bool = True) -> Body:
        """Statements that a block runs once."""
        placed: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Allocate):
                placed += self._share(stmt.buffer)
                continue
            is_whole = _is_threads(stmt) or not _has_threads(stmt)
            # Steps that only fill a buffer need not wait for each other.
            waits_after = is_whole or buffers_read((stmt,)).isdisjoint(buffers_written((stmt,)))
            if is_whole:
                placed += self._spread(stmt)
            elif isinstance(stmt, For):
                inner = self._in_block(stmt.body, not waits_after)
                placed.append(
                    For(
                        stmt.var,
                        inner,
                        "unrolled"
                        if stmt.kind != "serial" and isinstance(stmt.var.extent, int)
                        else "serial",
                    )
                )
            elif isinstance(stmt, If):
                sides = (self._in_block(x, not waits_after) for x in (stmt.body, stmt.otherwise))
                placed.append(If(stmt.condition, *sides))
            placed += [Barrier()] * (waits and waits_after)
        return tuple(placed)

    def _spread(self, stmt: Stmt) -> Body:
        """Gives the steps of threads' loops to the threads, and anything else to the first."""
        loops = _nest(stmt)
        body, count = loops[-1].body if loops else (stmt,), _thread_count(loops)
        if [loop.var for loop in loops] == [self._thread]:
            return self._in_thread(body, is_together=True)
        turn = Var("turn", -(-count // self._count))
        number = turn.index * self._count + self._thread.index
        variables = [loop.var for loop in sorted(loops, key=lambda x: x.thread, reverse=True)]
        steps = arith.unravel(number, [var.extent for var in variables])
        body = substituted(body, dict(zip(variables, steps, strict=True)))
        body = _when(ex.below(number, count), self._in_thread(body, count == self._count))
        return body if turn.extent == 1 else (For(turn, body, "unrolled"),)

    def _in_thread(self, body: Body, is_together: bool) -> Body:
        """Statements of one thread. `is_together` if all the threads of the block reach them."""
        placed: list[Stmt] = []
        shared: set[Buffer] = set()
        for stmt in body:
            if isinstance(stmt, Allocate) and stmt.buffer.scope != "shared":
                is_shared = is_together and self._is_filled_together(stmt.buffer, body)
                shared |= {stmt.buffer} if is_shared else set()
                placed += self._share(stmt.buffer) if is_shared else self._keep(stmt.buffer)
            elif shared and not shared.isdisjoint(buffers_written((stmt,))):
                placed += [Barrier(), *self._in_block((stmt,))]
            elif isinstance(stmt, For):
                is_even = is_together and self._is_uniform(ex.index_value(stmt.var.extent))
                is_even = is_even and stmt.kind != "vectorized"
                placed.append(For(stmt.var, self._in_thread(stmt.body, is_even), stmt.kind))
            elif isinstance(stmt, If):
                is_even = is_together and self._is_uniform(stmt.condition)
                sides = (self._in_thread(side, is_even) for side in (stmt.body, stmt.otherwise))
                placed.append(If(stmt.condition, *sides))
            else:
                placed.append(stmt)
        # One barrier serves several buffers that are filled in a row.
        runs = itertools.groupby(placed, lambda x: None if isinstance(x, Barrier) else x)
        return tuple(next(run) for _, run in runs)

    def _is_uniform(self, value: Expr) -> bool:
        is_read = any(isinstance(leaf, arith.Opaque) for leaf in value.leaves)
        return (
            self._thread not in value.leaves and not is_read and not buffers_read((If(value, ()),))
        )

    def _is_filled_together(self, buffer: Buffer, body: Body) -> bool:
        """Whether every thread would fill it alike, by loops that are bound to threads too."""
        writers = tuple(x for x in body if _has_threads(x) and buffer in buffers_written((x,)))
        others = tuple(x for x in body if x not in writers)
        stores = (x for x in statements(writers) if isinstance(x, Store))
        used = [*expressions(writers), *(ex.index_value(i) for x in stores for i in x.indices)]
        return (
            buffers_written(writers) == {buffer}
            and buffer not in buffers_written(others)
            and all(x.scope in ("global", "texture") for x in buffers_read(writers))
            and all(self._thread not in value.leaves for value in used)
        )

    def _share(self, buffer: Buffer) -> Body:
        """In shared memory if it fits, and otherwise in the block's part of a global buffer."""
        if isinstance(buffer.nbytes, int) and _shared_bytes(buffer) <= self._room:
            self._room -= _shared_bytes(buffer)
            shared = Buffer(buffer.name, buffer.shape, buffer.dtype, "shared")
            self._moves[buffer] = shared, ()
            return (Allocate(shared),)
        self._spill(buffer, self._block)
        return ()

    def _keep(self, buffer: Buffer) -> Body:
        if isinstance(buffer.nbytes, int) and buffer.nbytes <= _MOST_PRIVATE_BYTES:
            return (Allocate(buffer),)
        self._spill(buffer, self._block, self._thread)
        return ()

    def _spill(self, buffer: Buffer, *owners: Var) -> None:
        shape = [*(var.extent for var in owners), *buffer.shape]
        whole = Buffer(buffer.name, shape, buffer.dtype)
        self._moves[buffer] = whole, tuple(var.index for var in owners)


def substituted(body: Body, values: Mapping[Var, Index], moves: Moves | None = None) -> Body:
    """Replaces variables, and moves buffers to the part of another that has the given indices."""
    moved = moves or {}

    def element(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        new, first = moved.get(buffer, (buffer, ()))
        return new, (*first, *indices)

    def on_load(read: Load) -> Expr:
        return ex.load(*element(read.buffer, read.indices), read.guard)

    def index(old: Index) -> Index:
        """By way of an expression, which follows it into the data that it may come from."""
        return ex.as_index(rewrite(ex.index_value(old), values, on_load))

    result: list[Stmt] = []
    for stmt in body:
        match stmt:
            case For():
                var, inner = stmt.var, values
                if (extent := index(var.extent)) != var.extent:
                    var = Var(var.name, extent)
                    inner = {**values, stmt.var: var.index}
                result.append(replace(stmt, var=var, body=substituted(stmt.body, inner, moves)))
            case If():
                sides = (substituted(side, values, moves) for side in (stmt.body, stmt.otherwise))
                result.append(If(rewrite(stmt.condition, values, on_load), *sides))
            case Store():
                place = element(stmt.buffer, tuple(map(index, stmt.indices)))
                result.append(Store(*place, rewrite(stmt.value, values, on_load)))
            case Prefetch():
                if stmt.buffer not in moved:
                    result.append(Prefetch(stmt.buffer, index(stmt.offset)))
            case _:
                result.append(stmt)
    return tuple(result)
