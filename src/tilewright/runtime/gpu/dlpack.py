"""DLPack capsules for memory that NumPy cannot reach."""

import ctypes
import functools
import re
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.devices import CPU, Device
from tilewright.runtime.dtypes import numpy_dtype

_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
_TYPES = {"bool": (6, 8), "float8_e4m3fn": (10, 8), "float8_e4m3fnuz": (11, 8)}
_TYPES |= {"float8_e5m2": (12, 8), "float8_e5m2fnuz": (13, 8), "float8_e8m0fnu": (14, 8)}
for (
    _name
) in "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 bfloat16".split():
    _kind, _bits, _ = re.split(r"(\d+)", _name)
    _TYPES[_name] = _CODES[_kind], int(_bits)
_NAMES = {code: name for name, code in _TYPES.items()}

_device = functools.cache(Device)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Exchange(ctypes.Structure):
    """The C functions that a library may offer for its tensors."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Tensor))),
        (
            "current_stream",
            ctypes.PYFUNCTYPE(
                ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_uint64)
            ),
        ),
    )


class View(NamedTuple):
    """`strides` count elements, and are None if it is dense."""

    device: Device
    address: int
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_pointer_in(capsule, b"dltensor"))


def device_of(capsule: Any) -> Device:
    try:
        tensor = _tensor_in(capsule)
    except ValueError:
        return CPU  # NumPy reads the other kinds of capsule, or says what is wrong.
    return Device(tensor.device_type, tensor.device_id)


def read_capsule(capsule: Any) -> View:
    """The memory lasts while the capsule is kept: unused, it frees that itself."""
    return _view_of(_tensor_in(capsule))


@functools.lru_cache(maxsize=64)
def _exchange_for(kind: type) -> _Exchange | None:
    """A subclass may keep its data elsewhere, so it does not inherit this."""
    capsule = vars(kind).get("__dlpack_c_exchange_api__")
    if type(capsule).__name__ != "PyCapsule":
        return None
    exchange = _Exchange.from_address(_pointer_in(capsule, b"dlpack_exchange_api"))
    return exchange if exchange.major == 1 and exchange.describe else None


def peek(value: Any) -> tuple[View, int] | None:
    """A tensor and the stream that writes it, if its library has a way that needs no capsule."""
    if (exchange := _exchange_for(type(value))) is None:  # type: ignore[arg-type]
        return None
    exchange.describe(value, tensor := _Tensor())
    exchange.current_stream(tensor.device_type, tensor.device_id, stream := ctypes.c_uint64())
    return _view_of(tensor), stream.value


def _view_of(tensor: _Tensor) -> View:
    if tensor.lanes != 1 or (dtype := _NAMES.get((tensor.code, tensor.bits))) is None:
        raise Error(f"DLPack's element type {tensor.code}, of {tensor.bits} bits, is not supported")
    shape, strides, step = tuple(tensor.shape[: tensor.ndim]), None, 1
    for axis in reversed(range(tensor.ndim) if tensor.strides and all(shape) else ()):
        if shape[axis] != 1 and tensor.strides[axis] != step:
            strides = tuple(tensor.strides[: tensor.ndim])
        step *= shape[axis]
    device = _device(tensor.device_type, tensor.device_id)
    return View(device, tensor.data + tensor.byte_offset, shape, dtype, strides)


class _Memory:
    def __init__(self, view: View, owner: object) -> None:
        self.owner, size = owner, numpy_dtype(view.dtype).itemsize
        self.__array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides and tuple(step * size for step in view.strides),
            "typestr": f"<u{size}" if size > 1 else "|u1",
            "data": (view.address, False),
        }


def write_capsule(view: View, owner: object) -> Any:
    """NumPy makes it, and keeps `owner` until it is freed. It never reads the memory."""
    if view.dtype not in _TYPES:
        raise BufferError(f"DLPack has no element type for {view.dtype}")
    capsule = np.asarray(_Memory(view, owner)).__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = view.device.device_type, view.device.device_id
    tensor.code, tensor.bits = _TYPES[view.dtype]
    return capsule
