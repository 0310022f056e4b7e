"""A compiled model as data: what the compiler makes, and what a saved file holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime.devices import Device, device
from tilewright.runtime.nesting import Nesting

# A position in the frame and a number, whose sum is the size during a call.
Size = tuple[int, int]


class TensorSpec(NamedTuple):
    """An input or output. A size that is not a number is the text of a symbolic one."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


def typical_size(axis: int, rank: int) -> int:
    """The guess for a symbolic size of an input: one item, of a common length or image side."""
    return 1 if axis == 0 and rank > 1 else 224 if rank >= 4 else 128


class StepInfo(NamedTuple):
    """A step's kernel, the layers in it, and its multiply-adds at typical sizes."""

    kernel: str
    layers: list[str]
    multiply_adds: int


class KernelNote(NamedTuple):
    """What a profile shows of a kernel's call, which is so many `steps`. Sizes are typical ones."""

    steps: int = 1
    algorithm: str = ""
    is_tuned: bool = False
    nbytes: int = 0  # that it reads and writes
    after: Sequence[int] = ()  # the calls whose results it reads
    blocks: Sequence[Sequence[int]] = ()  # the offset, size and last user of what it allocates


@dataclass(frozen=True)
class Image:
    """Machine code, and the offset of the slot for each C library function that it calls."""

    code: bytes = b""
    imports: dict[str, int] = field(default_factory=dict)


OPENCL_FILE, ONNX_FILE = "kernels.cl", "model.onnx"


class DeviceKernel(NamedTuple):
    """Each letter of `parameters` is a pointer, an image or a number. `file` holds its code.

    One that `waits` for earlier launches by itself may be started before they have ended.
    """

    name: str
    threads: int
    parameters: str
    is_checked: bool
    uses_float64: bool
    waits: bool
    pool_bytes: int  # of shared memory that it must be given at its launch
    file: str = ""

    @property
    def all_parameters(self) -> str:
        """One that checks indices also takes where to record a fault, and its step's number."""
        return self.parameters + "pn" * self.is_checked


class DeviceCode(NamedTuple):
    """Each of `images` is a position in the frame, a width and a height."""

    kind: str
    capability: int
    kernels: list[DeviceKernel]
    images: list[tuple[int, int, int]]


class Link(NamedTuple):
    """The numbers of the values that a part takes and gives.

    The model's inputs come first, and then an empty array as long as each of its symbols.
    """

    inputs: list[int]
    outputs: list[int]


@dataclass(frozen=True)
class Manifest:
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    steps: list[StepInfo]
    machine: str = ""  # of its native code, if it has any
    features: list[str] = field(default_factory=list)
    symbols: list[str] = field(default_factory=list)  # in their order in the frame
    output_sizes: list[list[Size]] = field(default_factory=list)
    late_outputs: list[int] = field(default_factory=list)  # those whose sizes come from data
    # Each is a frame position that must not be 0, and why.
    requirements: list[tuple[int, str]] = field(default_factory=list)
    # The messages of requirements that are checked during a call.
    failures: list[str] = field(default_factory=list)
    arena_bytes: Size = (0, 0)
    scratch_bytes: Size = (0, 0)  # for each thread
    heaps: list[int] = field(default_factory=list)  # frame positions of the blocks of a call
    frame_words: int = 0
    most_operands: int = 0
    first_step: int = 0  # the table before this word computes the sizes
    run_entry: int = 0
    work_entry: int = 0
    nesting: Nesting | None = None  # where calls take and give more than flat tensors
    device: DeviceCode | None = None  # if the kernels are a GPU's
    engine: dict[str, Any] | None = None  # the name and options of another that runs it
    links: list[Link] = field(default_factory=list)  # one for each of the program's parts
    results: list[int] = field(default_factory=list)  # the values that are then its outputs


@dataclass(frozen=True)
class Program:
    """Its own kernels, or a model for another engine, or `parts` that run one after another."""

    manifest: Manifest
    kernels: Image = Image()
    runner: Image = Image()
    steps: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.int64))
    weights: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.uint8))
    # What a GPU's driver or an engine loads, by name.
    files: Mapping[str, Any] = field(default_factory=dict)
    parts: tuple["Program", ...] = ()
    # Further files that are saved with it, by name.
    attachments: Mapping[str, Any] = field(default_factory=dict)
    # The same model for other processors.
    variants: tuple["Program", ...] = ()
    notes: Sequence[KernelNote] = ()

    @property
    def every_variant(self) -> list["Program"]:
        """Each with the others as its variants. Those that need more of a processor come first."""
        plain = [replace(x, variants=(), attachments={}) for x in (self, *self.variants)]
        plain.sort(key=lambda each: -len(each.manifest.features))
        return [
            replace(x, variants=tuple(y for y in plain if y is not x), attachments=self.attachments)
            for x in plain
        ]

    @property
    def is_native(self) -> bool:
        """Whether it is all CPU code of our own."""
        return not (self.manifest.device or self.manifest.engine or self.parts)

    @property
    def device(self) -> Device:
        """The first GPU that it uses, or the CPU."""
        code, engine = self.manifest.device, self.manifest.engine
        own = device(code.kind if code else engine["name"] if engine else "cpu")
        return next((x.device for x in self.parts if not x.device.is_cpu), own)

    @property
    def weight_bytes(self) -> int:
        held = len(self.files[ONNX_FILE]) if self.manifest.engine else self.weights.nbytes
        return held + sum(part.weight_bytes for part in self.parts)
