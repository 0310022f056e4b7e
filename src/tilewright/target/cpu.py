"""The table of instruction sets, and how options choose among them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.runtime import system
from tilewright.target.cores import Core, core_named, host_cpu


@dataclass(frozen=True)
class InstructionSet:
    """`features` are what a processor must report, in the names of `system.cpu_features`.

    `dot_products` is one more, which only the code that uses it asks for.
    """

    name: str
    machine: str
    llvm_cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    typical_l2: int
    has_fma: bool = True
    cpu_names: tuple[str, ...] = ()
    dot_products: str = ""

    @property
    def triple(self) -> str:
        return f"{self.machine}-unknown-linux-gnu"

    @property
    def has_vnni(self) -> bool:
        return self.dot_products.endswith("VNNI")

    @property
    def runs_here(self) -> bool:
        return self.machine == system.machine() and set(self.features) <= system.cpu_features()


_SSE4 = ("SSE42", "POPCNT")
_AVX2 = (*_SSE4, "AVX2", "FMA3", "F16C")
_AVX512 = (*_AVX2, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")
# Each instruction set's extension for dot products of integers, and the cores that have it.
_DOT_PRODUCTS = {
    "avx512": ("AVX512VNNI", "(cascade|cooper|ice|tiger)lake.*|.*rapids|znver[45]"),
    "avx2": ("AVXVNNI", "alderlake|raptorlake"),
    "neon": ("ASIMDDP", r"neoverse-.*|cortex-(a55|a7[5-8].*|a[57]\d\d|x.*)|apple-m.*|ampere.*"),
}

# Best first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet(
            *("avx512", "x86_64", "x86-64-v4", _AVX512, 64, 32, 1 << 20),
            cpu_names=(
                *(
                    "skylake-avx512",
                    "cascadelake",
                    "cooperlake",
                    "icelake-client",
                    "icelake-server",
                ),
                *(
                    "tigerlake",
                    "sapphirerapids",
                    "emeraldrapids",
                    "graniterapids",
                    "znver4",
                    "znver5",
                ),
            ),
        ),
        InstructionSet(
            *("avx2", "x86_64", "x86-64-v3", _AVX2, 32, 16, 1 << 19),
            cpu_names=(
                *("core-avx2", "haswell", "broadwell", "skylake", "alderlake", "raptorlake"),
                *("znver1", "znver2", "znver3"),
            ),
        ),
        InstructionSet(
            *("sse4", "x86_64", "x86-64-v2", _SSE4, 16, 16, 1 << 18),
            has_fma=False,
            cpu_names=("nehalem", "corei7", "westmere", "sandybridge", "ivybridge"),
        ),
        InstructionSet("neon", "aarch64", "generic", ("ASIMD",), 16, 32, 1 << 19),
    )
}


def parse_processor(kind: str, options: Mapping[str, str]) -> tuple[InstructionSet, Core]:
    """`kind` is the name of an instruction set, unless -mtriple and -mcpu are to choose one."""
    isa = INSTRUCTION_SETS.get(kind) or _choose(options.get("mtriple"), options.get("mcpu"))
    cpu: str | None = options.get("mcpu", "native")
    extension, cores = _DOT_PRODUCTS.get(isa.name, ("", ""))
    if cpu == "native":
        cpu = host_cpu() if isa.runs_here else None
        has_dots = kind not in INSTRUCTION_SETS and extension in system.cpu_features()
    else:
        has_dots = bool(re.fullmatch(cores, cpu or ""))
    return replace(isa, dot_products=extension) if has_dots else isa, core_named(cpu, isa.name)


def plainest(isa: InstructionSet) -> InstructionSet:
    """The one that every processor of its architecture runs."""
    return [other for other in INSTRUCTION_SETS.values() if other.machine == isa.machine][-1]


def _choose(triple: str | None, cpu: str | None) -> InstructionSet:
    if triple and "linux" not in triple:
        raise Error("only Linux is supported")
    machine = triple.partition("-")[0].replace("arm64", "aarch64") if triple else system.machine()
    for isa in INSTRUCTION_SETS.values():
        if cpu not in (None, "native") and cpu in isa.cpu_names and triple is None:
            return isa
        if isa.machine != machine:
            continue
        is_default = cpu in (None, "native") and (isa.runs_here or isa.name == "sse4")
        if is_default or machine == "aarch64" or cpu in (isa.llvm_cpu, *isa.cpu_names):
            return isa
    raise Error(f"no instruction set among {list(INSTRUCTION_SETS)} matches it")
