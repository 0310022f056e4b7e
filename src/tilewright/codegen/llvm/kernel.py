"""Turns a function of the loop IR into an LLVM module, with one entry point for each stage."""

from tilewright import arith
from tilewright.arith import Index, Symbol
from tilewright.codegen.llvm.primitives import stored_type
from tilewright.codegen.llvm.values import ValueWriter
from tilewright.codegen.llvm.writer import FunctionWriter, ModuleWriter, Value, integer, vector
from tilewright.codegen.stage import Stage, operands_of
from tilewright.errors import Error
from tilewright.loop.cost import body_cost
from tilewright.loop.expr import Buffer
from tilewright.loop.lower import lower
from tilewright.loop.stmt import (
    Allocate,
    Body,
    For,
    Function,
    If,
    Prefetch,
    Stmt,
    Store,
    buffers_written,
)
from tilewright.target import InstructionSet

# Handing a thread less work than this costs more than it saves.
_LEAST_SHARED_INSTRUCTIONS = 2000
# A vector may reach past the end of a register buffer, with those lanes unused.
_REGISTER_SLACK = 64
_DOT_FEATURES = {
    "AVX512VNNI": "+avx512vnni,+fast-dpwssd",
    "AVXVNNI": "+avxvnni,+fast-dpwssd",
    "ASIMDDP": "+dotprod",
}


def write_kernel(function: Function, isa: InstructionSet) -> tuple[str, list[Stage]]:
    """The text holds no name from the model, so equal kernels have equal text.

    A stage is `entry(operands, begin, end, scratch, fault)`, which runs some of its tasks.
    """
    module, stages = ModuleWriter(), []
    for number, stmt in enumerate(lower(function).body):
        entry = f"stage{number}"
        with module.function(entry, ["ptr", "i64", "i64", "ptr", "ptr"]) as w:
            stages.append(_StageWriter(w, isa, stmt).write(entry))
    uses_dots = any(stage.features for stage in stages)
    features = [_DOT_FEATURES[isa.dot_products]] if uses_dots else []
    # LLVM's generic Arm core runs in order, so it would hoist loads until the sums spill.
    features += ["+disable-latency-sched-heuristic"] * (isa.machine == "aarch64")
    return module.text(",".join(features)), stages


class _StageWriter:
    def __init__(self, w: FunctionWriter, isa: InstructionSet, stmt: Stmt) -> None:
        self.w, self.stmt = w, stmt
        written = buffers_written((stmt,))
        self.values = ValueWriter(w, isa, written)
        self.scratch_bytes: Index = 0

    def write(self, entry: str) -> Stage:
        w, values, stmt = self.w, self.values, self.stmt
        operands, begin, end, _, fault = w.parameters
        buffers, sizes = operands_of((stmt,))
        values.fault = fault, w.in_place(f"load i64, {operands}", "i64")
        named: list[Buffer | Symbol] = [*buffers, *sizes]
        for position, operand in enumerate(named, 1):
            element = "ptr" if isinstance(operand, Buffer) else "i64"
            slot = w.advance(operands, "i64", position)
            values.names[operand] = w.in_place(f"load {element}, {slot}", element)
        tasks: Index = 1
        grain = 1
        if isinstance(stmt, For) and stmt.kind == "parallel":
            tasks = stmt.var.extent
            grain = -(-_LEAST_SHARED_INSTRUCTIONS // max(body_cost(stmt.body), 1))
            with w.loop(begin, end) as values.names[stmt.var]:
                self._body(stmt.body)
        else:
            self._body((stmt,))
        dots = values.isa.dot_products
        features = (dots,) if dots and values.has_dot_products else ()
        return Stage(
            entry, tuple(buffers), tuple(sizes), tasks, grain, self.scratch_bytes, features
        )

    def _body(self, body: Body) -> None:
        w, values = self.w, self.values
        for stmt in body:
            values.new_statement()
            match stmt:
                case Store():
                    values.store(
                        stmt.buffer, stmt.buffer.offset(stmt.indices), values.value(stmt.value)
                    )
                case For(kind="vectorized"):
                    self._vector_loop(stmt)
                case For():
                    with w.loop(integer(0), values.index(stmt.var.extent)) as values.names[
                        stmt.var
                    ]:
                        self._body(stmt.body)
                case If():
                    self._branch(stmt)
                case Allocate():
                    values.names[stmt.buffer] = self._allocate(stmt.buffer)
                case Prefetch():
                    to_read, second_level, data = (integer(flag, "i32") for flag in (0, 2, 1))
                    address = values.address(stmt.buffer, stmt.offset)
                    w.call("llvm.prefetch.p0", address, to_read, second_level, data)
                case _:
                    raise Error("the schedule has a template for GPUs, and the target is a CPU")

    def _allocate(self, buffer: Buffer) -> Value:
        if buffer.scope == "register":
            return self.w.stack(
                stored_type(buffer.dtype), arith.estimate(buffer.size) + _REGISTER_SLACK
            )
        start = self.values.index(self.scratch_bytes)
        self.scratch_bytes += arith.ceildiv(buffer.nbytes, 64) * 64
        return self.w.advance(self.w.parameters[3], "i8", start)

    def _vector_loop(self, loop: For) -> None:
        values, count = self.values, arith.estimate(loop.var.extent)
        assert values.lane is None, "vector loops do not nest"
        width = 1 << (count - 1).bit_length()
        values.lane, values.width = loop.var, width
        # Spare lanes repeat the last one, so that index arithmetic stays within its proven bounds.
        values.names[loop.var] = vector([min(lane, count - 1) for lane in range(width)], "i64")
        if count < width:
            values.mask = vector(["true"] * count + ["false"] * (width - count), "i1")
        self._body(loop.body)
        values.lane, values.width, values.mask = None, 1, None

    def _branch(self, stmt: If) -> None:
        w, values = self.w, self.values
        condition = values.value(stmt.condition)
        if condition.lanes == 1:
            w.either(condition, lambda: self._body(stmt.body), lambda: self._body(stmt.otherwise))
            return
        outer = values.mask
        for lanes, body in (
            (condition, stmt.body),
            (w.binary("xor", condition, -1), stmt.otherwise),
        ):
            if body:
                values.mask = lanes if outer is None else w.binary("and", outer, lanes)
                # Scalar loads in the body are only safe if some lane wants them.
                with w.when(w.any_lane(values.mask)):
                    self._body(body)
        values.mask = outer
