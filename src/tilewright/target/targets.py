"""Targets, and the strings that name them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.runtime import system
from tilewright.runtime.devices import CPU, Device
from tilewright.target.cores import Core, Pairing
from tilewright.target.cpu import INSTRUCTION_SETS, InstructionSet, parse_processor
from tilewright.target.gpu import GPU_OPTIONS, GPUS, Gpu, parse_gpu

PRECISIONS = ("float32", "fast")
# Each other engine, and the kind of target that takes what it cannot.
ENGINES = {"tensorrt": "cuda", "onnxruntime": "cpu"}

_CARDS = {
    **{"geforce-rtx-2080": (75, 46), "nvidia-t4": (75, 40), "nvidia-v100": (70, 80)},
    **{"geforce-rtx-3060": (86, 28), "geforce-rtx-3070": (86, 46), "geforce-rtx-3080": (86, 68)},
    **{"geforce-rtx-3090": (86, 82), "geforce-rtx-4090": (89, 128)},
    **{"nvidia-a100": (80, 108), "nvidia-h100": (90, 132)},
}
_LIMITS = "-max_shared_memory_per_block=49152 -max_threads_per_block=1024"
_LIMITS += " -registers_per_block=65536 -thread_warp_size=32"
TAGS = {
    f"nvidia/{card}": f"cuda -arch=sm_{capability} {_LIMITS} -processors={processors}"
    for card, (capability, processors) in _CARDS.items()
}
_ALIASES = {isa.llvm_cpu: name for name, isa in INSTRUCTION_SETS.items() if isa.machine == "x86_64"}
_ALIASES["aarch64"] = "neon"
TAGS["raspberry-pi/4b-aarch64"] = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -num-cores=4"
TAGS["aws/cpu/c5.9xlarge"] = "llvm -mcpu=skylake-avx512 -num-cores=18"


@dataclass(frozen=True)
class Target:
    """Work is cut to suit `threads`, but the code runs on any number.

    With a `gpu`, the kernels run there, and the rest describes its host. An `engine` gets the parts
    of a graph that it can run.
    """

    isa: InstructionSet
    threads: int
    l2_bytes: int
    core: Core
    precision: str
    gpu: Gpu | None = None
    engine: str = ""
    # The maker and family of the processor that it was made on, if that runs it.
    hardware: str = "-0"

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "Target":
        """The inverse of `asdict`, even by way of JSON."""
        isa: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in fields["isa"].items()}
        pairing = fields["core"]["pairing"] and Pairing(**fields["core"]["pairing"])
        core = Core(**{**fields["core"], "pairing": pairing})
        parts = {"isa": InstructionSet(**isa), "core": core}
        return Target(**{**fields, **parts, "gpu": fields["gpu"] and Gpu(**fields["gpu"])})

    @property
    def runs_here(self) -> bool:
        has_dots = self.isa.dot_products in ("", *system.cpu_features())
        return self.device.exist if self.gpu else self.isa.runs_here and has_dots

    def lanes(self, itemsize: int = 4) -> int:
        return self.isa.vector_bytes // itemsize

    @property
    def device(self) -> Device:
        return self.gpu.device if self.gpu else CPU

    @property
    def text(self) -> str:
        """A string that names it, but for the threads and the precision."""
        if not (gpu := self.gpu):
            return self.engine or self.isa.name
        flags = [f"-arch={gpu.name}"] * bool(gpu.capability) + [f"-processors={gpu.processors}"]
        flags.append(f"-max_threads_per_block={gpu.most_threads}")
        flags.append(f"-max_shared_memory_per_block={gpu.most_shared_bytes}")
        return " ".join([self.engine or gpu.kind, *flags])


def parse_target(
    text: str = "cpu", threads: int | None = None, precision: str = "float32"
) -> Target:
    """Takes "cpu", an instruction set, a kind of GPU, an engine or a tag, and then any options."""
    if precision not in PRECISIONS:
        raise Error(f"precision must be {' or '.join(map(repr, PRECISIONS))}, not {precision!r}")
    name, *flags = TAGS.get(str(text), str(text)).split() or [""]
    name = _ALIASES.get(name, name)
    options = {flag.lstrip("-").partition("=")[0]: flag.partition("=")[2] for flag in flags}
    if name not in (names := ["cpu", "llvm", *INSTRUCTION_SETS, *_ALIASES, *GPUS, *ENGINES]):
        raise Error(f"unknown target {text!r}; use one of {list(TAGS) if '/' in name else names}")
    kind = ENGINES.get(name, name)
    try:
        known = ["mcpu", "mtriple", "num-cores", *(GPU_OPTIONS if kind in GPUS else ())]
        if unknown := options.keys() - known:
            raise Error(f"-{min(unknown)} is not one of -{', -'.join(known[:-1])} and -{known[-1]}")
        if threads is None and "num-cores" in options:
            if not options["num-cores"].isdecimal():
                raise Error("-num-cores needs a whole number")
            threads = int(options["num-cores"])
        isa, core = parse_processor(kind, options)
        gpu = parse_gpu(kind, options) if kind in GPUS else None
    except Error as error:
        raise Error(f"target {text!r}: {error}") from None
    l2_bytes = (system.l2_cache_bytes() if isa.runs_here else None) or isa.typical_l2
    hardware = "{}-{}".format(*system.cpu_family()) if isa.runs_here else Target.hardware
    engine = name if name in ENGINES else ""
    return Target(
        isa, system.thread_count(threads), l2_bytes, core, precision, gpu, engine, hardware
    )


def parse_variants(texts: str | Sequence[str], threads: int | None, precision: str) -> list[Target]:
    """From one target, or from several in a list or with commas between them."""
    listed = texts if isinstance(texts, list | tuple) else str(texts).split(",")
    targets = list(dict.fromkeys(parse_target(str(x).strip(), threads, precision) for x in listed))
    if not targets or (targets[1:] and any(x.gpu or x.engine for x in targets)):
        raise Error(f"give one target, or several that are all CPUs, not {texts!r}")
    return targets
