"""Measures this machine's float32 FMA peak, and the speed of its memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.codegen.llvm.linker import Linker
from tilewright.codegen.llvm.machine import compile_object
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, apply
from tilewright.loop.stmt import Function
from tilewright.runtime import system
from tilewright.target import Target

STEPS, _BYTES = 5_000_000, 1 << 28


def multiply_adds_per_second(target: Target) -> float:
    """With all of the target's threads busy, since that can lower the clock."""
    lanes, chains = target.lanes(), target.isa.registers * 3 // 4
    data, b = Buffer("data", [chains, lanes], "float32"), Builder()
    with b.tasks([2]), b.lanes(lanes) as lane:
        totals = [b.register("total", lanes, "float32") for _ in range(chains)]
        factor = b.register("factor", lanes, "float32")
        b.store(factor, [lane], data[0, lane])
        for row, total in enumerate(totals):
            b.store(total, [lane], data[row, lane])
        with b.loop("step", STEPS):
            for total in totals:
                b.store(total, [lane], apply("fma", factor[lane], factor[lane], total[lane]))
        for row, total in enumerate(totals):
            b.store(data, [row, lane], total[lane])
    text, (stage,) = write_kernel(Function("peak", (), (data,), b.finish()), target.isa)
    linker = Linker(target.isa.machine)
    entry = linker.add(compile_object(text, target.isa.triple, target.isa.llvm_cpu))[stage.entry]
    code = system.load_code(linker.image().code, {})
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(code.ctypes.data + entry)

    def best_rate(_: int) -> float:
        rates = []
        for _ in range(12):
            values = np.full((chains, lanes), 1e-3, np.float32)
            operands = np.array([0, values.ctypes.data], np.int64)
            start = time.perf_counter()
            kernel(operands.ctypes.data, 0, 1, 0, 0)
            rates.append(STEPS * chains * lanes / (time.perf_counter() - start))
        return float(np.median(rates))

    with ThreadPoolExecutor(target.threads) as pool:
        return sum(pool.map(best_rate, range(target.threads)))


def bytes_per_second(threads: int) -> float:
    """Of reading more than most caches hold."""
    parts, times = np.array_split(np.ones(_BYTES // 4, np.int32), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return _BYTES / min(times)
