"""Primitives for which LLVM would not find the best AArch64 instructions by itself."""

from tilewright.codegen.llvm.writer import FunctionWriter, Value
from tilewright.loop.expr import Apply
from tilewright.target import InstructionSet


def write_instruction(
    w: FunctionWriter, isa: InstructionSet, node: Apply, args: list[Value]
) -> Value | None:
    if node.op == "signed_dot4" and isa.dot_products and max(x.lanes for x in args) == 4:
        left, right, total = w.matched(*args)
        operands = total, w.regrouped(right, "i8", 16), w.regrouped(left, "i8", 16)
        text = w.call_text("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, *operands)
        return w.pure(text, total.element, total.lanes, *operands)
    return None
