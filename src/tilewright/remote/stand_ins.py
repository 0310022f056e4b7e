"""Objects that stand for a worker's devices, arrays, modules and models."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import Error
from tilewright.executor.module import BenchmarkResult, Module
from tilewright.runtime.context import Array
from tilewright.runtime.devices import Device
from tilewright.runtime.ndarray import DistantArray, NDArray, as_numpy
from tilewright.runtime.program import StepInfo, TensorSpec

if TYPE_CHECKING:
    from tilewright.remote.client import Session

# These take their arrays only to read them. Any other would write into a copy.
_READING = ("set_input", "run_from_inputs", "load_params", "share_params")


@dataclass(frozen=True, repr=False)
class RemoteDevice(Device):
    session: Session = None  # type: ignore[assignment]

    is_cpu = False

    def require(self) -> None:
        self.session.request("require", self)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.session.request("empty", shape, dtype, self)

    def __repr__(self) -> str:
        return f"{super().__repr__()} at {self.session.name}"


class _Handle:
    def __init__(self, session: Session, number: int) -> None:
        self.session, self.number = session, number

    def _call(self, name: str, /, *args: Any, **named: Any) -> Any:
        return self.session.request("call", self, name, args, named)

    def __del__(self) -> None:
        self.session.released.append(self.number)


class RemoteArray(_Handle, DistantArray):
    def __init__(
        self, session: Session, number: int, shape: list[int], dtype: str, device: list[int]
    ) -> None:
        super().__init__(session, number)
        self._shape, self._dtype = tuple(shape), dtype
        self.device = RemoteDevice(device[0], device[1], session)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> str:
        return self._dtype

    def numpy(self) -> Array:
        return self._call("numpy")  # type: ignore[no-any-return]

    def copyfrom(self, source_array: Any) -> RemoteArray:
        self._call("copyfrom", source_array)
        return self

    def same_as(self, other: object) -> bool:
        return _is_on(self.session, other) and bool(self._call("same_as", other))

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(f"an array on {self.device} cannot be shared; copy it with numpy()")


def _is_on(session: Session, value: object) -> bool:
    return isinstance(value, _Handle) and value.session is session


def _require_remote_arrays(session: Session, name: str, args: Sequence[Any]) -> None:
    if name not in _READING and any(
        isinstance(x, NDArray | np.ndarray) and not _is_on(session, x) for x in args
    ):
        raise Error(
            f"{name} needs arrays on {session.name}; make them with tvm.nd.array(x, remote.cpu())"
        )


class RemoteFunction(_Handle):
    name = "a function"

    def __call__(self, *args: Any) -> Any:
        _require_remote_arrays(self.session, self.name, args)
        return self._call("__call__", *args)


class RemoteModule(_Handle, Module):
    """A library, a kernel or an executor."""

    def __init__(
        self, session: Session, number: int, names: list[str], about: dict[str, str]
    ) -> None:
        super().__init__(session, number)
        self._names = names
        vars(self).update(about)

    def functions(self) -> dict[str, Callable[..., Any]]:
        return {name: partial(self._invoke, name) for name in self._names}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in vars(self).get("_names", ()):
            raise AttributeError(name)
        return partial(self._invoke, name)

    def _invoke(self, name: str, *args: Any, **named: Any) -> Any:
        args = tuple(getattr(x, "module", x) for x in args)
        if name == "get_output" and args[1:] and args[1] is not None:
            return args[1].copyfrom(self._call(name, args[0]))
        _require_remote_arrays(self.session, name, [*args, *named.values()])
        result = self._call(name, *args, **named)
        if name == "get_input_info":
            return {key: tuple(shape) for key, shape in result[0].items()}, result[1]
        return result

    def time_evaluator(self, func_name: str, dev: Device, *args: Any, **named: Any) -> Any:
        """The worker does the timing."""
        timer = self._call("time_evaluator", func_name, dev, *args, **named)
        timer.name = func_name
        return timer


class RemoteModel(_Handle):
    """It takes arrays, or remote arrays, and gives arrays."""

    def __init__(self, session: Session, number: int, *sides: list[Any]) -> None:
        super().__init__(session, number)
        self.inputs, self.outputs = (
            tuple(TensorSpec(name, dtype, tuple(shape)) for name, dtype, shape in side)
            for side in sides
        )

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        results = self._call("__call__", *inputs, **named)
        return tuple(results) if isinstance(results, list) else results

    def run(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return self._call("run", dict(feed))  # type: ignore[no-any-return]

    def time_steps(self, feed: Mapping[str, Any]) -> list[tuple[StepInfo, float]]:
        return [
            (StepInfo(*step), seconds) for step, seconds in self._call("time_steps", dict(feed))
        ]


_STAND_INS: dict[str, Any] = {
    "array handle": RemoteArray,
    "module": RemoteModule,
    "model": RemoteModel,
}


def unpack(session: Session, tag: str, content: Any) -> Any:
    if tag == "times":
        return BenchmarkResult(content)
    return (
        RemoteFunction(session, content)
        if tag == "function"
        else _STAND_INS[tag](session, *content)
    )


def pack(session: Session, value: Any) -> tuple[str, Any]:
    if isinstance(value, Device):
        if getattr(value, "session", None) is not session:
            raise Error(f"{value} is not a device of {session.name}; get one from that connection")
        return "device", [value.device_type, value.device_id]
    if isinstance(value, _Handle) and value.session is session:
        return "handle", value.number
    return "copy", as_numpy(value)
