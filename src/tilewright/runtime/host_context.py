"""The arena of one call at a time on the CPU, and the native call itself."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import system
from tilewright.runtime.abi import OUT_OF_MEMORY, SCRATCH_GAP, Frame
from tilewright.runtime.context import Array, Context
from tilewright.runtime.pool import Pool
from tilewright.runtime.program import Program

# The data pointer follows the object header in NumPy's C interface. Reading it there is several
# times quicker than `array.ctypes.data`, which would cost more than a small model's whole call.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_int64.from_address
_TENSORS, _FAULT = int(Frame.TENSORS), int(Frame.FAULT_STEP)


class HostContext(Context):
    def __init__(self, program: Program, code: Array, pool: Pool) -> None:
        super().__init__(program.manifest)
        self._pool, self._kept_mapped = pool, (program, code)
        words, frame = self._words, self._frame
        self._address = ctypes.c_void_p(words.ctypes.data)
        frame[Frame.FRAME] = words.ctypes.data
        self.use_weights(program.weights)
        frame[Frame.CODE] = code.ctypes.data
        frame[Frame.POOL] = pool.address
        frame[Frame.MOST_OPERANDS] = self._manifest.most_operands
        self._steps = program.steps.ctypes.data
        weakref.finalize(self, _free_heaps, words, self._manifest.heaps).atexit = False
        self._arena: Array = np.empty(0, np.uint8)

    def use_weights(self, weights: Array) -> None:
        """The program's own, or a copy of them."""
        self._weights, self._frame[Frame.WEIGHTS] = weights, weights.ctypes.data

    def _compute_sizes(self) -> None:
        self._frame[Frame.STEPS] = self._steps
        self._pool.run(self._address)

    def _make_room(self, arena_bytes: int, scratch_bytes: int) -> None:
        stride = scratch_bytes and scratch_bytes + SCRATCH_GAP
        needed = arena_bytes + stride * self._pool.threads
        if needed > len(self._arena):
            self._arena = system.allocate(needed)
            self._frame[Frame.ARENA] = self._arena.ctypes.data
        self._frame[Frame.SCRATCH] = self._frame[Frame.ARENA] + arena_bytes
        self._frame[Frame.SCRATCH_BYTES] = stride
        self._frame[Frame.STEPS] = self._steps + 8 * self._manifest.first_step

    def run(self, tensors: Sequence[Array]) -> None:
        """`tensors` are the bound inputs and then the outputs, all dense and aligned."""
        frame, pool = self._frame, self._pool
        for position, array in enumerate(tensors, _TENSORS):
            frame[position] = _word_at(id(array) + _DATA_OFFSET).value
        if not pool.is_started:
            pool.start()
        frame[_FAULT] = 0
        pool.run(self._address)
        if fault := frame[_FAULT]:
            if fault == OUT_OF_MEMORY:
                raise Error("cannot allocate the memory that sizes in the data call for")
            if fault < 0:
                raise Error(self._manifest.failures[-fault - 1])
            raise self._index_error(fault, frame[Frame.FAULT_INDEX], frame[Frame.FAULT_EXTENT])

    def late_output(self, position: int) -> Array:
        """After a run, a copy of an output whose size came from data."""
        shape, dtype, start = self._late_output(position)
        result = np.empty(shape, dtype)
        ctypes.memmove(result.ctypes.data, start, result.nbytes)
        return result

    def run_timed(self, tensors: Sequence[Array]) -> Array:
        """Runs, and gives the seconds that each step took."""
        times = np.zeros(len(self._manifest.steps) + 1, np.int64)
        self._frame[Frame.TIMES] = times.ctypes.data
        try:
            self.run(tensors)
        finally:
            self._frame[Frame.TIMES] = 0
        return times[1:] / 1e9


def _free_heaps(words: Array, heaps: Sequence[int]) -> None:
    for position in heaps:
        system.free(int(words[position]))
