"""Tilewright compiles deep-learning models to native code."""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error, TuningWarning
from tilewright.runtime.model import Model, load

if TYPE_CHECKING:
    from tilewright.compression.model import compress
    from tilewright.deploy.library import export
    from tilewright.inspecting.profile import inspect
    from tilewright.pipeline import compile
    from tilewright.remote.client import connect
    from tilewright.tuning.model import tune

__all__ = [
    "Error",
    "Model",
    "TuningWarning",
    "compile",
    "compress",
    "connect",
    "export",
    "inspect",
    "load",
    "tune",
]
__version__ = "0.1.0"
_HOMES = {
    "compile": "pipeline",
    "compress": "compression.model",
    "connect": "remote.client",
    "export": "deploy.library",
    "inspect": "inspecting.profile",
    "tune": "tuning.model",
}


def __getattr__(name: str) -> Any:
    """The compiler is imported on first use, so that running a saved model never pays for it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tilewright.{_HOMES[name]}"), name)
