"""Writes loop nests with `with` statements. Templates are written in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr, Scope
from tilewright.loop.stmt import Allocate, Barrier, Body, For, If, LoopKind, Prefetch, Stmt, Store

_MOST_UNROLLED_TURNS = 6


class Builder:
    def __init__(self, outer: "Builder | None" = None) -> None:
        """With an `outer` one, it writes wherever that has got to."""
        self._open: list[list[Stmt]] = outer._open if outer else [[]]
        self._names: dict[str, int] = outer._names if outer else {}

    def finish(self) -> Body:
        (body,) = self._open
        return tuple(body)

    @contextmanager
    def loop(
        self, name: str, extent: Index, kind: LoopKind = "serial", thread: str = ""
    ) -> Iterator[Index]:
        var = Var(self._unique(name), extent)
        self._open.append([])
        yield var.index
        body = tuple(self._open.pop())
        if extent == 1 and kind != "parallel":
            self._open[-1].extend(body)
        elif body and extent != 0:
            self._open[-1].append(For(var, body, kind, thread))

    def short_loop(self, name: str, extent: Index) -> AbstractContextManager[Index]:
        """Unrolled, if it has few turns."""
        is_short = isinstance(extent, int) and extent <= _MOST_UNROLLED_TURNS
        return self.loop(name, extent, "unrolled" if is_short else "serial")

    @contextmanager
    def loops(self, name: str, extents: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        with ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(name, extent)) for extent in extents)

    @contextmanager
    def tasks(self, extents: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        """One parallel loop over a grid. Neighbours on the last axis tend to share a thread."""
        with self.loop("task", arith.product(extents), "parallel") as task:
            yield arith.unravel(task, extents)

    def threads(self, count: int) -> AbstractContextManager[Index]:
        """Directly inside `tasks`, it makes each task a GPU block of so many threads."""
        return self.loop("thread", count, thread="threadIdx.x")

    def unrolled(self, name: str, extent: int) -> AbstractContextManager[Index]:
        return self.loop(name, extent, "unrolled")

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._open.append([])
        yield
        body = tuple(self._open.pop())
        if condition is ex.TRUE:
            self._open[-1].extend(body)
        elif body and condition is not ex.FALSE:
            last = self._open[-1][-1] if self._open[-1] else None
            is_else = isinstance(last, If) and not last.otherwise and last.condition is ~condition
            if isinstance(last, If) and is_else:
                self._open[-1][-1] = If(last.condition, last.body, body)
            else:
                self._open[-1].append(If(condition, body))

    def vectors(self, name: str, extent: Index, lanes: int) -> Iterator[tuple[Index, Index]]:
        """Yields a position in `extent` and its lane, in vector loops: whole, then a tail."""
        if arith.bounds(extent)[1] >= lanes:
            with self.loop(name, extent // lanes) as at, self.lanes(lanes) as lane:
                yield at * lanes + lane, lane
        left = extent % lanes
        if left != 0:
            width = left if isinstance(left, int) else lanes
            with self.lanes(width) as lane, self.when(ex.below(lane, left)):
                yield extent // lanes * lanes + lane, lane

    def lanes(self, count: int) -> AbstractContextManager[Index]:
        return self.loop("lane", count, "vectorized")

    def any_lane(self, count: int, condition: Callable[[Index], Expr]) -> Expr:
        found = self.variable("found", ex.FALSE)
        with self.lanes(count) as lane, self.when(condition(lane)):
            self.assign(found, ex.TRUE)
        return found

    def allocate(self, name: str, shape: Sequence[Index], dtype: str, scope: Scope) -> Buffer:
        buffer = Buffer(self._unique(name), shape, dtype, scope)
        self._open[-1].append(Allocate(buffer))
        return buffer

    def register(self, name: str, lanes: int, dtype: str) -> Buffer:
        return self.allocate(name, [lanes], dtype, "register")

    def variable(self, name: str, first: Expr) -> Expr:
        """A scalar that `assign` changes. Each statement that uses it reads it anew."""
        value = self.allocate(name, [], first.dtype, "register")[()]
        self.assign(value, first)
        return value

    def assign(self, element: Expr, value: Expr) -> None:
        assert isinstance(element, ex.Load)
        self.store(element.buffer, element.indices, value)

    def store(self, buffer: Buffer, indices: Sequence[Index], value: Expr) -> None:
        assert value.dtype == buffer.dtype, f"cannot store {value.dtype} in {buffer}"
        self._open[-1].append(Store(buffer, tuple(indices), value))

    def prefetch(self, buffer: Buffer, offset: Index) -> None:
        self._open[-1].append(Prefetch(buffer, offset))

    def barrier(self) -> None:
        self.add(Barrier())

    def add(self, stmt: Stmt) -> None:
        self._open[-1].append(stmt)

    def _unique(self, name: str) -> str:
        count = self._names[name] = self._names.get(name, -1) + 1
        return f"{name}{count}" if count else name
