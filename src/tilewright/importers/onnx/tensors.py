"""Reads ONNX element types and stored tensors, mapping external data instead of copying it."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tilewright.errors import Error
from tilewright.graph.ir import Node
from tilewright.loop import primitives
from tilewright.loop.evaluate import Array

_DTYPES = {
    int(code): name
    for code in onnx.helper.get_all_tensor_dtypes()
    if (name := onnx.helper.tensor_dtype_to_np_dtype(code).name) in primitives.DTYPES
}


def dtype_of(code: int) -> str:
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code).lower() if known else str(code)
        raise Error(f"the element type {name} is not supported")
    return _DTYPES[code]


def type_proto(node: Node) -> onnx.TypeProto:
    code = next(code for code, name in _DTYPES.items() if name == node.dtype)
    shape = [int(size) if isinstance(size, int) else str(size) for size in node.shape]
    return onnx.helper.make_tensor_type_proto(code, shape)


class TensorReader:
    """`path` is the model's file, if it came from one."""

    def __init__(self, path: Path | None) -> None:
        self._path, self.elements = path, 0
        self._files: dict[str, Array] = {}

    def read(self, tensor: onnx.TensorProto) -> Array:
        try:
            dtype = dtype_of(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise Error("it has a negative size")
            is_outside = tensor.data_location == onnx.TensorProto.EXTERNAL
            array = (
                self._read_external(tensor, dtype) if is_outside else numpy_helper.to_array(tensor)
            )
        except (Error, ValueError) as error:
            raise Error(f"cannot read the tensor {tensor.name!r}: {error}") from None
        self.elements += array.size
        return array

    def _read_external(self, tensor: onnx.TensorProto, dtype: str) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, start = entries.get("location", ""), int(entries.get("offset", 0))
        nbytes = -(-math.prod(tensor.dims) * primitives.bits(dtype) // 8)
        if int(entries.get("length", nbytes)) != nbytes or start < 0:
            raise Error(f"its offset or length in {location!r} does not match its shape")
        if location not in self._files:
            self._files[location] = self._map(location)
        data = self._files[location][start : start + nbytes]
        if len(data) < nbytes:
            raise Error(f"its data file {location!r} is cut short; copy or export it again")
        if primitives.bits(dtype) < 8:
            packed = onnx.TensorProto(
                data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()
            )
            return numpy_helper.to_array(packed)
        return data.view(dtype).reshape(tensor.dims)

    def _map(self, location: str) -> Array:
        if self._path is None:
            raise Error(f"its data is in the file {location!r}; pass the model's path instead")
        file = self._path.parent / location
        # Model hubs link both files into one other folder, so the real model's folder counts too.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        if not any(Path(os.path.realpath(file)).is_relative_to(folder) for folder in folders):
            raise Error(f"its data file {location!r} lies outside the model's folder")
        if not file.is_file():
            raise Error(f"its data file {str(file)!r} is missing; it belongs beside the model")
        try:
            if file.stat().st_size == 0:
                return np.empty(0, np.uint8)
            return np.asarray(np.memmap(file, np.uint8, "r"))
        except OSError as error:
            raise Error(f"cannot open its data file {str(file)!r}: {error.strerror}") from None
