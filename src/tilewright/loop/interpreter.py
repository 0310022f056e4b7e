"""Runs a function element by element, and checks what machine code would not.

It finds accesses out of bounds, reads of unset elements, outputs left unset, and iterations of a
parallel or vectorised loop that depend on each other.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright import arith
from tilewright.arith import Index, Symbol
from tilewright.errors import Error
from tilewright.loop.evaluate import Array, evaluate, evaluate_expr
from tilewright.loop.expr import TRUE, Buffer, Expr, Load
from tilewright.loop.lower import lower
from tilewright.loop.stmt import Allocate, Body, For, Function, If, Store


@dataclass(eq=False)
class _Memory:
    name: str
    values: Array
    is_set: Array


@dataclass
class _ConcurrentLoop:
    """Which iterations have touched each element."""

    loop: For
    writers: dict[tuple[_Memory, int], int] = field(default_factory=dict)
    readers: dict[tuple[_Memory, int], set[int]] = field(default_factory=dict)


def interpret(
    function: Function, inputs: Sequence[Array], sizes: Mapping[Symbol, int] | None = None
) -> list[Array]:
    arrays = dict(zip(function.inputs, inputs, strict=True))
    arrays |= {buffer: evaluate(tensor, arrays) for buffer, tensor in function.packed.items()}
    machine = _Machine(arrays, sizes or {})
    machine.run(lower(function).body)
    results = [machine.memory(buffer) for buffer in function.outputs]
    for result in results:
        if not result.is_set.all():
            raise Error(f"part of the output {result.name} is never written")
    return [result.values for result in results]


class _Machine:
    def __init__(self, arrays: Mapping[Buffer, Array], sizes: Mapping[Symbol, int]) -> None:
        self._leaves: dict[Any, int] = dict(sizes)
        self._concurrent: list[_ConcurrentLoop] = []
        self._memories = {
            buffer: _Memory(buffer.name, np.array(array), np.ones(array.shape, bool))
            for buffer, array in arrays.items()
        }

    def memory(self, buffer: Buffer) -> _Memory:
        if buffer not in self._memories:
            shape = [self._index(size) for size in buffer.shape]
            values = np.zeros(shape, buffer.dtype)
            self._memories[buffer] = _Memory(buffer.name, values, np.zeros(shape, bool))
        return self._memories[buffer]

    def run(self, body: Body) -> None:
        for stmt in body:
            match stmt:
                case For():
                    self._loop(stmt)
                case If():
                    self.run(stmt.body if self._value(stmt.condition) else stmt.otherwise)
                case Allocate():
                    self._memories.pop(stmt.buffer, None)
                case Store():
                    value = self._value(stmt.value)
                    # Any number of lanes may raise one flag.
                    is_flag = stmt.value is TRUE and stmt.buffer.scope == "register"
                    indices = map(self._index, stmt.indices)
                    memory, at = self._touch(stmt.buffer, indices, not is_flag)
                    memory.values.flat[at], memory.is_set.flat[at] = value, True

    def _loop(self, loop: For) -> None:
        is_concurrent = loop.kind in ("parallel", "vectorized")
        if is_concurrent:
            self._concurrent.append(_ConcurrentLoop(loop))
        for step in range(self._index(loop.var.extent)):
            self._leaves[loop.var] = step
            self.run(loop.body)
        if is_concurrent:
            self._concurrent.pop()

    def _index(self, index: Index) -> int:
        return int(arith.evaluate(index, self._leaves.__getitem__))

    def _value(self, value: Expr) -> Any:
        return evaluate_expr(value, self._leaves, self._read)

    def _read(self, load: Load, index: Callable[[Index], Any], guard: Any) -> Any:
        if not guard:
            return np.zeros((), load.dtype)
        memory, at = self._touch(load.buffer, map(index, load.indices), False)
        if not memory.is_set.flat[at]:
            raise Error(f"{load} is read before it is written")
        return memory.values.flat[at]

    def _touch(self, buffer: Buffer, indices: Any, is_write: bool) -> tuple[_Memory, int]:
        memory, at = self.memory(buffer), 0
        position = [int(index) for index in indices]
        for index, size in zip(position, memory.values.shape, strict=True):
            if not 0 <= index < size:
                raise Error(f"{buffer.name}{position} is outside {list(memory.values.shape)}")
            at = at * size + index
        for record in self._concurrent:
            me, key = self._leaves[record.loop.var], (memory, at)
            readers = record.readers.setdefault(key, set())
            if record.writers.get(key, me) != me or (is_write and readers - {me}):
                loop = f"{record.loop.kind} loop {record.loop.var.name}"
                raise Error(f"iterations of the {loop} race on {buffer.name}{position}")
            readers.add(me)
            if is_write:
                record.writers[key] = me
        return memory, at
