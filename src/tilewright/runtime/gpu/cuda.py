"""NVIDIA GPUs, through the driver's own interface, in the context that other libraries share."""

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.context import Array
from tilewright.runtime.devices import Device
from tilewright.runtime.gpu.driver import Driver, Launch, Mailbox, OutOfMemory, Recording
from tilewright.runtime.program import Program

_MOST_BLOCKS = 2**31 - 1


def _started() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error('the CUDA bindings are missing; install the extra "tilewright[cuda]"') from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise Error("no NVIDIA driver is installed") from None
    if status:
        raise Error(f"the NVIDIA driver finds no GPU that it can use ({status.name})")
    if (version := driver.cuDriverGetVersion()[1]) < 13000:
        raise Error(
            f"the NVIDIA driver is for CUDA {version // 1000}; install release 580 or newer"
        )
    return driver


class CudaDriver(Driver):
    timed_repeats = 20

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        cu = self.cu = _started()
        if not 0 <= device.device_id < (count := self._checked(cu.cuDeviceGetCount)):
            raise Error(f"there are {count} NVIDIA GPU(s)")
        card = self._checked(cu.cuDeviceGet, device.device_id)
        self.name = self._checked(cu.cuDeviceGetName, 128, card).partition(b"\0")[0].decode()
        major, minor, self.processors = (
            self._checked(
                cu.cuDeviceGetAttribute,
                getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{x}"),
                card,
            )
            for x in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
            )
        )
        self.capability = 10 * major + minor
        self._context = self._checked(cu.cuDevicePrimaryCtxRetain, card)
        self.stream = self.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def _checked(self, function: Any, *args: Any) -> Any:
        status, *results = function(*args)
        if not status:
            return results[0] if results else None
        if status == self.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemory(f"{self.device} has no memory left")
        raise Error(f"{self.device}: {function.__name__} failed with {status.name}")

    def __enter__(self) -> None:
        """Makes it this thread's device, for a while: the caller may be using another."""
        self._checked(self.cu.cuCtxPushCurrent, self._context)

    def __exit__(self, *exception: object) -> None:
        self.cu.cuCtxPopCurrent()

    def call(self, function: Any, *args: Any) -> Any:
        if self.cu.cuCtxGetCurrent()[1] == self._context:
            return self._checked(function, *args)
        with self:
            return self._checked(function, *args)

    def release_with(self, owner: object, function: Any, handle: Any) -> None:
        def release() -> None:
            with suppress(Error):
                self.call(function, handle)

        weakref.finalize(owner, release).atexit = False

    def allocate(self, nbytes: int) -> int:
        return int(self.call(self.cu.cuMemAlloc, nbytes))

    def free(self, address: int) -> None:
        self.call(self.cu.cuMemFree, address)

    def write(self, address: int, source: Array) -> None:
        self.call(
            self.cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.nbytes, self.stream
        )
        # If the source is page-locked, it has not been read yet.
        self.finish()

    def read(self, target: Array, address: int) -> None:
        self.call(
            self.cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, self.stream
        )
        self.finish()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.call(self.cu.cuMemcpyDtoDAsync, target, source, nbytes, self.stream)

    def load(self, program: Program, owner: object) -> list[Any]:
        """Machine code serves its own generation. For later ones, the driver compiles the PTX."""
        code, cu, modules = program.manifest.device, self.cu, {}
        assert code is not None
        if self.capability < code.capability:
            raise Error(
                f"the model needs sm_{code.capability}, and {self.name} is sm_{self.capability};"
                " compile it again here"
            )
        form = "cubin" if self.capability // 10 == code.capability // 10 else "ptx"
        for name in dict.fromkeys(kernel.file for kernel in code.kernels):
            image = np.frombuffer(bytes(program.files[f"{name}.{form}"]) + b"\0", np.uint8).copy()
            modules[name] = self.call(cu.cuModuleLoadData, image.ctypes.data)
            self.release_with(owner, cu.cuModuleUnload, modules[name])
        functions, attributes = [], cu.CUfunction_attribute
        for kernel in code.kernels:
            function = self.call(cu.cuModuleGetFunction, modules[kernel.file], kernel.name.encode())
            if kernel.pool_bytes:
                most = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self.call(cu.cuFuncSetAttribute, function, most, kernel.pool_bytes)
            functions.append(function)
        return functions

    def launch(self, launch: Launch) -> None:
        table, kernel = _parameters(launch), launch.kernel
        sizes = launch.blocks, 1, 1, kernel.threads, 1, 1, kernel.pool_bytes
        self.call(
            self.cu.cuLaunchKernel, launch.function, *sizes, self.stream, table.ctypes.data, 0
        )

    def mailbox(self, words: int) -> Mailbox:
        return _HostMailbox(self, words)

    def finish(self) -> None:
        self.call(self.cu.cuStreamSynchronize, self.stream)

    def finish_stream(self, stream: int) -> None:
        """Waits for another library's work."""
        self.call(self.cu.cuStreamSynchronize, stream)

    def finish_others(self) -> None:
        self.call(self.cu.cuCtxSynchronize)

    def record(self, launches: Sequence[Launch]) -> Recording:
        return _Graph(self, launches) if launches else Recording(self, ())


def _parameters(launch: Launch) -> Array:
    """Pointers to the arguments, and then the arguments. The driver copies them at once."""
    if launch.blocks > _MOST_BLOCKS:
        raise Error(f"a tensor is too large: it needs {launch.blocks:,} blocks of threads")
    count = len(launch.arguments)
    table = np.empty(2 * count, np.uint64)
    first = table.ctypes.data + 8 * count
    table[:] = [*range(first, first + 8 * count, 8), *launch.arguments]
    return table


class _HostMailbox(Mailbox):
    """Kernels write straight to the host's memory, so that reading it takes no copy."""

    def __init__(self, driver: CudaDriver, words: int) -> None:
        self._driver, self.address = driver, int(driver.call(driver.cu.cuMemAllocHost, 8 * words))
        driver.release_with(self, driver.cu.cuMemFreeHost, self.address)
        self._words = (ctypes.c_int64 * words).from_address(self.address)
        self.clear()

    def read(self) -> list[int]:
        self._driver.finish()
        return self._words[:]

    def clear(self) -> None:
        ctypes.memset(self.address, 0, ctypes.sizeof(self._words))


class _Graph(Recording):
    """One CUDA graph, in which each kernel follows the one before."""

    driver: CudaDriver

    def __init__(self, driver: CudaDriver, launches: Sequence[Launch]) -> None:
        super().__init__(driver, launches)
        cu, self._nodes = driver.cu, list[Any]()
        # Nodes can be changed only while the graph that they came from exists.
        graph = driver.call(cu.cuGraphCreate, 0)
        driver.release_with(self, cu.cuGraphDestroy, graph)
        for launch in launches:
            self._nodes.append(self._with_node(launch, cu.cuGraphAddKernelNode, graph, [], 0))
            if len(self._nodes) > 1:
                edge = cu.CUgraphEdgeData()
                if launch.kernel.waits:
                    edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                    edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
                ends = self._nodes[-2:-1], self._nodes[-1:]
                driver.call(cu.cuGraphAddDependencies, graph, *ends, [edge], 1)
        self._executable = driver.call(cu.cuGraphInstantiate, graph, 0)
        driver.release_with(self, cu.cuGraphExecDestroy, self._executable)

    def _with_node(self, launch: Launch, function: Any, *args: Any) -> Any:
        node, table = self.driver.cu.CUDA_KERNEL_NODE_PARAMS(), _parameters(launch)
        node.func, node.kernelParams = launch.function, table.ctypes.data
        node.gridDimX, node.blockDimX = launch.blocks, launch.kernel.threads
        node.sharedMemBytes = launch.kernel.pool_bytes
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        return self.driver.call(function, *args, node)

    def replace(self, position: int, launch: Launch) -> None:
        change = self.driver.cu.cuGraphExecKernelNodeSetParams
        self._with_node(launch, change, self._executable, self._nodes[position])
        super().replace(position, launch)

    def run(self) -> None:
        self.driver.call(self.driver.cu.cuGraphLaunch, self._executable, self.driver.stream)
