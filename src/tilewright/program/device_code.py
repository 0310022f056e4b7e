"""Gathers the source of a program's GPU kernels, and makes the files that a driver loads."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.kernel import Source, write_source
from tilewright.codegen.gpu.nvrtc import Compiled, CudaCompiler
from tilewright.codegen.stage import Stage
from tilewright.loop.stmt import Function
from tilewright.progress import Track
from tilewright.runtime.abi import FIRST_DEVICE_KERNEL
from tilewright.runtime.program import OPENCL_FILE, DeviceKernel
from tilewright.target import Gpu


@dataclass(frozen=True)
class Linked:
    """`entries` are those of the table's rows, by a source's key and a kernel's name."""

    kernels: list[DeviceKernel]
    entries: dict[str, dict[str, int]]
    files: dict[str, bytes]


class DeviceSources:
    """Use it in a `with`. CUDA is compiled now, and OpenCL by the device that loads it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._prelude, self._exit = gpu, DIALECTS[gpu.kind].prelude, ExitStack()
        self._compiler = (
            self._exit.enter_context(CudaCompiler(gpu.capability)) if gpu.capability else None
        )
        self._sources: dict[str, Source] = {}
        self._compiled: dict[str, Future[Compiled]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit.close()

    def __contains__(self, key: str) -> bool:
        return key in self._sources

    def add(self, function: Function) -> tuple[str, list[Stage]]:
        source = write_source(function, self._gpu)
        key = hashlib.sha256(source.text.encode()).hexdigest()[:24]
        if self._compiler and source.kernels and key not in self._sources:
            self._compiled[key] = self._compiler.submit(self._prelude + source.text)
        self._sources[key] = source
        return key, source.stages

    def link(self, keys: Sequence[str], track: Track) -> Linked:
        linked = Linked([], {}, {})
        for key in track(keys, "Generating code"):
            entries = linked.entries[key] = {}
            for kernel in self._sources[key].kernels:
                entries[kernel.name] = FIRST_DEVICE_KERNEL - len(linked.kernels)
                linked.kernels.append(kernel._replace(file=key if self._compiler else OPENCL_FILE))
            if self._compiler:
                made = self._compiled[key].result()
                linked.files.update({f"{key}.ptx": made.ptx, f"{key}.cubin": made.cubin})
                linked.files[f"{key}.log"] = made.log.encode()
        if not self._compiler:
            texts = [self._prelude, *(self._sources[key].text for key in keys)]
            linked.files[OPENCL_FILE] = "".join(texts).encode()
        return linked
