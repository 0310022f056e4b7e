"""Primitives that x86 has an instruction for, which LLVM would not find by itself."""

from tilewright.codegen.llvm.writer import FunctionWriter, Value, integer
from tilewright.target import InstructionSet

_PAIR_PRODUCTS = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}


def write_instruction(
    w: FunctionWriter, isa: InstructionSet, op: str, args: list[Value]
) -> Value | None:
    lanes = max(arg.lanes for arg in args)
    if isa.machine != "x86_64" or 4 * lanes > isa.vector_bytes:
        return None
    if op == "scale2" and lanes == 16:
        x, power = w.matched(*args)
        all_lanes, usual_rounding = integer(-1, "i16"), integer(4, "i32")
        return _call(w, "avx512.mask.scalef.ps.512", x, x, power, x, all_lanes, usual_rounding)
    if op == "dot2" and lanes in _PAIR_PRODUCTS:
        *words, total = w.matched(*args)
        halves = [
            w.pure(f"bitcast {word} to <{2 * lanes} x i16>", "i16", 2 * lanes, word)
            for word in words
        ]
        # With VNNI, LLVM makes one instruction of the two.
        return w.binary("add", total, _call(w, _PAIR_PRODUCTS[lanes], total, *halves))
    return None


def _call(w: FunctionWriter, name: str, like: Value, *args: Value) -> Value:
    text = w.call_text(f"llvm.x86.{name}", like.type, *args)
    return w.pure(text, like.element, like.lanes, *args)
