"""Arrays in a GPU's memory."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.errors import Error
from tilewright.runtime.context import Array
from tilewright.runtime.devices import CPU, Device, driver_for
from tilewright.runtime.dtypes import numpy_dtype
from tilewright.runtime.gpu import dlpack
from tilewright.runtime.gpu.driver import Block
from tilewright.runtime.ndarray import DistantArray, NDArray, as_numpy, require_plain_sign

# Kernels read and write vectors of this size.
ALIGNMENT = 16


class DeviceArray(DistantArray):
    """`numpy()` copies it to the host. On CUDA, DLPack shares it with other libraries."""

    def __init__(self, view: dlpack.View, owner: object) -> None:
        self.view, self._owner = view, owner
        self.device, self.address = view.device, view.address

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    @staticmethod
    def unset(shape: tuple[int, ...], dtype: str, device: Device) -> "DeviceArray":
        block = Block(driver_for(device), math.prod(shape) * numpy_dtype(dtype).itemsize)
        return DeviceArray(dlpack.View(device, block.address, shape, dtype), block)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> str:
        return self.view.dtype

    def is_plain(self, alignment: int = ALIGNMENT) -> bool:
        return self.view.strides is None and self.address % alignment == 0

    def _span(self) -> tuple[int, int]:
        """Its first element in memory, and the one after its last, counted from `address`."""
        if self.view.strides is None:
            return 0, math.prod(self.shape)
        reaches = [
            step * (size - 1) for step, size in zip(self.view.strides, self.shape, strict=True)
        ]
        return sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + 1

    def overlaps(self, other: object) -> bool:
        def ends(array: DeviceArray) -> list[int]:
            return [array.address + x * numpy_dtype(array.dtype).itemsize for x in array._span()]

        if not isinstance(other, DeviceArray) or other.device != self.device:
            return False
        (start, end), (other_start, other_end) = ends(self), ends(other)
        return max(start, other_start) < min(end, other_end)

    def numpy(self) -> Array:
        (first, end), dtype = self._span(), numpy_dtype(self.dtype)
        flat = np.empty(end - first, f"u{dtype.itemsize}")
        if flat.size:
            driver_for(self.device).read(flat, self.address + first * dtype.itemsize)
        if self.view.strides is None:
            return flat.view(dtype).reshape(self.shape)
        steps = [step * dtype.itemsize for step in self.view.strides]
        return np.array(as_strided(flat[-first:], self.shape, steps), order="C").view(dtype)

    def copyfrom(self, source_array: Any) -> "DeviceArray":
        source, driver = on_any_device(source_array), driver_for(self.device)
        self._require_shape(tuple(source.shape))
        if self.view.strides is not None:
            raise Error("an array on a GPU can be written only if it is contiguous")
        is_alike = isinstance(source, DeviceArray) and source.view[2:] == self.view[2:]
        if not self.nbytes:
            return self
        if (
            is_alike
            and isinstance(source, DeviceArray)
            and source.device == self.device
            and not self.overlaps(source)
        ):
            driver.copy(self.address, source.address, self.nbytes)
            driver.finish()
        else:
            driver.write(self.address, np.asarray(as_numpy(source), numpy_dtype(self.dtype), "C"))
        return self

    def same_as(self, other: object) -> bool:
        return isinstance(other, DeviceArray) and other.view == self.view

    def __dlpack__(self, **options: Any) -> Any:
        """The work that wrote it is over, so the consumer's stream has nothing to wait for."""
        if options.get("dl_device") == (CPU.device_type, 0) and options.get("copy") is not False:
            return self.numpy().__dlpack__()
        if self.device.kind != "cuda":
            raise BufferError(f"an array on {self.device} cannot be shared; copy it with numpy()")
        shared = self.copyto(self.device) if options.get("copy") else self
        assert isinstance(shared, DeviceArray)
        if isinstance(shared._owner, Block):
            shared._owner.is_shared = True
        return dlpack.write_capsule(shared.view, shared)

    def __dlpack_device__(self) -> Any:
        return self.device.device_type, self.device.device_id

    to_dlpack = __dlpack__


def on_cuda(value: Any) -> DeviceArray | None:
    """Another library's tensor, with no copy. The work queued on it comes before any of ours."""
    if isinstance(value, np.ndarray | NDArray) or not hasattr(value, "__dlpack_device__"):
        return None
    driver: Any
    try:
        if found := dlpack.peek(value):
            if found[0].device.device_type != Device.kDLCUDA:
                return None
            require_plain_sign(value)
            driver = driver_for(found[0].device)
            driver.finish_stream(found[1])
            return DeviceArray(found[0], value)
        kind, number = value.__dlpack_device__()
        if kind != Device.kDLCUDA:
            return None
        require_plain_sign(value)
        driver = driver_for(Device(Device.kDLCUDA, int(number)))
        capsule = value.__dlpack__(stream=int(driver.stream))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(f"a {type(value).__name__} cannot be shared by DLPack: {reason}") from None
    return DeviceArray(dlpack.read_capsule(capsule), capsule)


def on_any_device(value: Any) -> DeviceArray | Array:
    """With no copy."""
    return value if isinstance(value, DeviceArray) else on_cuda(value) or as_numpy(value)


def placed(value: DeviceArray | Array, device: Device, alignment: int = ALIGNMENT) -> DeviceArray:
    """As kernels on `device` need it, which may take a copy."""
    if isinstance(value, DeviceArray) and value.device == device and value.is_plain(alignment):
        return value
    dtype = value.dtype if isinstance(value, DeviceArray) else value.dtype.name
    return DeviceArray.unset(value.shape, dtype, device).copyfrom(value)
