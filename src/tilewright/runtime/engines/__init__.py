"""Other engines, which are given parts of a graph as ONNX, and only when a target names one."""

from tilewright.errors import Error
from tilewright.runtime.engines.engine import Engine
from tilewright.runtime.engines.onnxruntime import OnnxRuntime
from tilewright.runtime.engines.tensorrt import TensorRt

_ENGINES: dict[str, type[Engine]] = {"onnxruntime": OnnxRuntime, "tensorrt": TensorRt}


def engine_named(name: str) -> type[Engine]:
    if name not in _ENGINES:
        raise Error(f"the engine {name!r} needs a newer Tilewright")
    return _ENGINES[name]
