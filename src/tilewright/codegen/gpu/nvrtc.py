"""Compiles CUDA source with NVRTC, which needs no GPU."""

import json
import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from tilewright.codegen.cache import KernelCache
from tilewright.errors import Error
from tilewright.runtime import system

_MOST_WORKERS = 16
# Products and sums are joined only where the loop IR says so, as on a CPU.
_OPTIONS = ("--fmad=false", "--minimal", "--disable-warnings", "--ptxas-options=--verbose")


class Compiled(NamedTuple):
    """`log` has each kernel's registers and spills."""

    ptx: bytes
    log: str
    cubin: bytes


def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise Error(
            'compiling for CUDA needs NVRTC; install it with the extra "tilewright[cuda]"'
        ) from None
    return nvrtc


def compile_cuda(text: str, capability: int) -> Compiled:
    nvrtc = _bindings()
    options = [x.encode() for x in (f"--gpu-architecture=sm_{capability}", *_OPTIONS)]
    program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])[1]

    def result(name: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{name}")(program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = result("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Error(f"NVRTC cannot compile a kernel for sm_{capability}: {log[:2000]}")
        # A driver refuses PTX that is marked as newer than itself, and this uses nothing so new.
        ptx = re.sub(rb"(?m)^\.version 9\.\d+$", b".version 9.0", result("PTX"))
        return Compiled(ptx, log, result("CUBIN"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaCompiler:
    """Compiles in threads, and through the cache, while the caller goes on. Use it in a `with`."""

    def __init__(self, capability: int) -> None:
        self._capability, self._cache = capability, KernelCache()
        self._recipe = repr((_bindings().nvrtcVersion(), capability, _OPTIONS))
        self._workers = ThreadPoolExecutor(min(system.thread_count(None), _MOST_WORKERS))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._cache.trim()

    def submit(self, text: str) -> Future[Compiled]:
        return self._workers.submit(self._compiled, text)

    def _compiled(self, text: str) -> Compiled:
        key = self._cache.key(self._recipe, text)
        if entry := self._cache.get(key):
            texts, _, cubin = entry.partition(b"\n")
            ptx, log = json.loads(texts)
            return Compiled(ptx.encode(), log, cubin)
        made = compile_cuda(text, self._capability)
        self._cache.put(
            key, json.dumps([made.ptx.decode(), made.log]).encode() + b"\n" + made.cubin
        )
        return made
