"""The frame and arena of one call at a time. Concurrent calls each have their own."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import Error
from tilewright.runtime import system
from tilewright.runtime.abi import OUT_OF_MEMORY, SCRATCH_GAP, Frame
from tilewright.runtime.dtypes import numpy_dtype
from tilewright.runtime.pool import Pool
from tilewright.runtime.program import Program, Size

Array = NDArray[Any]
Shape = tuple[int, ...]

# The data pointer follows the object header in NumPy's C interface. Reading it there is several
# times quicker than `array.ctypes.data`, which would cost more than a small model's whole call.
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_int64.from_address
_TENSORS, _FAULT = int(Frame.TENSORS), int(Frame.FAULT_STEP)


class Context:
    def __init__(self, program: Program, code: Array, pool: Pool) -> None:
        self._manifest, self._pool = program.manifest, pool
        self._kept_mapped = program, code
        words = np.zeros(self._manifest.frame_words, np.int64)
        self._frame = frame = words.data
        self._address = ctypes.c_void_p(words.ctypes.data)
        frame[Frame.FRAME] = words.ctypes.data
        self.use_weights(program.weights)
        frame[Frame.CODE] = code.ctypes.data
        frame[Frame.POOL] = pool.address
        frame[Frame.MOST_OPERANDS] = self._manifest.most_operands
        self._steps = program.steps.ctypes.data
        self.late_outputs = self._manifest.late_outputs
        weakref.finalize(self, _free_heaps, words, self._manifest.heaps).atexit = False
        self._arena: Array = np.empty(0, np.uint8)
        self._input_shapes: list[Shape] | None = None
        self.outputs: list[tuple[Shape, np.dtype[Any]]] = []

    def use_weights(self, weights: Array) -> None:
        """The program's own, or a copy of them."""
        self._weights, self._frame[Frame.WEIGHTS] = weights, weights.ctypes.data

    def bind(self, inputs: Sequence[Array]) -> None:
        """Works out every size for these inputs, unless the last call had the same shapes."""
        shapes = [array.shape for array in inputs]
        if shapes == self._input_shapes:
            return
        self._input_shapes = None
        manifest, frame = self._manifest, self._frame
        sizes = self._symbolic_sizes(shapes)
        for position, name in enumerate(
            manifest.symbols, _TENSORS + len(inputs) + len(manifest.outputs)
        ):
            frame[position] = sizes[name]
        if manifest.symbols:
            frame[Frame.STEPS] = self._steps
            self._pool.run(self._address)
        for position, message in manifest.requirements:
            if not frame[position]:
                given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                raise Error(f"with {given}: {message}")
        frame[Frame.STEPS] = self._steps + 8 * manifest.first_step
        self._make_room(self._size(manifest.arena_bytes), self._size(manifest.scratch_bytes))
        self.outputs = [
            (
                () if position in self.late_outputs else tuple(map(self._size, shape)),
                numpy_dtype(spec.dtype),
            )
            for position, (shape, spec) in enumerate(
                zip(manifest.output_sizes, manifest.outputs, strict=True)
            )
        ]
        self._input_shapes = shapes

    def _symbolic_sizes(self, shapes: Sequence[Shape]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for spec, shape in zip(self._manifest.inputs, shapes, strict=True):
            expected = [
                sizes.setdefault(size, given) if isinstance(size, str) else size
                for size, given in zip(spec.shape, shape, strict=False)
            ]
            if len(shape) != len(spec.shape) or expected != list(shape):
                named = [
                    f"{s} = {sizes[s]}" for s in spec.shape if isinstance(s, str) and s in sizes
                ]
                where = (
                    f" with {', '.join(named)}" if named and len(shape) == len(spec.shape) else ""
                )
                raise Error(
                    f"input {spec.name!r} has shape {list(shape)}; the model takes {spec}{where}"
                )
        return sizes

    def _size(self, size: Size) -> int:
        return self._frame[size[0]] + size[1]

    def _make_room(self, arena_bytes: int, scratch_bytes: int) -> None:
        stride = scratch_bytes and scratch_bytes + SCRATCH_GAP
        needed = arena_bytes + stride * self._pool.threads
        if needed > len(self._arena):
            self._arena = system.allocate(needed)
            self._frame[Frame.ARENA] = self._arena.ctypes.data
        self._frame[Frame.SCRATCH] = self._frame[Frame.ARENA] + arena_bytes
        self._frame[Frame.SCRATCH_BYTES] = stride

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
            layers = self._manifest.steps[fault - 1].layers
            culprits = ", ".join(
                [x for x in layers if x.lower().startswith(("gather", "take"))] or layers
            )
            index, extent = frame[Frame.FAULT_INDEX], frame[Frame.FAULT_EXTENT]
            raise Error(f"{culprits}: index {index} is out of range for an axis of size {extent}")

    def late_output(self, position: int) -> Array:
        """After a run, a copy of an output whose size came from data."""
        shape, dtype = (
            tuple(map(self._size, self._manifest.output_sizes[position])),
            self.outputs[position][1],
        )
        result, start = (
            np.empty(shape, dtype),
            self._frame[_TENSORS + len(self._manifest.inputs) + position],
        )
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
