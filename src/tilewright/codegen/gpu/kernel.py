"""Turns a function of the loop IR into GPU source, with one entry point for each launch."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.overlap import split_at_inputs, warming
from tilewright.codegen.gpu.primitives import c_type
from tilewright.codegen.gpu.values import Values, index_type
from tilewright.codegen.gpu.vectors import RAW_TYPES, for_all_lanes, piece_bytes, vector_start
from tilewright.codegen.stage import Stage, operands_of
from tilewright.errors import Error
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.expr import Buffer, Load
from tilewright.loop.launch import Launch, launches
from tilewright.loop.rewrite import loads
from tilewright.loop.stmt import (
    Allocate,
    Barrier,
    Body,
    For,
    Function,
    If,
    MatrixStep,
    Prefetch,
    Shuffle,
    Stmt,
    Store,
    buffers_read,
    buffers_written,
    statements,
)
from tilewright.runtime.program import DeviceKernel
from tilewright.target import Gpu

_MOST_NAME_LETTERS = 48
# CUDA gives a kernel more shared memory than this only as one pool.
_MOST_DECLARED_BYTES = 48 << 10


@dataclass(frozen=True)
class Source:
    """`text` lacks its dialect's prelude."""

    text: str
    stages: list[Stage]
    kernels: list[DeviceKernel]


def write_source(function: Function, gpu: Gpu) -> Source:
    """Only the letters and digits of the function's name reach the text, for profilers to show."""
    stem = "tw_" + re.sub(r"[^A-Za-z0-9]+", "_", function.name)[:_MOST_NAME_LETTERS]
    texts, stages, kernels = {}, [], []
    for launch in launches(function, gpu.most_shared_bytes):
        _require_fit(function.name, launch, gpu)
        writer = _Writer(launch, gpu, {*function.constants, *function.packed})
        text = writer.write()
        entry = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        texts[entry] = f"KERNEL({launch.threads}) {entry}{text}"
        buffers, sizes = writer.operands
        stages.append(Stage(entry, tuple(buffers), tuple(sizes), launch.block.extent))
        kinds = "".join("i" if x.scope == "texture" else "p" for x in buffers) + "n" * len(sizes)
        flags = writer.values.is_checked, "float64" in writer.values.dtypes
        launching = gpu.overlaps_launches, writer.pool_bytes
        kernels.append(DeviceKernel(entry, launch.threads, kinds, *flags, *launching))
    # OpenCL compiles all of a model's source together, in which a launch may come up again.
    guarded = (f"#ifndef has_{x}\n#define has_{x}\n{text}\n#endif\n" for x, text in texts.items())
    return Source("".join(guarded), stages, kernels)


def _require_fit(name: str, launch: Launch, gpu: Gpu) -> None:
    used = set(map(type, statements(launch.body)))
    for needed, there, what in (
        (launch.threads, gpu.most_threads, "threads in a block"),
        (launch.shared_bytes, gpu.most_shared_bytes, "bytes of shared memory"),
    ):
        if needed > there:
            raise Error(f"the schedule of {name} needs {needed} {what}, and the target has {there}")
    if (Shuffle in used and not gpu.has_warps) or (MatrixStep in used and not gpu.has_tensor_cores):
        raise Error(f"the schedule of {name} has warp instructions, which {gpu.name} lacks")


class _Writer:
    def __init__(self, launch: Launch, gpu: Gpu, constants: set[Buffer]) -> None:
        self._gpu, self._constants = gpu, constants
        self._launch, self._lines, self._depth = launch, list[str](), 1
        self.pool_bytes = launch.shared_bytes * (launch.shared_bytes > _MOST_DECLARED_BYTES)
        self._names: dict[Any, str] = {}
        self.operands = operands_of(launch.body)
        self.values = Values(DIALECTS[gpu.kind], self._names, self._line)

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")
        self.values.forget()

    def _name(self, thing: Any, stem: str) -> str:
        self._names[thing] = self.values.fresh(stem)
        return self._names[thing]

    def write(self) -> str:
        """The parameters and the body. A stage that checks indices takes two more."""
        launch, (buffers, sizes), parameters = self._launch, self.operands, []
        read, written = buffers_read(launch.body), buffers_written(launch.body)
        for buffer in buffers:
            name, is_written = self._name(buffer, "x"), buffer in written
            if buffer.scope == "texture":
                parameters.append(f"__{'write' if is_written else 'read'}_only image2d_t {name}")
                continue
            pointer = f"{'const ' * (not is_written)}{c_type(buffer.dtype)}, {name}"
            # A compiler may move accesses through a restricted pointer past a barrier or wait.
            is_settled = buffer in self._constants or not self._gpu.overlaps_launches
            is_alone = buffer not in read if is_written else is_settled
            parameters.append(f"PARAMETER({pointer}, {'RESTRICT' * is_alone})")
            self._line(f"POINTER({pointer})")
        parameters += [f"i64 {self._name(size, 'n')}" for size in sizes]
        self._declare_shared()
        for var, builtin in ((launch.block, "BLOCK"), (launch.thread, "THREAD")):
            self._line(f"{index_type(var)} {self._name(var, builtin.lower())} = {builtin};")
        early, late = split_at_inputs(launch, self._constants)
        self._body(early + (warming(launch, self._constants) if self._gpu.capability else ()))
        if self._gpu.overlaps_launches:
            self._line("WAIT_FOR_INPUTS;")
        self._body(late)
        if self.values.is_checked:
            parameters += ["PARAMETER(i64, fault, )", "i64 step"]
            self._lines.insert(0, "  POINTER(i64, fault)")
        return "\n".join([f"({', '.join(parameters)}) {{", *self._lines, "}"])

    def _declare_shared(self) -> None:
        if self.pool_bytes:
            self._line("extern SHARED char pool[];")
        for buffer, start in self._launch.shared.items():
            type = c_type(buffer.dtype)
            self._line(
                f"{type}* {self._name(buffer, 's')} = ({type}*)(pool + {start});"
                if self.pool_bytes
                else f"SHARED {self._array(buffer, 's')}"
            )

    def _array(self, buffer: Buffer, stem: str) -> str:
        size = max(arith.estimate(buffer.size), 1)
        return f"{c_type(buffer.dtype)} {self._name(buffer, stem)}[{size}];"

    def _body(self, body: Body, lane: Var | None = None) -> None:
        """With a `lane`, each statement runs for all the lanes before the next."""
        for stmt in body:
            self.values.forget()
            if lane:
                self._for_lanes(stmt, lane)
            else:
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        values = self.values
        match stmt:
            case For(kind="vectorized") if not any(
                isinstance(x, Allocate) for x in statements(stmt.body)
            ):
                self._body(stmt.body, stmt.var)
            case For():
                with self._loop(stmt.var, stmt.kind in ("unrolled", "vectorized")):
                    self._body(stmt.body)
            case If():
                self._branch(stmt, stmt.condition)
            case Allocate() if stmt.buffer.scope != "shared":
                self._line(self._array(stmt.buffer, "r"))
            case Store():
                if stmt.buffer.scope == "texture":
                    raise Error("a schedule must write the four channels of a texture as a vector")
                self._line(
                    f"{self._element(stmt.buffer, stmt.indices)} = {values.value(stmt.value)};"
                )
            case Prefetch() if stmt.buffer.scope == "global":
                address = f"{self._names[stmt.buffer]} + {values.index(stmt.offset)}"
                with self._block(f"if ({values.value(ex.within(stmt.offset, stmt.buffer.size))})"):
                    self._line(f"PREFETCH({address});")
            case Barrier():
                self._line("BARRIER;")
            case Shuffle():
                moved = f"__shfl_xor_sync(0xffffffffu, {values.value(stmt.value)}, {stmt.bits})"
                self._line(f"{self._element(stmt.buffer, ())} = {moved};")
            case MatrixStep():
                sums = self._element(stmt.buffer, (*stmt.indices, 0))
                words = ", ".join(values.values(stmt.left + stmt.right))
                self._line(f"multiply_{stmt.operands}(&{sums}, {words});")

    def _element(self, buffer: Buffer, indices: tuple[Index, ...]) -> str:
        return f"{self._names[buffer]}[{self.values.index(buffer.offset(indices))}]"

    @contextmanager
    def _loop(self, var: Var, unrolls: bool) -> Iterator[None]:
        end, name = self.values.index(var.extent), self._name(var, "k")
        if unrolls:
            self._line("#pragma unroll")
        with self._block(f"for ({index_type(var.extent)} {name} = 0; {name} < {end}; ++{name})"):
            yield

    def _branch(self, stmt: If, condition: ex.Expr, lane: Var | None = None) -> None:
        with self._block(f"if ({self.values.value(condition)})"):
            self._body(stmt.body, lane)
        if stmt.otherwise:
            with self._block("else"):
                self._body(stmt.otherwise, lane)

    def _for_lanes(self, stmt: Stmt, lane: Var) -> None:
        if isinstance(stmt, Store):
            self._store_lanes(stmt, lane)
        elif isinstance(stmt, If) and (condition := for_all_lanes(stmt.condition, lane)):
            self._branch(stmt, condition, lane)
        elif isinstance(stmt, For) and not arith.depends_on(stmt.var.extent, lane):
            with self._loop(stmt.var, stmt.kind == "unrolled"):
                self._body(stmt.body, lane)
        else:
            with self._loop(lane, True):
                self._statement(stmt)

    def _store_lanes(self, store: Store, lane: Var) -> None:
        """Whole vectors pass through unions, in which the loop over the lanes sees elements."""
        held: dict[Load, str] = {}
        for read in loads(store.value):
            first = vector_start(read.buffer, read.offset, lane)
            if first is not None and (guard := for_all_lanes(read.guard, lane)):
                held[read] = name = self._union(read.buffer, lane)
                zero = RAW_TYPES[piece_bytes(read.buffer, lane)][1]
                for k, piece in enumerate(self._pieces(read, first, lane)):
                    text = (
                        piece
                        if guard is ex.TRUE
                        else f"{self.values.value(guard)} ? {piece} : {zero}"
                    )
                    self._line(f"{name}.raw[{k}] = {text};")
        first = vector_start(store.buffer, store.buffer.offset(store.indices), lane)
        result = first is not None and self._union(store.buffer, lane)
        with self._loop(lane, True):
            self._names |= {read: f"{name}.at[{self._names[lane]}]" for read, name in held.items()}
            if result:
                self._line(f"{result}.at[{self._names[lane]}] = {self.values.value(store.value)};")
            else:
                self._statement(store)
        for read in held:
            del self._names[read]
        for k, piece in enumerate(() if first is None else self._pieces(store, first, lane)):
            raw = f"{result}.raw[{k}]"
            self._line(
                f"WRITE_PIXEL({piece}, {raw});"
                if store.buffer.scope == "texture"
                else f"{piece} = {raw};"
            )

    def _union(self, buffer: Buffer, lane: Var) -> str:
        size, name = piece_bytes(buffer, lane), self.values.fresh("v")
        count = arith.estimate(lane.extent) * primitives.itemsize(buffer.dtype) // size
        parts = f"{RAW_TYPES[size][0]} raw[{count}]; {c_type(buffer.dtype)} at[{lane.extent}];"
        self._line(f"union {{ {parts} }} {name};")
        return name

    def _pieces(self, access: Load | Store, first: Index, lane: Var) -> Iterator[str]:
        buffer, size = access.buffer, piece_bytes(access.buffer, lane)
        for start in range(
            0, arith.estimate(lane.extent), size // primitives.itemsize(buffer.dtype)
        ):
            if buffer.scope == "texture":
                pixel = self.values.pixel(buffer, first + start)
                yield f"READ_PIXEL({pixel})" if isinstance(access, Load) else pixel
                continue
            space = "LOCAL" if buffer.scope == "shared" else "GLOBAL"
            type = f"{space} {'const ' * isinstance(access, Load)}{RAW_TYPES[size][0]}"
            yield f"*({type}*)({self._names[buffer]} + {self.values.index(first + start)})"
