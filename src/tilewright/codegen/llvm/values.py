"""Indices, loads, stores and expressions in LLVM. Inside a vector loop they become vectors."""

import functools

from tilewright import arith
from tilewright.arith import Index, Opaque, Var
from tilewright.arith.expr import Atom, Binary, terms_of
from tilewright.codegen import maths
from tilewright.codegen.llvm import arm, x86
from tilewright.codegen.llvm import primitives as llvm
from tilewright.codegen.llvm.writer import FunctionWriter, Value, integer, suffix, type_of, vector
from tilewright.loop import expr as ex
from tilewright.loop import narrow, primitives
from tilewright.loop.expr import Apply, Buffer, Checked, Const, Expr, IndexValue, Load, NonNegative
from tilewright.target import InstructionSet
from tilewright.traversal import post_order

_WIDEST_VECTOR_BYTES = 512
_ZMM = 16, 64, "float32"


class ValueWriter:
    """`mask` says which lanes of the current vector loop are live; None means all."""

    def __init__(self, w: FunctionWriter, isa: InstructionSet, written: set[Buffer]) -> None:
        self.w, self.isa, self._written = w, isa, written
        self.names: dict[Atom | Buffer, Value] = {}
        self.lane: Var | None = None
        self.width = 1
        self.mask: Value | None = None
        self.fault: tuple[Value, Value] | None = None
        self.has_dot_products = False
        self._done: dict[Expr, Value] = {}

    def new_statement(self) -> None:
        """Forgets loaded values, since the last statement may have changed memory."""
        self._done = {}

    def index(self, index: Index) -> Value:
        terms, number = self._terms(index)
        total = terms[0] if terms else integer(number)
        for term in terms[1:]:
            total = self.w.binary("add", total, term)
        return self.w.binary("add", total, number) if terms and number else total

    def _terms(self, index: Index) -> tuple[list[Value], int]:
        """The terms that vary, outermost first so that partial sums leave loops, and the rest."""
        terms, number = [], 0
        for atoms, factor in terms_of(index).items():
            if not atoms:
                number = factor
                continue
            first, *others = sorted(map(self._atom, atoms), key=lambda value: value.depth)
            term = first if factor == 1 else self.w.binary("mul", first, factor)
            for other in others:
                term = self.w.binary("mul", term, other)
            terms.append(term)
        return sorted(terms, key=lambda value: (value.lanes, value.depth)), number

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Opaque):
            return self.value(atom.payload)
        if not isinstance(atom, Binary):
            return self.names[atom]
        w, left, right = self.w, self.index(atom.left), self.index(atom.right)
        if atom.op in ("min", "max"):
            return w.intrinsic("s" + atom.op, *w.matched(left, right))
        if not isinstance(atom.right, int):
            # It may be computed before a loop that an empty tensor would skip.
            right = w.intrinsic("smax", *w.matched(right, integer(1)))
        elif atom.right > 0 and atom.right.bit_count() == 1:
            if atom.op == "//":
                return w.binary("ashr", left, atom.right.bit_length() - 1)
            return w.binary("and", left, atom.right - 1)
        low, high = arith.bounds(atom.left)
        if low >= 0:
            op = "udiv" if atom.op == "//" else "urem"
            if max(high, arith.bounds(atom.right)[1]) >= 2**31:
                return w.binary(op, left, right)
            short = w.binary(op, w.convert("trunc", left, "i32"), w.convert("trunc", right, "i32"))
            return w.convert("zext", short, "i64")
        rest = w.binary("srem", left, right)
        borrow = w.binary("ashr", rest, 63)
        if atom.op == "//":
            return w.binary("add", w.binary("sdiv", left, right), borrow)
        return w.binary("add", rest, w.binary("and", borrow, right))

    def value(self, root: Expr) -> Value:
        done = self._done
        if root not in done:
            for node in post_order([root], self._missing_operands):
                if node not in done:
                    done[node] = self._node(node)
        return done[root]

    def _missing_operands(self, node: Expr) -> list[Expr]:
        if self._is_one_load(node):
            return []
        return [x for x in node.operands if x not in self._done and x is not ex.TRUE]

    def _is_one_load(self, node: Expr) -> bool:
        """Whether it is a word whose bytes, and whose lanes, lie side by side in memory."""
        if not isinstance(node, Apply) or node.op != "word":
            return False
        parts = [x for x in node.operands if isinstance(x, Load) and x.guard is ex.TRUE]
        if len(parts) < len(node.operands) or len({x.buffer for x in parts}) > 1:
            return False
        is_run = all(x.offset - parts[0].offset == k for k, x in enumerate(parts))
        return is_run and self._lane_step(parts[0].offset)[1] in (0, len(parts))

    def _load_word(self, node: Apply) -> Value:
        w, first, count = self.w, node.operands[0], len(node.operands)
        assert isinstance(first, Load)
        start, step = self._lane_step(first.offset)
        lanes, pointer = self.width if step else 1, self.address(first.buffer, start)
        zeros = Value("zeroinitializer", f"i{8 * count}", lanes)
        text = f"load {zeros.type}, {pointer}, align 1"
        if step and self.mask:
            name = f"llvm.masked.load.{suffix(zeros)}.p0"
            text = w.call_text(name, zeros.type, pointer, self.mask, zeros)
        words = w.in_place(text, zeros.element, lanes, first.buffer not in self._written)
        if count == 4:
            return words
        extend = "sext" if first.dtype == "int8" else "zext"
        return w.regrouped(
            w.convert(extend, w.regrouped(words, "i8", 2 * lanes), "i16"), "i32", lanes
        )

    def _node(self, node: Expr) -> Value:
        if isinstance(node, Apply):
            if self._is_one_load(node):
                return self._load_word(node)
            return self._apply(node, [self.value(operand) for operand in node.operands])
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Const):
            return llvm.constant(node)
        if isinstance(node, IndexValue):
            return self.index(node.index)
        if isinstance(node, NonNegative):
            return self._nonnegative(node.index)
        assert isinstance(node, Checked)
        return self._checked(node)

    def _apply(self, node: Apply, args: list[Value]) -> Value:
        w = self.w
        self.has_dot_products |= node.op in primitives.DOTS
        write = x86.write_instruction if self.isa.machine == "x86_64" else arm.write_instruction
        if instruction := write(w, self.isa, node, args):
            return instruction
        if node.op == "exp2" and (args[0].lanes, self.isa.vector_bytes, node.dtype) == _ZMM:
            return self.value(maths.exp2_by_parts(*node.operands))
        if node.op in primitives.DOTS:
            return self.value(maths.dot(node.op, *node.operands))
        if node.op == "word":
            return self.value(maths.word(*node.operands))
        if node.op in maths.INLINE and node.operands[0].dtype == "float32":
            return self.value(maths.INLINE[node.op](*node.operands))
        if node.op == "cast" and self._lacks_conversion(node.operands[0].dtype):
            return self.value(narrow.widen(node.operands[0]))
        if node.op == "cast" and self._lacks_conversion(node.dtype):
            return self.value(narrow.narrow(node.operands[0], node.dtype))
        return llvm.write_primitive(w, node, args)

    def _lacks_conversion(self, dtype: str) -> bool:
        if dtype == "float16":
            return self.isa.machine == "x86_64" and "F16C" not in self.isa.features
        return dtype in primitives.WIDE

    def _lane_step(self, index: Index) -> tuple[Index, Index | None]:
        """`index` in lane 0, and its step from lane to lane if that is even."""
        lane = self.lane
        if index is lane:
            return 0, 1
        if lane is None or not arith.depends_on(index, lane):
            return index, 0
        if any(isinstance(leaf, Opaque) and lane in leaf.leaves for leaf in arith.leaves(index)):
            return index, None
        step = arith.coefficient(index, lane)
        return (index, None) if step is None else (index - step * lane, step)

    def _nonnegative(self, index: Index) -> Value:
        w, (first, step) = self.w, self._lane_step(index)
        if step not in (1, -1):
            return w.binary("icmp sge", self.index(index), 0)
        steps = [arith.estimate(step) * lane for lane in range(self.width)]
        if isinstance(first, int):
            return vector(["true" if first + moved >= 0 else "false" for moved in steps], "i1")
        near = w.intrinsic("smin", self.index(first), integer(self.width))
        near = w.convert("trunc", w.intrinsic("smax", near, integer(-self.width)), "i32")
        return w.binary("icmp sge", near, vector([-moved for moved in steps], "i32"))

    def _live(self, guard: Expr) -> Value | None:
        if guard is ex.TRUE:
            return self.mask
        allowed = self.value(guard)
        return allowed if self.mask is None else self.w.binary("and", self.mask, allowed)

    def _checked(self, node: Checked) -> Value:
        w, given, extent = self.w, self.value(node.value), self.index(node.extent)
        wrapped = w.select(w.binary("icmp slt", given, 0), w.binary("add", given, extent), given)
        wrapped = wrapped if node.wraps else given
        is_bad = w.binary("icmp uge", wrapped, extent)
        live = self._live(node.guard)
        is_fault = is_bad if live is None else w.binary("and", is_bad, live)
        assert self.fault is not None
        record, step = self.fault
        with w.when(w.any_lane(is_fault)):
            is_first = w.binary("icmp eq", w.in_place(f"load i64, {record}", "i64"), 0)
            with w.when(is_first):
                culprit = w.select(is_fault, given, integer(-(2**63)))
                if culprit.lanes > 1:
                    name = f"llvm.vector.reduce.smax.{suffix(culprit)}"
                    culprit = w.in_place(w.call_text(name, "i64", culprit), "i64")
                for position, word in enumerate((step, culprit, extent)):
                    w.effect(f"store {word}, {w.advance(record, 'i64', position)}")
        return w.select(is_bad, integer(0), wrapped)

    def address(self, buffer: Buffer, offset: Index) -> Value:
        terms, number = self._terms(offset)
        pointer, element = self.names[buffer], llvm.stored_type(buffer.dtype)
        for term in terms:
            pointer = self.w.advance(pointer, element, term)
        if pointer.lanes > 1 and number:
            return self.w.advance(pointer, element, self.w.splat(integer(number), pointer.lanes))
        return self.w.advance(pointer, element, number)

    def _load(self, node: Load) -> Value:
        w, buffer = self.w, node.buffer
        element, align = llvm.stored_type(buffer.dtype), primitives.itemsize(buffer.dtype)
        first, step = self._lane_step(node.offset)
        reusable = buffer not in self._written

        def read(pointer: Value, lanes: int) -> Value:
            text = f"load {type_of(element, lanes)}, {pointer}, align {align}"
            return w.in_place(text, element, lanes, reusable)

        is_near = step is None or (step in (-1, 2) and buffer.scope != "register")
        if is_near and (shuffled := self._load_by_shuffle(node)):
            return shuffled
        live = self._live(node.guard)
        if step == 0 and self.lane not in node.guard.leaves:
            # Masked code runs only if some lane is live, so one address for all lanes is safe.
            live = None if node.guard is ex.TRUE else self.value(node.guard)
        elif node.guard is ex.TRUE and _is_register_slot(buffer, first, step):
            live = None
        if step in (0, 1) and (step == 0 or live is None or live.lanes == 1):
            pointer = self.address(buffer, first)
            if live is not None:
                pointer = w.select(w.any_lane(live), pointer, self._zeros())
            result = read(pointer, self.width if step else 1)
            if live is not None and live.lanes > 1:
                result = w.select(live, result, Value("zeroinitializer", element))
        elif step == 2 and live is None and _is_register_slot(buffer, first, 1):
            # Whole vectors can stay in registers, where one shuffle takes every other lane.
            starts = (first - first % 2 + part * self.width for part in range(2))
            low, high = (read(self.address(buffer, start), self.width) for start in starts)
            result = w.shuffle(low, high, [first % 2 + 2 * lane for lane in range(self.width)])
        elif step is not None and live is None:
            pointers = [self.address(buffer, first + step * lane) for lane in range(self.width)]
            result = llvm.from_lanes(w, [read(pointer, 1) for pointer in pointers])
        else:
            zeros = Value("zeroinitializer", element, self.width)
            pointer = self.address(buffer, first if step == 1 else node.offset)
            name = (
                f"llvm.masked.{'load' if step == 1 else 'gather'}.{suffix(zeros)}.{suffix(pointer)}"
            )
            mask = w.splat(live or Value("true", "i1"), self.width)
            text = w.call_text(name, zeros.type, pointer, mask, zeros)
            result = w.in_place(text, element, self.width, reusable)
        return w.binary("icmp ne", result, 0) if buffer.dtype == "bool" else result

    def _load_by_shuffle(self, node: Load) -> Value | None:
        """Lanes that pick from one or two vectors on the last axis need no gather."""
        lane, (*outer, last) = self.lane, node.indices
        if lane is None or lane.extent != self.width or lane in node.guard.leaves:
            return None
        if any(arith.depends_on(index, lane) for index in outer) or node.operands[1:]:
            return None
        start = arith.substitute(last, {lane: 0})
        steps = [step for step in _in_each_lane(last - start, lane) if isinstance(step, int)]
        if len(steps) < self.width:
            return None
        # Aligned vectors serve the most loads.
        firsts = [min(steps) - (terms_of(start).get((), 0) + min(steps)) % self.width]
        if max(steps) >= firsts[0] + self.width:
            firsts = [min(steps), *sorted(x for x in steps if x >= min(steps) + self.width)[:1]]
        if max(steps) >= firsts[-1] + self.width:
            return None
        mask, self.mask = self.mask, None
        vectors = []
        for first in firsts:
            at = start + first + lane.index
            guard = node.guard & ex.within(at, node.buffer.shape[-1])
            vectors.append(self.value(ex.load(node.buffer, (*outer, at), guard)))
        self.mask = mask
        picks = [
            x - firsts[0] if x < firsts[0] + self.width else x - firsts[-1] + self.width
            for x in steps
        ]
        # A load that lies wholly outside the buffer is a scalar zero.
        low, high = (self.w.splat(x, self.width) for x in (vectors[0], vectors[-1]))
        return self.w.shuffle(low, high, picks)

    def _zeros(self) -> Value:
        """What a load reads when its guard is false, so that it needs no branch."""
        kind = f"[{_WIDEST_VECTOR_BYTES} x i8]"
        self.w.module.declarations["zeros"] = (
            f"@zeros = private constant {kind} zeroinitializer, align 64"
        )
        return Value("@zeros", "ptr")

    def store(self, buffer: Buffer, offset: Index, value: Value) -> None:
        w, mask, align = self.w, self.mask, primitives.itemsize(buffer.dtype)
        first, step = self._lane_step(offset)
        assert step != 0 or value.lanes == 1, f"every lane stores to one element of {buffer.name}"
        if buffer.dtype == "bool":
            value = w.convert("zext", value, "i8")
        value = value if step == 0 else w.splat(value, self.width)
        pointer = self.address(buffer, first if step == 1 else offset)
        if mask is not None and _is_register_slot(buffer, first, step):
            old = w.in_place(
                f"load {value.type}, {pointer}, align {align}", value.element, value.lanes
            )
            value, mask = w.select(mask, value, old), None
        if step == 0 or (step == 1 and mask is None):
            w.effect(f"store {value}, {pointer}, align {align}")
        else:
            kind = "store" if step == 1 else "scatter"
            if mask and step == 1 and value.element[0] == "i" and self.isa.vector_bytes == 64:
                # If LLVM sees that one lane is live, it stores that lane before narrowing it, and
                # so overwrites the neighbours. A condition that it cannot see through stops that.
                is_called = w.binary("icmp ne", w.parameters[0], Value("null", "ptr"))
                mask = w.binary("and", mask, is_called)
            name = f"llvm.masked.{kind}.{suffix(value)}.{suffix(pointer)}"
            w.call(name, value, pointer, w.splat(mask or Value("true", "i1"), self.width))


@functools.lru_cache(maxsize=64)
def _in_each_lane(index: Index, lane: Var) -> list[Index]:
    return [arith.substitute(index, {lane: k}) for k in range(arith.estimate(lane.extent))]


def _is_register_slot(buffer: Buffer, first: Index, step: Index | None) -> bool:
    """Such a vector needs no masked access, which would force it out of the registers."""
    return buffer.scope == "register" and step == 1 and isinstance(first, int) and first >= 0
