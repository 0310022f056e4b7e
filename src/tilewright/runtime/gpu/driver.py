"""What the runtime needs of a GPU. All the work for one device goes through one ordered queue."""

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.context import Array
from tilewright.runtime.devices import Device
from tilewright.runtime.program import DeviceKernel, Program

_LEAST_BYTES, _SMALL_BYTES, _MOST_IDLE_BYTES = 256, 1 << 20, 256 << 20


class OutOfMemory(Error):
    pass


class Launch(NamedTuple):
    """`function` is what `Driver.load` gave for `kernel`. Each argument is a number or address."""

    function: Any
    kernel: DeviceKernel
    blocks: int
    arguments: tuple[int, ...]


class Recording:
    """Launches that run again and again."""

    def __init__(self, driver: "Driver", launches: Sequence[Launch]) -> None:
        self.driver, self.launches = driver, list(launches)

    def replace(self, position: int, launch: Launch) -> None:
        """By one that differs only in its arguments."""
        self.launches[position] = launch

    def run(self) -> None:
        for launch in self.launches:
            self.driver.launch(launch)


class Mailbox:
    """Words at `address`, zero at first, in which kernels leave word for the host."""

    def __init__(self, driver: "Driver", words: int) -> None:
        self._driver, self._block, self._count = driver, Block(driver, 8 * words), words
        self.address = self._block.address
        self.clear()

    def read(self) -> list[int]:
        """Waits for all earlier work."""
        self._driver.read(words := np.empty(self._count, np.int64), self.address)
        return list(words.tolist())

    def clear(self) -> None:
        self._driver.write(self.address, np.zeros(self._count, np.int64))


class Driver:
    name: str
    capability, processors = 0, 0
    # A launch is timed so many times in a row, which hides the cost of waiting for the device.
    timed_repeats = 1

    def __init__(self, device: Device) -> None:
        self.device, self.process = device, os.getpid()
        # Blocks come back here from finalizers, at any moment, so only single steps change it.
        self._idle: dict[int, list[tuple[int, bool]]] = {}

    def allocate(self, nbytes: int) -> int:
        """Gives an address, to which offsets may be added, or raises `OutOfMemory`."""
        raise NotImplementedError

    def allocate_image(self, width: int, height: int) -> int:
        raise NotImplementedError

    def free(self, address: int) -> None:
        raise NotImplementedError

    def write(self, address: int, source: Array) -> None:
        raise NotImplementedError

    def read(self, target: Array, address: int) -> None:
        """Waits for all earlier work."""
        raise NotImplementedError

    def copy(self, target: int, source: int, nbytes: int) -> None:
        raise NotImplementedError

    def load(self, program: Program, owner: object) -> list[Any]:
        """A function for each of the program's kernels, which lasts as long as `owner`."""
        raise NotImplementedError

    def launch(self, launch: Launch) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def finish_others(self) -> None:
        """Waits also for the work of other libraries."""

    def mailbox(self, words: int) -> Mailbox:
        return Mailbox(self, words)

    def record(self, launches: Sequence[Launch]) -> Recording:
        return Recording(self, launches)

    def seconds(self, launches: Sequence[Launch]) -> float:
        recording = self.record(list(launches) * self.timed_repeats)
        for _ in range(2):
            start = time.perf_counter()
            recording.run()
            self.finish()
        return (time.perf_counter() - start) / self.timed_repeats

    def take(self, nbytes: int) -> int:
        """Allocating is slow, so freed blocks are kept for the next call."""
        try:
            address, was_shared = self._idle[nbytes].pop()
        except LookupError:
            return self._allocate_new(nbytes)
        if was_shared:
            # Its last user may have queued work on it, in a stream of its own.
            self.finish_others()
        return address

    def _idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in list(self._idle.items()))

    def _allocate_new(self, nbytes: int) -> int:
        if self._idle_bytes() > _MOST_IDLE_BYTES // 2:
            self._free_idle()
        for _ in range(2):
            try:
                return self.allocate(nbytes)
            except OutOfMemory:
                self._free_idle()
        raise Error(f"cannot allocate {nbytes / 1e6:,.0f} MB on {self.device}, {self.name}")

    def _free_idle(self) -> None:
        self.finish_others()
        for blocks in list(self._idle.values()):
            while blocks:
                try:
                    address = blocks.pop()[0]
                except IndexError:
                    break
                self.free(address)

    def give_back(self, address: int, nbytes: int, was_shared: bool) -> None:
        if self.process != os.getpid():
            return
        if nbytes > _SMALL_BYTES and self._idle_bytes() + nbytes > _MOST_IDLE_BYTES:
            self.finish_others()
            self.free(address)
        else:
            self._idle.setdefault(nbytes, []).append((address, was_shared))


class Block:
    """Device memory that lasts as long as this does."""

    address = 0

    def __init__(self, driver: Driver, nbytes: int) -> None:
        # Near sizes share blocks.
        step = max(1 << max(nbytes.bit_length() - 4, 0), _LEAST_BYTES)
        self.driver, self.nbytes = driver, max(-(-nbytes // step), 1) * step
        self.is_shared = False
        self.address = driver.take(self.nbytes)

    def __del__(self) -> None:
        if self.address:
            try:  # noqa: SIM105  (at exit, modules may be gone)
                self.driver.give_back(self.address, self.nbytes, self.is_shared)
            except Exception:
                pass
