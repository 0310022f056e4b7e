"""Generates the test of whether a processor has the features that a variant needs."""

from collections.abc import Sequence
from functools import reduce

from tilewright.codegen.llvm.words import Words
from tilewright.codegen.llvm.writer import Value, integer

_EAX, _EBX, _ECX = range(3)
# The registers that the system must save between threads.
_YMM, _ZMM = 0x06, 0xE6
# CPUID's leaf, subleaf, register and bit, and those registers.
_X86 = {
    "SSE42": (1, 0, _ECX, 20, 0),
    "POPCNT": (1, 0, _ECX, 23, 0),
    "FMA3": (1, 0, _ECX, 12, _YMM),
    "F16C": (1, 0, _ECX, 29, _YMM),
    "AVX2": (7, 0, _EBX, 5, _YMM),
    "AVXVNNI": (7, 1, _EAX, 4, _YMM),
    "AVX512F": (7, 0, _EBX, 16, _ZMM),
    "AVX512DQ": (7, 0, _EBX, 17, _ZMM),
    "AVX512CD": (7, 0, _EBX, 28, _ZMM),
    "AVX512BW": (7, 0, _EBX, 30, _ZMM),
    "AVX512VL": (7, 0, _EBX, 31, _ZMM),
    "AVX512VNNI": (7, 0, _ECX, 11, _ZMM),
}
_HAS_XGETBV = 1, 0, _ECX, 27
_AT_HWCAP, _ARM = 16, {"ASIMD": 1, "ASIMDDP": 20}

# LLVM has no intrinsic for the first, and the second needs a feature of its own.
X86_HELPERS = {
    "cpuid": [
        *("push %rbx", "mov %rdx, %r8", "mov %edi, %eax", "mov %esi, %ecx", "cpuid"),
        *("mov %eax, (%r8)", "mov %ebx, 4(%r8)", "mov %ecx, 8(%r8)", "pop %rbx", "ret"),
    ],
    "saved_registers": ["xor %ecx, %ecx", "xgetbv", "ret"],
}


def has_features(c: Words, features: Sequence[str], prefix: str) -> Value:
    """`prefix` starts the names of the helpers."""
    w, op = c.w, c.op

    def has_bits(word: Value, bits: int) -> Value:
        return op("icmp eq", op("and", word, bits), bits)

    if c.machine == "aarch64":
        found = w.in_place(w.call_text("getauxval", "i64", integer(_AT_HWCAP)), "i64")
        return has_bits(found, sum(1 << _ARM[name] for name in features))
    results = w.stack("i32", 4)

    def ask(leaf: int, subleaf: int, register: int) -> Value:
        w.call(prefix + "cpuid", integer(leaf, "i32"), integer(subleaf, "i32"), results)
        return w.convert("zext", c.get(w.advance(results, "i32", register), 0, "i32"), "i64")

    last_leaf, saved = ask(0, 0, _EAX), c.variable(integer(0))
    with w.when(has_bits(ask(*_HAS_XGETBV[:3]), 1 << _HAS_XGETBV[3])):
        mask = w.in_place(w.call_text(prefix + "saved_registers", "i32"), "i32")
        c.set(saved, 0, w.convert("zext", mask, "i64"))
    tests = []
    for leaf, subleaf, register, bit, registers in map(_X86.__getitem__, features):
        tests += [op("icmp uge", last_leaf, leaf), has_bits(c.get(saved), registers)]
        tests.append(has_bits(ask(leaf, subleaf, register), 1 << bit))
    return reduce(lambda x, y: op("and", x, y), tests)
