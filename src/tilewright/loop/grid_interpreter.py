"""Runs a function as a GPU would, and checks what a GPU would not.

It finds accesses out of bounds, reads of unset elements, outputs left unset, races between threads
or blocks, and barriers or warp instructions that only some threads reach. All the threads of a
launch take each statement together, as the elements of NumPy arrays.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright import arith
from tilewright.arith import Index, Symbol
from tilewright.errors import Error
from tilewright.loop import expr as ex
from tilewright.loop.evaluate import Array, evaluate, evaluate_expr
from tilewright.loop.expr import Buffer, Expr, Load
from tilewright.loop.launch import Launch, launches
from tilewright.loop.stmt import (
    WARP,
    Allocate,
    Barrier,
    Body,
    For,
    Function,
    If,
    MatrixStep,
    Shuffle,
    Store,
    buffers_written,
)


def interpret_on_grid(
    function: Function,
    inputs: Sequence[Array],
    sizes: Mapping[Symbol, int] | None = None,
    most_shared_bytes: int = 48 << 10,
) -> list[Array]:
    arrays = dict(zip(function.inputs, inputs, strict=True))
    arrays |= {buffer: evaluate(tensor, arrays) for buffer, tensor in function.packed.items()}
    memories = {buffer: _Memory(x.shape, buffer.dtype, 1, x) for buffer, x in arrays.items()}
    for launch in launches(function, most_shared_bytes):
        _Grid(launch, memories, sizes or {}).run(launch.body)
    results = []
    for buffer in function.outputs:
        shape = _shape(buffer, sizes or {})
        memory = memories.get(buffer) or _Memory(shape, buffer.dtype, 1)
        if not memory.is_set.all():
            raise Error(f"part of the output {buffer.name} is never written")
        results.append(memory.values.reshape(shape))
    return results


def _shape(buffer: Buffer, sizes: Mapping[Any, Any]) -> tuple[int, ...]:
    return tuple(int(arith.evaluate(size, sizes.__getitem__)) for size in buffer.shape)


class _Memory:
    """A copy of a buffer for each of its owners, flat."""

    def __init__(self, shape: Sequence[int], dtype: str, owners: int, given: Any = None) -> None:
        self.shape, self.size = tuple(shape), math.prod(shape)
        self.values = np.zeros(owners * self.size, dtype) if given is None else given.flatten()
        self.is_set = np.full(self.values.shape, given is not None)


class _Accesses:
    """For each element, the outermost blocks that touched it, and threads since the last barrier.

    A record of each side keeps the greatest of a mark that grows with the count of barriers.
    """

    def __init__(self, size: int) -> None:
        self._marks = np.full((4, size), -1, np.int64)

    def add(self, at: Array, marks: Sequence[Array]) -> None:
        for record, mark in zip(self._marks, marks, strict=True):
            np.maximum.at(record, at, mark)

    def by_others(self, at: Array, marks: Sequence[Array]) -> Array:
        return np.asarray(np.any([x[at] > y for x, y in zip(self._marks, marks, strict=True)], 0))


class _Grid:
    def __init__(
        self, launch: Launch, memories: dict[Buffer, _Memory], sizes: Mapping[Symbol, int]
    ) -> None:
        self._launch, self._memories = launch, memories
        self._leaves: dict[Any, Any] = dict(sizes)
        self._blocks = int(arith.evaluate(launch.block.extent, self._leaves.__getitem__))
        self._barriers = np.zeros(self._blocks, np.int64)
        self._written = buffers_written(launch.body)
        self._accesses: dict[Buffer, tuple[_Accesses, _Accesses]] = {}
        self._activate(np.arange(self._blocks * launch.threads))

    def _activate(self, active: Array) -> None:
        """These are the threads that run the next statements."""
        self._active = active
        self._block, self._thread = np.divmod(active, self._launch.threads)
        self._leaves |= {self._launch.block: self._block, self._launch.thread: self._thread}

    def run(self, body: Body) -> None:
        for stmt in body if self._active.size else ():
            match stmt:
                case For():
                    steps = self._value(ex.index_value(stmt.var.extent))
                    for self._leaves[stmt.var] in range(steps.max()):
                        self._run_where(self._leaves[stmt.var] < steps, stmt.body)
                case If():
                    condition = self._value(stmt.condition)
                    self._run_where(condition, stmt.body)
                    self._run_where(~condition, stmt.otherwise)
                case Allocate() if stmt.buffer.scope != "shared" and stmt.buffer in self._memories:
                    memory = self._memories[stmt.buffer]
                    memory.is_set.reshape(-1, max(memory.size, 1))[self._active] = False
                case Store():
                    self._store(stmt.buffer, stmt.indices, self._value(stmt.value))
                case Barrier():
                    self._need_all(self._launch.threads, "a barrier", "block")
                    self._barriers[self._block[:: self._launch.threads]] += 1
                case Shuffle():
                    self._need_all(WARP, "a shuffle", "warp")
                    others = np.arange(WARP) ^ stmt.bits
                    values = self._value(stmt.value).reshape(-1, WARP)[:, others]
                    self._store(stmt.buffer, (), values.ravel())
                case MatrixStep():
                    self._multiply(stmt)

    def _run_where(self, condition: Array, body: Body) -> None:
        if condition.all():
            self.run(body)
        elif body:
            outer = self._active
            self._activate(outer[condition])
            self.run(body)
            self._activate(outer)

    def _need_all(self, size: int, what: str, group: str) -> None:
        counts = np.bincount(self._active // size)
        if self._launch.threads % size or (counts % size).any():
            raise Error(f"{what} is reached by only some threads of a {group}")

    def _multiply(self, step: MatrixStep) -> None:
        self._need_all(WARP, "a matrix step", "warp")

        def fragments(values: Sequence[Expr]) -> Array:
            """By warp, group of threads, thread in the group, and register."""
            return np.stack([self._value(x) for x in values], -1).reshape(-1, 8, 4, len(values))

        places = [(*step.indices, position) for position in range(4)]
        left = fragments(step.left).reshape(-1, 8, 4, 2, 2).transpose(0, 4, 1, 3, 2)
        right = fragments(step.right).transpose(0, 1, 3, 2)
        left = _numbers(left.reshape(-1, 16, 8), step.operands)
        right = _numbers(right.reshape(-1, 8, 8), step.operands.removeprefix("u"))
        with np.errstate(all="ignore"):
            product = (left @ right.swapaxes(1, 2)).reshape(-1, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4)
            sums = fragments([step.buffer[at] for at in places]) + product.reshape(-1, 8, 4, 4)
            for position, at in enumerate(places):
                self._store(step.buffer, at, sums[..., position].ravel().astype(step.buffer.dtype))

    def _each(self, value: Any) -> Array:
        return np.broadcast_to(value, self._active.shape)

    def _value(self, value: Expr) -> Array:
        return self._each(evaluate_expr(value, self._leaves, self._read))

    def _read(self, load: Load, index: Callable[[Index], Any], guard: Any) -> Array:
        chosen = slice(None) if load.guard is ex.TRUE else self._each(guard)
        memory, at = self._touch(load.buffer, list(map(index, load.indices)), chosen, False)
        if not memory.is_set[at].all():
            raise Error(f"{load} is read before it is written")
        values = np.zeros(self._active.shape, load.dtype)
        values[chosen] = memory.values[at]
        return values

    def _store(self, buffer: Buffer, indices: Sequence[Index], values: Array) -> None:
        positions = [self._value(ex.index_value(index)) for index in indices]
        memory, at = self._touch(buffer, positions, slice(None), True)
        memory.values[at], memory.is_set[at] = values, True

    def _touch(
        self, buffer: Buffer, positions: Sequence[Any], chosen: Any, is_write: bool
    ) -> tuple[_Memory, Array]:
        is_private = buffer.scope in ("register", "thread")
        owners, at = 1, np.zeros_like(self._active)
        if is_private:
            owners, at = self._blocks * self._launch.threads, self._active
        elif buffer.scope == "shared":
            owners, at = self._blocks, self._block
        if buffer not in self._memories:
            self._memories[buffer] = _Memory(_shape(buffer, self._leaves), buffer.dtype, owners)
        memory, at = self._memories[buffer], at[chosen]
        for axis, (position, size) in enumerate(zip(positions, memory.shape, strict=True)):
            position = self._each(position)[chosen]
            if (outside := position[(position < 0) | (position >= size)]).size:
                where = f"axis {axis} of {buffer.name}{list(memory.shape)}"
                raise Error(f"index {outside[0]} is outside {where}")
            at = at * size + position
        if not is_private and buffer in self._written:
            self._check_races(buffer, memory, at, chosen, is_write)
        return memory, at

    def _check_races(
        self, buffer: Buffer, memory: _Memory, at: Array, chosen: Any, is_write: bool
    ) -> None:
        if buffer not in self._accesses:
            self._accesses[buffer] = _Accesses(memory.values.size), _Accesses(memory.values.size)
        (reads, writes), count = self._accesses[buffer], self._launch.threads
        block, thread = self._block[chosen], self._thread[chosen]
        since = self._barriers[block] * count
        marks = block, self._blocks - block, since + thread, since + count - 1 - thread
        (writes if is_write else reads).add(at, marks)
        if (raced := writes.by_others(at, marks) | (is_write and reads.by_others(at, marks))).any():
            element = np.unravel_index(at[raced][0] % memory.size, memory.shape)
            raise Error(f"threads race on {buffer.name}{list(map(int, element))}")


def _numbers(words: Array, dtype: str) -> Array:
    """Tensor cores ignore the low 13 bits of a tfloat32."""
    if dtype == "tfloat32":
        words, dtype = words & np.int32(-0x2000), "float32"
    numbers = np.ascontiguousarray(words).view(dtype)
    return numbers.astype(np.int64 if "int" in dtype else np.float64)
