"""DLPack capsules for memory that NumPy cannot reach."""

import ctypes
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
    tensor = _tensor_in(capsule)
    if tensor.lanes != 1 or (dtype := _NAMES.get((tensor.code, tensor.bits))) is None:
        raise Error(f"DLPack's element type {tensor.code}, of {tensor.bits} bits, is not supported")
    shape, strides, step = tuple(tensor.shape[: tensor.ndim]), None, 1
    for axis in reversed(range(tensor.ndim) if tensor.strides and all(shape) else ()):
        if shape[axis] != 1 and tensor.strides[axis] != step:
            strides = tuple(tensor.strides[: tensor.ndim])
        step *= shape[axis]
    return View(device_of(capsule), tensor.data + tensor.byte_offset, shape, dtype, strides)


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
