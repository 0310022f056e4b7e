"""The mutable arrays that the graph executor and hand-built kernels take."""

from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.context import Array
from tilewright.runtime.devices import CPU, Device, driver_for
from tilewright.runtime.dtypes import holds_numbers, numpy_dtype

_ALIGNMENT = 64


class NDArray:
    """A handle on memory. `numpy()` gives a copy, while DLPack shares it."""

    device = CPU

    def __init__(self, array: Array) -> None:
        self.array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> str:
        return str(self.array.dtype.name)

    def is_plain(self) -> bool:
        """Whether kernels can use it as it is."""
        flags = self.array.flags
        return flags.c_contiguous and flags.aligned and flags.writeable

    def overlaps(self, other: "NDArray") -> bool:
        return other.device.is_cpu and np.may_share_memory(self.array, other.array)

    def numpy(self) -> Array:
        return np.array(self.array, order="C")

    asnumpy = numpy

    def copyfrom(self, source_array: Any) -> "NDArray":
        """Converts the type, as assigning to a NumPy array does, but never broadcasts."""
        source = as_numpy(source_array)
        self._require_shape(source.shape)
        if not self.array.flags.writeable:
            raise Error("this array is read-only")
        self.array[...] = source
        return self

    def _require_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise Error(f"cannot copy an array of shape {shape} into one of shape {self.shape}")

    def copyto(self, target: "NDArray | Device") -> "NDArray":
        return array(self, target) if isinstance(target, Device) else target.copyfrom(self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.array[key] = as_numpy(value)

    def same_as(self, other: object) -> bool:
        return isinstance(other, NDArray) and other.array is self.array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    to_dlpack = __dlpack__

    def __repr__(self) -> str:
        return f"<NDArray shape={self.shape}, {self.device}>\n{self.array!r}"


class DistantArray(NDArray):
    """Its memory is out of NumPy's reach, so a subclass copies it in `numpy` and `copyfrom`."""

    def asnumpy(self) -> Array:
        return self.numpy()

    @property
    def array(self) -> Array:  # type: ignore[override]
        """A copy, so it cannot be written."""
        copy = self.numpy()
        copy.flags.writeable = False
        return copy

    def __setitem__(self, key: Any, value: Any) -> None:
        changed = self.numpy()
        changed[key] = as_numpy(value)
        self.copyfrom(changed)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device} reaches NumPy only as a copy")
        return np.asarray(self.numpy(), dtype)


def require_plain_sign(tensor: Any) -> Any:
    """Torch may negate a tensor only by a flag, which DLPack drops."""
    if hasattr(tensor, "is_neg") and tensor.is_neg():
        raise ValueError("it is a negated view; pass its resolve_neg()")
    return tensor


def as_numpy(value: Any) -> Array:
    """A view where there can be one."""
    if isinstance(value, NDArray):
        return value.array
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    try:
        result = np.from_dlpack(require_plain_sign(value)) if is_foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"cannot read a {type(value).__name__} as an array on the CPU: {error}"
        ) from None
    if not holds_numbers(result.dtype):
        raise Error(f"an array of numbers is needed, not {type(value).__name__} of {result.dtype}")
    return result


def as_array(value: Any, what: str) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, NDArray):
        return value.array if value.device.is_cpu else value.numpy()
    if not hasattr(value, "__dlpack__"):
        raise Error(f"{what} is a {type(value).__name__}; pass a NumPy array or a DLPack tensor")
    try:
        return np.from_dlpack(require_plain_sign(value))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{what} cannot be read as an array on the CPU: {error}") from None


def dtype_name(dtype: Any) -> str:
    try:
        return str(numpy_dtype(dtype).name)
    except TypeError:
        raise Error(f"{dtype!r} is not an element type") from None


def empty(shape: Any, dtype: str = "float32", device: Device = CPU) -> NDArray:
    """Zeros, aligned so that no vector straddles two cache lines."""
    device.require()
    sizes, dtype = tuple(map(int, np.atleast_1d(shape))), dtype_name(dtype)
    if min(sizes, default=0) < 0:
        raise Error(f"the shape {sizes} has a negative size")
    nbytes = int(np.prod(sizes, dtype=object)) * np.dtype(dtype).itemsize
    memory = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    zeros = memory[start : start + nbytes].view(dtype).reshape(sizes)
    return NDArray(zeros) if device.is_cpu else array(zeros, device)


def array(arr: Any, device: Device = CPU) -> NDArray:
    source = handle_on(arr)
    made = (
        empty(source.shape, source.dtype)
        if device.is_cpu
        else device.allocate(source.shape, source.dtype)
    )
    return made.copyfrom(source)


class _Capsule:
    def __init__(self, capsule: Any, device: Device) -> None:
        self.__dlpack__ = lambda **options: capsule
        self.__dlpack_device__ = lambda: (device.device_type, device.device_id)


def handle_on(value: Any) -> NDArray:
    """Shares an array's memory, on whichever device that is."""
    from tilewright.runtime.gpu.arrays import on_any_device

    shared = on_any_device(value)
    return shared if isinstance(shared, NDArray) else NDArray(shared)


def from_dlpack(tensor: Any) -> NDArray:
    """Shares the memory of a tensor or of a DLPack capsule."""
    from tilewright.runtime.gpu.dlpack import device_of

    is_capsule = type(tensor).__name__ == "PyCapsule"
    shared = handle_on(_Capsule(tensor, device_of(tensor)) if is_capsule else tensor)
    if not shared.device.is_cpu:
        # Whatever writes it is over before this returns, as for any other array of ours.
        driver_for(shared.device).finish_others()
    return shared
