"""What the cost model knows about kinds of processor core. It never decides where code can run."""

from dataclasses import dataclass

from tilewright.runtime import system


@dataclass(frozen=True)
class Pairing:
    """How a core runs products whose terms are paired, which trades multiplies for additions."""

    gain: float
    most_vectors: int  # across a register tile


@dataclass(frozen=True)
class Core:
    """A core with a `pairing` has adders that work while its multipliers are busy."""

    fmas_per_cycle: int = 2
    pairing: Pairing | None = None


# By LLVM's name and the instruction set. On Zen 4 a broadcast is free only as a memory operand,
# which serves a single vector; AVX2 has no such operands.
_CORES = {
    ("znver4", "avx512"): Core(1, Pairing(1.48, 1)),
    ("znver5", "avx512"): Core(2, Pairing(1.35, 4)),
}


def core_named(cpu: str | None, isa: str) -> Core:
    return _CORES.get((cpu or "", isa), Core())


def host_cpu() -> str | None:
    """LLVM's name for this machine's cores, as far as the table tells them apart."""
    vendor, family = system.cpu_family()
    if vendor != "AuthenticAMD" or family < 25:
        return None
    return "znver5" if family > 25 else "znver4"
