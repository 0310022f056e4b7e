"""Tilewright compiles deep-learning models to native code."""

from typing import TYPE_CHECKING, Any

from tilewright.errors import Error, TuningWarning
from tilewright.runtime.model import Model, load

if TYPE_CHECKING:
    from tilewright.compression.model import compress
    from tilewright.pipeline import compile
    from tilewright.tuning.model import tune

__all__ = ["Error", "Model", "TuningWarning", "compile", "compress", "load", "tune"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """The compiler is imported on first use, so that running a saved model never pays for it."""
    if name == "compile":
        from tilewright.pipeline import compile

        return compile
    if name == "compress":
        from tilewright.compression.model import compress

        return compress
    if name == "tune":
        from tilewright.tuning.model import tune

        return tune
    raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
