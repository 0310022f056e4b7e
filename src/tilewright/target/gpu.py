"""What the compiler knows about GPUs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.runtime.devices import Device, device, driver_for


@dataclass(frozen=True)
class Gpu:
    """`capability` is CUDA's, such as 86 for sm_86. `processors` each run whole blocks."""

    kind: str
    capability: int
    processors: int
    most_threads: int
    most_shared_bytes: int

    @property
    def name(self) -> str:
        return f"sm_{self.capability}" if self.capability else self.kind

    @property
    def has_warps(self) -> bool:
        """OpenCL promises no instructions that span threads."""
        return self.kind == "cuda"

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a launch can start while the one before it runs."""
        return self.capability >= 90

    @property
    def device(self) -> Device:
        return device(self.kind)


# OpenCL's limits are those that its standard promises, or that every recent GPU has.
GPUS = {"cuda": Gpu("cuda", 80, 108, 1024, 48 << 10), "opencl": Gpu("opencl", 0, 32, 256, 32 << 10)}
# Every card from sm_80 gives a block this much, so a saved model runs on all later ones.
_MOST_SHARED_BYTES = 99 << 10
# Of a common card of each capability.
_PROCESSORS = {75: 40, 80: 108, 86: 46, 87: 16, 89: 128, 90: 132, 100: 148, 120: 170}
_LIMITS = {
    "processors": ("processors", 1),
    "max_threads_per_block": ("most_threads", 256),
    "max_num_threads": ("most_threads", 256),
    "max_shared_memory_per_block": ("most_shared_bytes", 16 << 10),
}
# No schedule depends on the last two.
GPU_OPTIONS = ("arch", *_LIMITS, "registers_per_block", "thread_warp_size")


def parse_gpu(kind: str, options: Mapping[str, str]) -> Gpu:
    """Without an architecture, "cuda" means the card that is here, or else sm_80."""
    gpu = GPUS[kind]
    if "arch" in options:
        if kind != "cuda" or not (found := re.fullmatch(r"sm_(\d+)a?", options["arch"])):
            raise Error("-arch is for CUDA, and takes a name such as sm_86")
        if (capability := int(found[1])) < min(_PROCESSORS):
            raise Error(f"sm_{capability} is too old; CUDA 13 needs sm_{min(_PROCESSORS)} or newer")
        processors = _PROCESSORS.get(capability, gpu.processors)
        gpu = replace(gpu, capability=capability, processors=processors)
    elif kind == "cuda" and gpu.device.exist:
        card = driver_for(gpu.device)
        gpu = replace(gpu, capability=card.capability, processors=card.processors)
    if gpu.capability >= 80:
        gpu = replace(gpu, most_shared_bytes=_MOST_SHARED_BYTES)
    for option, (field, least) in _LIMITS.items():
        if option in options:
            if not options[option].isdecimal() or int(options[option]) < least:
                raise Error(f"-{option} needs a whole number of at least {least}")
            gpu = replace(gpu, **{field: int(options[option])})  # type: ignore[arg-type]
    most = _MOST_SHARED_BYTES if gpu.capability >= 80 else GPUS["cuda"].most_shared_bytes
    return replace(gpu, most_shared_bytes=min(gpu.most_shared_bytes, most))
