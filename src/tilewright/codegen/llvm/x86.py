"""Primitives for which LLVM would not find the best x86 instructions by itself."""

from tilewright.codegen.llvm.writer import FunctionWriter, Value, integer, suffix
from tilewright.loop.expr import Apply, Load
from tilewright.target import InstructionSet

_ALL_LANES_AS_USUAL = integer(-1, "i16"), integer(4, "i32")  # a mask and a rounding mode
_PAIR_PRODUCTS = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}


def write_instruction(
    w: FunctionWriter, isa: InstructionSet, node: Apply, args: list[Value]
) -> Value | None:
    op, lanes = node.op, max(arg.lanes for arg in args)
    if 4 * lanes > isa.vector_bytes:
        return None
    if op == "scale2" and lanes == 16:
        x, power = w.matched(*args)
        return _call(w, "avx512.mask.scalef.ps.512", x, x, power, x, *_ALL_LANES_AS_USUAL)
    if op == "fraction" and lanes == 16:
        x, above_floor = args[0], integer(9, "i32")
        return _call(w, "avx512.mask.reduce.ps.512", x, x, above_floor, x, *_ALL_LANES_AS_USUAL)
    if op == "fma" and [type(x) for x in node.operands] == [Apply, Apply, Load]:
        # LLVM overwrites the operand made last. If that is not the sum, each turn copies it back.
        x, y, total = w.matched(*args)
        fence = w.call_text(f"llvm.arithmetic.fence.{suffix(total)}", total.type, total)
        return w.intrinsic("fmuladd", x, y, w.in_place(fence, total.element, lanes))
    if op == "dot2" and lanes in _PAIR_PRODUCTS:
        *words, total = w.matched(*args)
        halves = [w.regrouped(word, "i16", 2 * lanes) for word in words]
        # With VNNI, LLVM makes one instruction of the two.
        return w.binary("add", total, _call(w, _PAIR_PRODUCTS[lanes], total, *halves))
    if op == "dot4" and isa.has_vnni and lanes >= 4:
        *words, total = w.matched(*args)
        quarters = [w.regrouped(word, "i8", 4 * lanes) for word in words]
        return _call(w, f"avx512.vpdpbusd.{32 * lanes}", total, total, *quarters)
    if op == "to_byte" and lanes == 16:
        x, zero = args[0], Value("zeroinitializer", "float", lanes)
        positive = w.select(w.binary("fcmp ogt", x, zero), x, zero)
        whole = Value("zeroinitializer", "i32", lanes)
        # What is too large for 32 bits comes out as their greatest value.
        whole = _call(w, "avx512.mask.cvtps2udq.512", whole, positive, whole, *_ALL_LANES_AS_USUAL)
        return w.convert("trunc", w.intrinsic("umin", *w.matched(whole, integer(255, "i32"))), "i8")
    return None


def _call(w: FunctionWriter, name: str, like: Value, *args: Value) -> Value:
    text = w.call_text(f"llvm.x86.{name}", like.type, *args)
    return w.pure(text, like.element, like.lanes, *args)
