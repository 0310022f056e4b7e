"""The Python side of the thread pool: it starts, shares and stops the native workers."""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.runtime import system
from tilewright.runtime.abi import PoolState, WorkerState
from tilewright.runtime.program import Program

# After a call each worker spins this long at most, and all of them together only so long.
SPIN_NANOSECONDS, ALL_SPIN_NANOSECONDS = 1_000_000, 6_000_000

_pools: weakref.WeakValueDictionary[tuple[bytes, int], "Pool"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Pool:
    def __init__(self, program: Program, threads: int) -> None:
        self.threads = threads
        code = system.load_code(program.runner.code, program.runner.imports)
        self._work = code.ctypes.data + program.manifest.work_entry
        entry = code.ctypes.data + program.manifest.run_entry
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)
        self._state = system.allocate(8 * (PoolState.WORKERS + threads * WorkerState.WORDS)).view(
            np.int64
        )
        self.address = self._state.ctypes.data
        self._workers: list[int] = []
        self._code = code
        self.reset()
        weakref.finalize(self, _stop, self._state, self._workers, code)

    def reset(self) -> None:
        """Back to having no workers, which is what a forked child has."""
        self._workers.clear()
        self._state[:] = 0
        self._state[PoolState.THREADS] = self.threads
        spin = min(SPIN_NANOSECONDS, ALL_SPIN_NANOSECONDS // self.threads)
        self._state[PoolState.SPIN_NANOSECONDS] = spin
        system.init_semaphore(self.address + 8 * PoolState.SEMAPHORE)
        self.is_started = False

    def start(self) -> None:
        """Workers that cannot be started are not missed: the others take their share."""
        with _lock:
            for number in range(1, 0 if self.is_started else self.threads):
                first = PoolState.WORKERS + number * WorkerState.WORDS
                self._state[first + WorkerState.POOL] = self.address
                self._state[first + WorkerState.NUMBER] = number
                if handle := system.start_thread(self._work, self.address + 8 * first):
                    self._workers.append(handle)
            self.is_started = True


def _stop(state: NDArray[Any], workers: list[int], code: object) -> None:
    """Holds `code` so that it stays mapped until the workers have left it."""
    state[PoolState.IS_STOPPING] = 1
    for _ in workers:
        system.post_semaphore(state.ctypes.data + 8 * PoolState.SEMAPHORE)
    while workers:
        system.join_thread(workers.pop())


def shared_pool(program: Program, threads: int) -> Pool:
    """Models share workers, so that one's spinning does not slow the next one called."""
    key = program.runner.code, threads
    with _lock:
        return _pools.get(key) or _pools.setdefault(key, Pool(program, threads))


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for pool in _pools.values():
        pool.reset()


system.after_fork(_after_fork)
