"""ONNX Runtime's CPU provider, with its usage reporting off."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.engines.engine import Engine
from tilewright.runtime.ndarray import as_array
from tilewright.runtime.program import ONNX_FILE
from tilewright.runtime.runners import Tensor


def _module() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise Error("onnxruntime is not installed; run `pip install onnxruntime`") from None
    return onnxruntime


def session(model: bytes | os.PathLike[str], threads: int, optimises: bool = True) -> Any:
    ort = _module()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimises:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxRuntime(Engine):
    @classmethod
    def refusal(cls, model: bytes) -> str | None:
        _module()
        try:
            loaded = session(model, 1, optimises=False)
        except Exception as error:  # It has exception types of its own.
            return str(error)
        types = [x.type for x in (*loaded.get_inputs(), *loaded.get_outputs())]
        narrow = [
            x for x in types if any(y in x for y in ("bfloat", "float8", "float4", "t4", "t2"))
        ]
        return f"NumPy cannot pass it a {narrow[0]}" if narrow else None

    @functools.cached_property
    def _session(self) -> Any:
        return session(bytes(self.program.files[ONNX_FILE]), self.threads)

    def compute(self, inputs: Sequence[Tensor], out: Mapping[int, Tensor]) -> list[Tensor]:
        specs = self.manifest.inputs
        feed = {
            x.name: np.asarray(as_array(y, x.name), order="C")
            for x, y in zip(specs, inputs, strict=True)
        }
        try:
            return list(self._session.run(None, feed))
        except Error:
            raise
        except Exception as error:
            raise Error(f"onnxruntime failed: {' '.join(str(error).split())}") from None
