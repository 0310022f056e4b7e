"""OpenCL devices, through pyopencl. GPUs are numbered first, and then any others."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.context import Array
from tilewright.runtime.devices import Device
from tilewright.runtime.gpu.driver import Driver, Launch, OutOfMemory
from tilewright.runtime.program import OPENCL_FILE, Program

# OpenCL has no pointers, so an address is a buffer's number, and then an offset in these bits.
_OFFSET_BITS = 38
_ADVICE = "install a GPU's OpenCL driver, or PoCL to run on the CPU (on Debian, pocl-opencl-icd)"


def _chosen(cl: Any, number: int) -> Any:
    found = []
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                found += platform.get_devices()
    found.sort(key=lambda device: not device.type & cl.device_type.GPU)
    usable = (x for x in found if x.type & cl.device_type.GPU or _can_compile(cl, x))
    chosen = next(itertools.islice(usable, number, None), None) if number >= 0 else None
    if chosen is None and number:
        raise Error("there are not so many OpenCL devices")
    if chosen is None:
        problem = (
            f"{found[0].platform.name} cannot compile for this processor"
            if found
            else "OpenCL has no device"
        )
        raise Error(f"{problem}; {_ADVICE}")
    return chosen


def _can_compile(cl: Any, device: Any) -> bool:
    """A release of PoCL that is older than the processor lists it, and then builds nothing."""
    try:
        cl.Program(cl.Context([device]), "kernel void probe() {}").build(["-w"])
    except cl.Error:
        return False
    return True


class OpenClDriver(Driver):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        try:
            import pyopencl
        except ImportError:
            raise Error('pyopencl is missing; install the extra "tilewright[opencl]"') from None
        cl = self._cl = pyopencl
        self._device = _chosen(cl, device.device_id)
        self.name, self.processors = self._device.name, self._device.max_compute_units
        self.timed_repeats = 10 if self._device.type & cl.device_type.GPU else 1
        with self._reporting():
            self._context = cl.Context([self._device])
            self._queue = cl.CommandQueue(self._context)
        self._memories: dict[int, Any] = {0: None}
        self._numbers = itertools.count(1)
        # A kernel holds its arguments until it has been queued.
        self._launching = threading.Lock()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._cl.MemoryError:
            raise OutOfMemory(f"{self.device} has no memory left") from None
        except self._cl.Error as error:
            raise Error(f"{self.device}, {self.name}: {str(error)[:2000]}") from None

    def _address_of(self, memory: Any) -> int:
        self._memories[number := next(self._numbers)] = memory
        return number << _OFFSET_BITS

    def _place(self, address: int) -> tuple[Any, int]:
        return self._memories[address >> _OFFSET_BITS], address & (1 << _OFFSET_BITS) - 1

    def allocate(self, nbytes: int) -> int:
        if nbytes > min(self._device.max_mem_alloc_size, 1 << _OFFSET_BITS - 1):
            raise OutOfMemory
        with self._reporting():
            return self._address_of(
                self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, nbytes)
            )

    def allocate_image(self, width: int, height: int) -> int:
        cl = self._cl
        if not self._device.image_support:
            raise Error(f"the model keeps tensors in textures, which {self.name} lacks")
        with self._reporting():
            form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
            image = cl.create_image(self._context, cl.mem_flags.READ_WRITE, form, (width, height))
        return self._address_of(image)

    def free(self, address: int) -> None:
        del self._memories[address >> _OFFSET_BITS]

    def write(self, address: int, source: Array) -> None:
        memory, offset = self._place(address)
        with self._reporting():
            self._cl.enqueue_copy(self._queue, memory, _bytes_of(source), dst_offset=offset)

    def read(self, target: Array, address: int) -> None:
        memory, offset = self._place(address)
        with self._reporting():
            self._cl.enqueue_copy(self._queue, _bytes_of(target), memory, src_offset=offset)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        (to, start), (from_, offset) = self._place(target), self._place(source)
        with self._reporting():
            self._cl.enqueue_copy(
                self._queue, to, from_, byte_count=nbytes, src_offset=offset, dst_offset=start
            )

    def load(self, program: Program, owner: object) -> list[Any]:
        cl, device, code = self._cl, self._device, program.manifest.device
        assert code is not None
        if any(kernel.uses_float64 for kernel in code.kernels) and not device.double_fp_config:
            raise Error(f"the model computes in float64, which {self.name} lacks")
        options = ["-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with self._reporting():
            built = cl.Program(self._context, bytes(program.files[OPENCL_FILE]).decode()).build(
                options
            )
            return [cl.Kernel(built, kernel.name) for kernel in code.kernels]

    def launch(self, launch: Launch) -> None:
        kernel, arguments = launch.kernel, list[Any]()
        for kind, value in zip(kernel.all_parameters, launch.arguments, strict=True):
            if kind != "n":
                memory, value = self._place(value)
                arguments.append(memory)
            arguments += [np.int64(value)] * (kind != "i")
        with self._launching, self._reporting():
            for position, argument in enumerate(arguments):
                launch.function.set_arg(position, argument)
            sizes = (launch.blocks * kernel.threads,), (kernel.threads,)
            self._cl.enqueue_nd_range_kernel(self._queue, launch.function, *sizes)

    def finish(self) -> None:
        with self._reporting():
            self._queue.finish()


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
