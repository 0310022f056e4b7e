"""Generates the functions of the C header. They do for C what `runtime/host_context.py` does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial

from tilewright.codegen.llvm.words import Words
from tilewright.codegen.llvm.writer import ModuleWriter, Value, integer
from tilewright.deploy.features import has_features
from tilewright.deploy.header import Status
from tilewright.runtime import system
from tilewright.runtime.abi import OUT_OF_MEMORY, SCRATCH_GAP, Frame, PoolState, WorkerState
from tilewright.runtime.context import index_fault
from tilewright.runtime.dtypes import numpy_dtype
from tilewright.runtime.pool import ALL_SPIN_NANOSECONDS, SPIN_NANOSECONDS
from tilewright.runtime.program import Manifest, Size, TensorSpec

_MOST_SIZE, _MESSAGE_BYTES, _CPU_SET_WORDS = 1 << 40, 512, 16
_PRIVATE_MEMORY, _READ_AND_WRITE, _ADVISE_HUGE_PAGES = 0x22, 3, 14
_NULL = Value("null", "ptr")


class State(IntEnum):
    """The words of a context. Its frame follows them."""

    VARIANT = 0
    POOL = 1
    HANDLES = 2
    PROCESS = 3
    REGION = 4
    REGION_BYTES = 5
    HAS_SIZES = 6
    HAS_RUN = 7
    ERROR = 8
    MESSAGE = 16
    FRAME = MESSAGE + _MESSAGE_BYTES // 8


class Part(IntEnum):
    """The pointers that the library's table holds for each variant."""

    KERNELS = 0
    RUNNER = 1
    STEPS = 2
    WEIGHTS = 3


class _Code(Words):
    """One function of the interface. `finish` leaves it, from any depth."""

    def __init__(self, words: Words, constants: list[str]) -> None:
        super().__init__(words.w, words.machine)
        self._constants = constants

    def constant(self, type: str, content: str) -> Value:
        self._constants.append(f"@c{len(self._constants)} = private constant {type} {content}")
        return Value(f"@c{len(self._constants) - 1}", "ptr")

    def text(self, text: str) -> Value:
        data = text.encode(errors="replace").replace(b"\0", b"?") + b"\0"
        return self.constant(
            f"[{len(data)} x i8]", 'c"' + "".join(f"\\{x:02X}" for x in data) + '"'
        )

    def array(self, element: str, items: Sequence[Value]) -> Value:
        return self.constant(f"[{len(items)} x {element}]", f"[{', '.join(map(str, items))}]")

    def library(self, name: str, returns: str, *args: Value) -> Value:
        return self.w.in_place(self.w.call_text(name, returns, *args), returns)

    def finish(self, result: Value | Status | None = None) -> None:
        value = integer(int(result), "i32") if isinstance(result, Status) else result
        self.w.effect(f"ret {value or 'void'}\n{self.w.label()}:")

    def is_null(self, pointer: Value) -> Value:
        return self.op("icmp eq", pointer, _NULL)

    def refuse(self, context: Value, test: Value, status: Status, message: str | Value) -> None:
        with self.w.when(test):
            self.set(
                context, State.ERROR, self.text(message) if isinstance(message, str) else message
            )
            self.finish(status)

    def size(self, frame: Value, size: Size) -> Value:
        return self.op("add", self.get(frame, size[0]), size[1])


class Interface:
    """`variants` are in the order of preference, and agree on their inputs and outputs."""

    def __init__(self, name: str, variants: Sequence[Manifest]) -> None:
        self._name, self._variants, self._first = name, variants, variants[0]
        self._module, self._constants = ModuleWriter(), list[str]()
        self._parts = Value(f"@{name}__parts", "ptr")

    def text(self) -> str:
        first = self._first
        self._describe("input", lambda c: self._tensors(c, first.inputs, ()))
        self._describe("output", lambda c: self._tensors(c, first.outputs, first.late_outputs))
        self._describe("size_name", lambda c: list(map(c.text, first.symbols)))
        for write in (self._error, self._destroy, self._set_sizes, self._create, self._run):
            write()
        self._shape("input", lambda manifest: manifest.inputs)
        self._shape("output", lambda manifest: manifest.outputs)
        declared = f"{self._parts.ref} = external hidden constant ptr"
        text = "\n".join([declared, *self._constants, self._module.text()])
        return text.replace("define hidden", "define protected")

    @contextmanager
    def _function(
        self, name: str, parameters: Sequence[str], returns: str = "i32"
    ) -> Iterator[_Code]:
        with self._module.function(f"{self._name}_{name}", parameters, returns) as w:
            yield _Code(Words(w, self._first.machine), self._constants)

    @contextmanager
    def _on_context(
        self, name: str, parameters: Sequence[str]
    ) -> Iterator[tuple[_Code, Value, Value]]:
        with self._function(name, ["ptr", *parameters]) as c:
            context = c.w.parameters[0]
            with c.w.when(c.is_null(context)):
                c.finish(Status.BAD_ARGUMENT)
            yield c, context, c.at(context, State.FRAME)

    def _each_variant(
        self, c: _Code, context: Value
    ) -> Iterator[tuple[Manifest, Callable[[Part], Value]]]:
        """Yields inside a test of the context's variant, with a reader of that one's parts."""
        for number, manifest in enumerate(self._variants):
            with c.w.when(c.op("icmp eq", c.get(context, State.VARIANT), number)):
                yield manifest, partial(self._part, c, number)

    def _part(self, c: _Code, variant: int, part: Part) -> Value:
        return c.get(self._parts, variant * len(Part) + part, "ptr")

    def _tensors(self, c: _Code, specs: Sequence[TensorSpec], late: Sequence[int]) -> list[Value]:
        described = []
        for position, spec in enumerate(specs):
            shape = c.array("i64", [integer(n if isinstance(n, int) else -1) for n in spec.shape])
            fields = [
                c.text(spec.name),
                c.text(spec.dtype),
                integer(numpy_dtype(spec.dtype).itemsize),
            ]
            fields += [integer(len(spec.shape)), shape, integer(int(position in late))]
            type = ", ".join(field.element for field in fields)
            described.append(c.constant(f"{{{type}}}", f"{{{', '.join(map(str, fields))}}}"))
        return described

    def _describe(self, name: str, make: Callable[[_Code], list[Value]]) -> None:
        with self._function(name, ["i32"], "ptr") as c:
            items, (index,) = make(c), c.w.parameters
            with c.w.when(c.op("icmp ult", index, len(items))):
                c.finish(c.get(c.array("ptr", items), c.w.convert("zext", index, "i64"), "ptr"))

    def _error(self) -> None:
        with self._function("error", ["ptr"], "ptr") as c:
            (context,) = c.w.parameters
            with c.w.when(c.is_null(context)):
                c.finish(c.text("there is no context"))
            c.finish(c.get(context, State.ERROR, "ptr"))

    def _create(self) -> None:
        with self._function("create", ["i32", "ptr"]) as c:
            w, op, (asked, result) = c.w, c.op, c.w.parameters
            with w.when(c.is_null(result)):
                c.finish(Status.BAD_ARGUMENT)
            c.set(result, 0, _NULL)
            with w.when(op("icmp ugt", asked, system.MOST_THREADS)):
                c.finish(Status.BAD_ARGUMENT)
            chosen = integer(-1)
            for number, manifest in reversed(list(enumerate(self._variants))):
                runs = has_features(c, manifest.features, f"{self._name}__")
                chosen = w.select(runs, integer(number), chosen)
            with w.when(op("icmp slt", chosen, 0)):
                c.finish(Status.UNSUPPORTED_PROCESSOR)
            words = State.FRAME + max(manifest.frame_words for manifest in self._variants)
            context = c.library("calloc", "ptr", integer(words), integer(8))
            with w.when(c.is_null(context)):
                c.finish(Status.NO_MEMORY)
            c.set(context, State.VARIANT, chosen)
            c.set(context, State.ERROR, c.text(""))
            threads = w.select(
                op("icmp eq", asked, 0), _processors(c), w.convert("zext", asked, "i64")
            )
            self._start(c, context, threads)
            if not self._first.symbols:
                status = c.library(f"{self._name}_set_sizes", "i32", context, _NULL)
                with w.when(op("icmp ne", status, 0)):
                    w.call(f"{self._name}_destroy", context)
                    c.finish(status)
            c.set(result, 0, context)

    def _start(self, c: _Code, context: Value, threads: Value) -> None:
        """Workers that cannot be started are not missed: the others take their share."""
        w, op, frame = c.w, c.op, c.at(context, State.FRAME)
        nbytes = op(
            "mul", op("add", op("mul", threads, int(WorkerState.WORDS)), int(PoolState.WORKERS)), 8
        )
        pool = c.library("aligned_alloc", "ptr", integer(128), nbytes)
        handles = c.library("calloc", "ptr", threads, integer(8))
        with w.when(op("or", c.is_null(pool), c.is_null(handles))):
            for block in (pool, handles, context):
                w.call("free", block)
            c.finish(Status.NO_MEMORY)
        c.library("memset", "ptr", pool, integer(0, "i32"), nbytes)
        spin = w.intrinsic(
            "smin", op("udiv", integer(ALL_SPIN_NANOSECONDS), threads), integer(SPIN_NANOSECONDS)
        )
        c.set(pool, PoolState.THREADS, threads)
        c.set(pool, PoolState.SPIN_NANOSECONDS, spin)
        c.library("sem_init", "i32", c.at(pool, PoolState.SEMAPHORE), *[integer(0, "i32")] * 2)
        c.set(context, State.POOL, pool)
        c.set(context, State.HANDLES, handles)
        c.set(context, State.PROCESS, c.library("getpid", "i32"))
        c.set(frame, Frame.FRAME, frame)
        c.set(frame, Frame.POOL, pool)
        for manifest, part in self._each_variant(c, context):
            c.set(frame, Frame.WEIGHTS, part(Part.WEIGHTS))
            c.set(frame, Frame.CODE, part(Part.KERNELS))
            c.set(frame, Frame.MOST_OPERANDS, integer(manifest.most_operands))
            with w.loop(integer(1), threads) as number:
                state = c.at(
                    c.at(pool, PoolState.WORKERS), op("mul", number, int(WorkerState.WORDS))
                )
                c.set(state, WorkerState.POOL, pool)
                c.set(state, WorkerState.NUMBER, number)
                work = w.advance(part(Part.RUNNER), "i8", manifest.work_entry)
                status = c.library(
                    "pthread_create", "i32", c.at(handles, number), _NULL, work, state
                )
                with w.when(op("icmp ne", status, 0)):
                    c.set(handles, number, integer(0))

    def _destroy(self) -> None:
        with self._function("destroy", ["ptr"], "void") as c:
            w, op, (context,) = c.w, c.op, c.w.parameters
            with w.when(c.is_null(context)):
                c.finish()
            pool, handles = (c.get(context, word, "ptr") for word in (State.POOL, State.HANDLES))
            # A forked child has none of the workers.
            with w.when(
                op("icmp eq", c.library("getpid", "i32"), c.get(context, State.PROCESS, "i32"))
            ):
                c.update("xchg", pool, PoolState.IS_STOPPING, 1)
                with w.loop(integer(1), c.get(pool, PoolState.THREADS)):
                    c.system_call("wake", c.at(pool, PoolState.SEMAPHORE))
                with w.loop(integer(1), c.get(pool, PoolState.THREADS)) as number:
                    with w.when(op("icmp ne", c.get(handles, number), 0)):
                        c.library("pthread_join", "i32", c.get(handles, number), _NULL)
            for manifest, _ in self._each_variant(c, context):
                for word in manifest.heaps:
                    w.call("free", c.get(context, State.FRAME + word, "ptr"))
            _unmap(c, context)
            for block in (pool, handles, context):
                w.call("free", block)

    def _walk(
        self, c: _Code, frame: Value, manifest: Manifest, part: Callable[[Part], Value], first: int
    ) -> None:
        c.set(frame, Frame.STEPS, c.at(part(Part.STEPS), first))
        c.set(frame, Frame.FAULT_STEP, integer(0))
        c.w.effect(
            f"call void {c.w.advance(part(Part.RUNNER), 'i8', manifest.run_entry).ref}({frame})"
        )

    def _set_sizes(self) -> None:
        with self._on_context("set_sizes", ["ptr"]) as (c, context, frame):
            op, sizes, first = c.op, c.w.parameters[1], self._first
            c.set(context, State.HAS_SIZES, integer(0))
            c.set(context, State.HAS_RUN, integer(0))
            if first.symbols:
                c.refuse(context, c.is_null(sizes), Status.BAD_ARGUMENT, "`sizes` is null")
            for position, name in enumerate(first.symbols):
                size = c.get(sizes, position)
                message = f"the size {name} must be from 0 to 2^40"
                c.refuse(context, op("icmp ugt", size, _MOST_SIZE), Status.BAD_SIZES, message)
                c.set(
                    frame, Frame.TENSORS + len(first.inputs) + len(first.outputs) + position, size
                )
            for manifest, part in self._each_variant(c, context):
                self._walk(c, frame, manifest, part, 0)
                for word, message in manifest.requirements:
                    c.refuse(
                        context, op("icmp eq", c.get(frame, word), 0), Status.BAD_SIZES, message
                    )
                _make_room(
                    c,
                    context,
                    *(c.size(frame, x) for x in (manifest.arena_bytes, manifest.scratch_bytes)),
                )
            c.set(context, State.HAS_SIZES, integer(1))

    def _need_sizes(self, c: _Code, context: Value) -> None:
        message = f"call {self._name}_set_sizes first"
        c.refuse(
            context, c.op("icmp eq", c.get(context, State.HAS_SIZES), 0), Status.BAD_SIZES, message
        )

    def _sizes_of(self, manifest: Manifest, side: str, position: int) -> list[Size]:
        if side == "output":
            return manifest.output_sizes[position]
        first = Frame.TENSORS + len(manifest.inputs) + len(manifest.outputs)
        words = {name: word for word, name in enumerate(manifest.symbols, first)}
        return [
            (words[n], 0) if isinstance(n, str) else (Frame.ZERO, n)
            for n in manifest.inputs[position].shape
        ]

    def _shape(self, side: str, specs: Callable[[Manifest], list[TensorSpec]]) -> None:
        with self._on_context(f"{side}_shape", ["i32", "ptr"]) as (c, context, frame):
            op, (_, index, shape) = c.op, c.w.parameters
            is_bad = op("or", op("icmp uge", index, len(specs(self._first))), c.is_null(shape))
            c.refuse(
                context, is_bad, Status.BAD_ARGUMENT, f"there is no such {side}, or `shape` is null"
            )
            self._need_sizes(c, context)
            for manifest, _ in self._each_variant(c, context):
                for position in range(len(specs(manifest))):
                    with c.w.when(op("icmp eq", index, position)):
                        if side == "output" and position in manifest.late_outputs:
                            is_early = op("icmp eq", c.get(context, State.HAS_RUN), 0)
                            c.refuse(
                                context, is_early, Status.BAD_SIZES, "its size comes from a run"
                            )
                        for axis, size in enumerate(self._sizes_of(manifest, side, position)):
                            c.set(shape, axis, c.size(frame, size))

    def _run(self) -> None:
        with self._on_context("run", ["ptr", "ptr"]) as (c, context, frame):
            self._need_sizes(c, context)
            c.set(context, State.HAS_RUN, integer(0))
            _, inputs, outputs = c.w.parameters
            for manifest, part in self._each_variant(c, context):
                first_output = Frame.TENSORS + len(manifest.inputs)
                self._take(c, context, manifest, "input", inputs, Frame.TENSORS)
                self._take(c, context, manifest, "output", outputs, first_output)
                self._walk(c, frame, manifest, part, manifest.first_step)
                _report_faults(c, context, manifest)
                for position in manifest.late_outputs:
                    c.set(outputs, position, c.get(frame, first_output + position))
            c.set(context, State.HAS_RUN, integer(1))

    def _take(
        self, c: _Code, context: Value, manifest: Manifest, side: str, given: Value, first: int
    ) -> None:
        op, frame = c.op, c.at(context, State.FRAME)
        for position, spec in enumerate(getattr(manifest, f"{side}s")):
            if position == 0:
                c.refuse(context, c.is_null(given), Status.BAD_ARGUMENT, f"`{side}s` is null")
            if side == "output" and position in manifest.late_outputs:
                continue
            address, is_missing = c.get(given, position), Value("true", "i1")
            for size in self._sizes_of(manifest, side, position):
                is_missing = op("and", is_missing, op("icmp ne", c.size(frame, size), 0))
            is_missing = op("and", is_missing, op("icmp eq", address, 0))
            is_askew = op("icmp ne", op("urem", address, numpy_dtype(spec.dtype).itemsize), 0)
            message = f"{side} {spec.name!r} is null, or not aligned for {spec.dtype}"
            c.refuse(context, op("or", is_missing, is_askew), Status.BAD_ARGUMENT, message)
            c.set(frame, first + position, address)


def _processors(c: _Code) -> Value:
    allowed, count = c.w.stack("i64", _CPU_SET_WORDS), c.variable(integer(0))
    status = c.library(
        "sched_getaffinity", "i32", integer(0, "i32"), integer(8 * _CPU_SET_WORDS), allowed
    )
    with (
        c.w.when(c.op("icmp eq", status, 0)),
        c.w.loop(integer(0), integer(_CPU_SET_WORDS)) as word,
    ):
        c.increase(count, c.w.intrinsic("ctpop", c.get(allowed, word)))
    return c.w.intrinsic("smax", c.get(count), integer(1))


def _unmap(c: _Code, context: Value) -> None:
    with c.w.when(c.op("icmp ne", c.get(context, State.REGION_BYTES), 0)):
        c.library(
            "munmap", "i32", c.get(context, State.REGION, "ptr"), c.get(context, State.REGION_BYTES)
        )
        c.set(context, State.REGION_BYTES, integer(0))


def _make_room(c: _Code, context: Value, arena_bytes: Value, scratch_bytes: Value) -> None:
    """On huge pages, where the system has them."""
    w, op, frame = c.w, c.op, c.at(context, State.FRAME)
    stride = w.select(
        op("icmp eq", scratch_bytes, 0), integer(0), op("add", scratch_bytes, SCRATCH_GAP)
    )
    threads = c.get(c.get(context, State.POOL, "ptr"), PoolState.THREADS)
    used = op("add", arena_bytes, op("mul", stride, threads))
    needed, message = (
        op("add", used, 2 * system.HUGE_PAGE),
        "cannot allocate the memory for these sizes",
    )
    is_absurd = op("icmp ugt", op("or", arena_bytes, scratch_bytes), 1 << 50)
    c.refuse(context, is_absurd, Status.NO_MEMORY, message)
    with w.when(op("icmp ugt", needed, c.get(context, State.REGION_BYTES))):
        _unmap(c, context)
        flags = (integer(flag, "i32") for flag in (_READ_AND_WRITE, _PRIVATE_MEMORY, -1))
        region = c.library("mmap", "ptr", _NULL, needed, *flags, integer(0))
        start = w.convert("ptrtoint", region, "i64")
        c.refuse(context, op("icmp eq", start, -1), Status.NO_MEMORY, message)
        with w.when(op("icmp uge", used, system.HUGE_PAGE // 2)):
            c.library("madvise", "i32", region, needed, integer(_ADVISE_HUGE_PAGES, "i32"))
        c.set(context, State.REGION, region)
        c.set(context, State.REGION_BYTES, needed)
        c.set(
            frame, Frame.ARENA, op("and", op("add", start, system.HUGE_PAGE - 1), -system.HUGE_PAGE)
        )
    c.set(frame, Frame.SCRATCH, op("add", c.get(frame, Frame.ARENA), arena_bytes))
    c.set(frame, Frame.SCRATCH_BYTES, stride)


def _report_faults(c: _Code, context: Value, manifest: Manifest) -> None:
    w, op, frame = c.w, c.op, c.at(context, State.FRAME)
    fault = c.get(frame, Frame.FAULT_STEP)
    message = "cannot allocate the memory that sizes in the data call for"
    c.refuse(context, op("icmp eq", fault, OUT_OF_MEMORY), Status.NO_MEMORY, message)
    for number, failure in enumerate(manifest.failures, 1):
        c.refuse(context, op("icmp eq", fault, -number), Status.BAD_DATA, failure)
    with w.when(op("icmp ne", fault, 0)):
        forms = [
            index_fault(step, "%ld", "%ld", lambda x: x.replace("%", "%%"))
            for step in manifest.steps
        ]
        form = c.get(c.array("ptr", list(map(c.text, forms))), op("sub", fault, 1), "ptr")
        index, extent = (c.get(frame, word) for word in (Frame.FAULT_INDEX, Frame.FAULT_EXTENT))
        text = c.at(context, State.MESSAGE)
        w.module.declarations["snprintf"] = "declare i32 @snprintf(ptr, i64, ptr, ...)"
        arguments = f"{text}, i64 {_MESSAGE_BYTES}, {form}, {index}, {extent}"
        w.effect(f"call i32 (ptr, i64, ptr, ...) @snprintf({arguments})")
        c.refuse(context, Value("true", "i1"), Status.BAD_DATA, text)
