"""Other engines, set up for their lowest float32 latency, and with their usage reporting off."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.context import Array
from tilewright.runtime.engines.onnxruntime import session

Feed = Mapping[str, Array]
Runner = Callable[[], Sequence[Array]]


def import_optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Error(f"{name} is not installed; run `pip install {name}`") from None


def _onnxruntime(path: Path, feed: Feed, threads: int) -> Runner:
    loaded = session(path, threads)
    return lambda: loaded.run(None, feed)


def _openvino(path: Path, feed: Feed, threads: int) -> Runner:
    # Without this module OpenVINO uses its own silent stand-in.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    core = import_optional("openvino").Core()
    model = core.read_model(path)
    # Left alone, it computes in bfloat16 on processors that have it.
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    compiled = core.compile_model(model, "CPU", {**options, "INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


PEERS = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def peer_runner(name: str, path: Path, feed: Feed, threads: int) -> Runner:
    """A function that runs the ONNX file on `feed`. It has run once."""
    try:
        run = PEERS[name](path, feed, threads)
        run()
    except Error:
        raise
    except Exception as error:  # Each engine has exception types of its own.
        raise Error(f"{name} cannot run {path}: {' '.join(str(error).split())}") from None
    return run
