"""`tvm.testing`. The decorators need pytest, which is imported when one is used."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.runtime import system
from tilewright.runtime.devices import Device, device

Decorator = Callable[[Any], Any]


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """Shapes must be equal too."""
    actual, desired = np.asarray(actual), np.asarray(desired)
    np.testing.assert_equal(actual.shape, desired.shape)
    np.testing.assert_allclose(actual, desired, rtol=rtol, atol=atol)


def device_enabled(target: Any) -> bool:
    return device(target).exist


def enabled_targets() -> list[tuple[str, Device]]:
    return [(name, device(name)) for name in ("llvm", "cuda", "opencl") if device_enabled(name)]


def _skip_unless(is_met: bool, reason: str) -> Any:
    import pytest

    return pytest.mark.skipif(not is_met, reason=f"needs {reason}")


def requires_device(name: str) -> Decorator:
    return lambda test: _skip_unless(device_enabled(name), f"a {name} device")(test)


def requires_x86(test: Any) -> Any:
    return _skip_unless(system.machine() == "x86_64", "an x86 processor")(test)


def uses_gpu(test: Any) -> Any:
    """Such a test runs on whatever targets are enabled."""
    return test


def parametrize_targets(*targets: Any) -> Any:
    """Gives a test its `target`, and `dev` if it takes that. Bare, it takes all enabled ones."""
    import pytest

    if len(targets) == 1 and callable(targets[0]):
        return parametrize_targets(*dict(enabled_targets()))(targets[0])

    def decorate(test: Any) -> Any:
        names = [name for name in ("target", "dev") if name in inspect.signature(test).parameters]
        cases = [
            pytest.param(
                *(target if name == "target" else device(target) for name in names),
                marks=_skip_unless(device_enabled(target), f"a {target} device"),
                id=str(target),
            )
            for target in targets
        ]
        return pytest.mark.parametrize(names, cases)(test)

    return decorate


def parameter(*values: Any, ids: Any = None) -> Any:
    import pytest

    return pytest.fixture(params=values, ids=ids)(lambda request: request.param)


def main() -> None:
    """Runs the tests of the calling file."""
    import pytest

    sys.exit(pytest.main([inspect.stack()[1].filename, *sys.argv[1:]]))
