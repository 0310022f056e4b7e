"""Walks a program's table of steps for a GPU. The frame stays on the host.

A table of launches alone is recorded once for each shape of the inputs, and replayed from then on.
One with branches, loops or sizes from data is walked at every call, and waits for what it reads.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import system
from tilewright.runtime.abi import FIRST_DEVICE_KERNEL, Control, Frame, StepField
from tilewright.runtime.context import Array, Context, Shape
from tilewright.runtime.gpu.arrays import DeviceArray
from tilewright.runtime.gpu.driver import Block, Driver, Launch, Recording
from tilewright.runtime.program import Program

_MOST_RECORDINGS = 32
_HostKernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


class _Row(NamedTuple):
    """The count of tasks is the first of `operands`."""

    entry: int
    operands: list[list[int]]
    next: int


class Loaded:
    """A program's kernels and weights on one device."""

    def __init__(self, program: Program, driver: Driver) -> None:
        assert program.manifest.device is not None
        self.program, self.driver, self.code = program, driver, program.manifest.device
        self.functions = driver.load(program, self) if self.code.kernels else []
        self.weights = Block(driver, program.weights.nbytes)
        if program.weights.nbytes:
            driver.write(self.weights.address, program.weights)
        image = program.kernels
        self.host_code = system.load_code(image.code, image.imports) if image.code else None
        self.rows: dict[int, _Row] = {}
        words, at = program.steps.tolist(), 0
        while at < len(words):
            end = at + StepField.OPERANDS + 3 * words[at + StepField.OPERAND_COUNT]
            operands = [words[k : k + 3] for k in range(at + StepField.TASKS, end, 3)]
            self.rows[at], at = _Row(words[at + StepField.ENTRY], operands, end), end
        main = [row for at, row in self.rows.items() if at >= program.manifest.first_step][:-1]
        self.launches = main if all(row.entry <= FIRST_DEVICE_KERNEL for row in main) else None
        self.is_checked = any(kernel.is_checked for kernel in self.code.kernels)


class _Replay(NamedTuple):
    """`changing` are the launches that take an input or an output, by their positions."""

    recording: Recording
    changing: list[tuple[int, _Row]]


class DeviceContext(Context):
    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded.program.manifest)
        self._loaded, self._driver = loaded, loaded.driver
        # Kernels that take a word of the frame find it in this copy.
        self._mirror = Block(self._driver, self._words.nbytes)
        self._driver.write(self._mirror.address, self._words)
        self._frame[Frame.FRAME] = self._mirror.address
        self._frame[Frame.WEIGHTS] = loaded.weights.address
        # The step, index and extent of the first index that is out of range.
        self._fault = self._driver.mailbox(3) if loaded.is_checked else None
        self._heaps: dict[int, Block] = {}
        self._replays: dict[tuple[Shape, ...], _Replay | None] = {}
        self._last: tuple[object, list[int]] = None, []
        for word, width, height in loaded.code.images:
            self._frame[word] = self._driver.allocate_image(width, height)
            weakref.finalize(self, self._driver.free, self._frame[word]).atexit = False

    def _compute_sizes(self) -> None:
        self._walk(0, self._driver.launch)

    def _make_room(self, arena_bytes: int, scratch_bytes: int) -> None:
        if Frame.ARENA not in self._heaps or arena_bytes > self._heaps[Frame.ARENA].nbytes:
            self._replays.clear()
            self._heaps.pop(Frame.ARENA, None)
            self._heaps[Frame.ARENA] = Block(self._driver, arena_bytes)
            self._frame[Frame.ARENA] = self._heaps[Frame.ARENA].address

    def run(self, tensors: Sequence[DeviceArray]) -> None:
        """`tensors` are the bound inputs and then the outputs, all plain. It waits for the end."""
        addresses = self._place(tensors)
        if replay := self._replay():
            if self._last != (replay.recording, addresses):
                self._last = None, []
                for position, row in replay.changing:
                    if (launch := self._launch(row)) != replay.recording.launches[position]:
                        replay.recording.replace(position, launch)
                self._last = replay.recording, addresses
            replay.recording.run()
        else:
            self._walk(self._manifest.first_step, self._driver.launch)
        self._finish()

    def _place(self, tensors: Sequence[DeviceArray]) -> list[int]:
        addresses = [tensor.address for tensor in tensors]
        self._words[Frame.TENSORS : Frame.TENSORS + len(tensors)] = addresses
        return addresses

    def _replay(self) -> _Replay | None:
        """Recording costs several calls, so it waits until the shapes come up again."""
        rows, shapes = self._loaded.launches, tuple(self._input_shapes or ())
        if rows is None:
            return None
        if shapes not in self._replays and self._manifest.symbols:
            if len(self._replays) >= _MOST_RECORDINGS:
                del self._replays[next(iter(self._replays))]
            self._replays[shapes] = None
        elif self._replays.get(shapes) is None:
            count = len(self._manifest.inputs) + len(self._manifest.outputs)
            tensors = range(Frame.TENSORS, Frame.TENSORS + count)
            rows = [row for row in rows if self._launch(row).blocks > 0]
            changing = [x for x in enumerate(rows) if any(y[0] in tensors for y in x[1].operands)]
            self._replays[shapes] = _Replay(
                self._driver.record([*map(self._launch, rows)]), changing
            )
        return self._replays[shapes]

    def run_timed(self, tensors: Sequence[DeviceArray]) -> Array:
        """Runs, and gives the seconds that each step takes when it is repeated by itself."""
        times = np.zeros(len(self._manifest.steps) + 1)
        self._place(tensors)

        def timed(launch: Launch) -> None:
            times[self._step] += self._driver.seconds([launch])

        self._walk(self._manifest.first_step, timed)
        self._finish()
        return times[1:]

    def _values(self, row: _Row) -> list[int]:
        frame = self._frame
        return [frame[first] + frame[second] + number for first, second, number in row.operands]

    def _launch(self, row: _Row) -> Launch:
        blocks, self._step, *arguments = self._values(row)
        number = FIRST_DEVICE_KERNEL - row.entry
        kernel = self._loaded.code.kernels[number]
        if kernel.is_checked and self._fault:
            arguments += [self._fault.address, self._step]
        return Launch(self._loaded.functions[number], kernel, blocks, tuple(arguments))

    def _in_frame(self, address: int, nbytes: int = 8) -> Array | None:
        start = address - self._mirror.address
        return (
            self._words.view(np.uint8)[start : start + nbytes]
            if 0 <= start < self._words.nbytes
            else None
        )

    def _word(self, address: int) -> int:
        return (address - self._mirror.address) // 8

    def _walk(self, start: int, run: Callable[[Launch], None]) -> None:
        for row in self._kernel_rows(start):
            if (launch := self._launch(row)).blocks <= 0:
                continue
            for kind, address in zip(launch.kernel.parameters, launch.arguments, strict=False):
                if kind == "p" and (word := self._in_frame(address)) is not None:
                    self._driver.write(address, word)
            run(launch)

    def _kernel_rows(self, start: int) -> Iterator[_Row]:
        """Takes every other step itself."""
        at = start
        while (row := self._loaded.rows[at]).entry != Control.END:
            at = row.next
            if row.entry <= FIRST_DEVICE_KERNEL:
                yield row
                continue
            tasks, *operands = self._values(row)
            if row.entry >= 0:
                self._run_on_host(row.entry, tasks, operands)
            elif row.entry == Control.SET:
                self._frame[self._word(operands[0])] = operands[1]
            elif row.entry == Control.COPY and operands[2] > 0:
                self._copy(*operands)
            elif row.entry == Control.GROW:
                self._grow(self._word(operands[0]), *operands[1:])
            elif row.entry == Control.JUMP_IF_NEGATIVE and operands[0] < 0:
                at = start + operands[1]
            elif row.entry == Control.FAIL_IF_NEGATIVE and operands[0] < 0:
                self._finish()
                raise Error(self._manifest.failures[operands[1] - 1])

    def _run_on_host(self, entry: int, tasks: int, operands: list[int]) -> None:
        """Such a kernel computes sizes, and its one buffer is the frame."""
        assert self._loaded.host_code is not None
        words = np.array([operands[0], self._words.ctypes.data, *operands[2:]], np.int64)
        _HostKernel(self._loaded.host_code.ctypes.data + entry)(words.ctypes.data, 0, tasks, 0, 0)

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        to, from_ = self._in_frame(target, nbytes), self._in_frame(source, nbytes)
        if to is not None and from_ is not None:
            to[:] = from_
        elif to is not None:
            self._driver.read(to, source)
            self._check_indices()
        elif from_ is not None:
            self._driver.write(target, from_)
        elif target != source:
            self._driver.copy(target, source, nbytes)

    def _grow(self, word: int, nbytes: int, kept: int) -> None:
        """At least doubling keeps a stack's copies in proportion to its size."""
        if nbytes > self._frame[word + 1]:
            block = Block(self._driver, max(nbytes, 2 * kept))
            if kept:
                self._driver.copy(block.address, self._frame[word], kept)
            self._heaps[word] = block
            self._frame[word], self._frame[word + 1] = block.address, block.nbytes

    def _finish(self) -> None:
        if self._fault:
            self._check_indices()
        else:
            self._driver.finish()

    def _check_indices(self) -> None:
        if self._fault and (fault := self._fault.read())[0]:
            self._fault.clear()
            raise self._index_error(*fault)

    def late_output(self, position: int) -> DeviceArray:
        """After a run, a copy of an output whose size came from data."""
        shape, dtype, start = self._late_output(position)
        result = DeviceArray.unset(shape, dtype.name, self._driver.device)
        if result.nbytes:
            self._copy(result.address, start, result.nbytes)
            self._driver.finish()
        return result
