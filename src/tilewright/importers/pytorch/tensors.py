"""Torch's tensors and element types, as NumPy's."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tilewright.errors import Error
from tilewright.loop import primitives
from tilewright.loop.evaluate import Array

_SCALARS = {
    "bool": (bool, torch.SymBool),
    "int64": (int, torch.SymInt),
    "float64": (float, torch.SymFloat),
}


def dtype_of(value: Any) -> str:
    """The element type of a tensor or of a number, which may be symbolic."""
    for name, kinds in _SCALARS.items():
        if isinstance(value, kinds):
            return name
    return primitives.supported(str(value.dtype).removeprefix("torch."))


def device_of(module: Any) -> Any:
    return next((weight.device for weight in module.parameters()), "cpu")


def to_array(tensor: Any) -> Array:
    with suppress(RuntimeError, TypeError):
        # The usual case, which a call with live weights meets hundreds of times.
        if tensor.dtype is torch.float32:
            return tensor.numpy()  # type: ignore[no-any-return]
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Error("a tensor is sparse, or on the meta device; give dense tensors with values")
    dense = tensor.detach().cpu().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(dense.view(torch.int16).numpy()).view(dtype_of(tensor))
    return np.asarray(dense.numpy(), dtype_of(tensor))


def to_tensor(array: Array) -> Any:
    # NumPy works a name out slowly, so the kind comes first.
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
