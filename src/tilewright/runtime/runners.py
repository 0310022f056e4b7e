"""What a model asks of whatever runs its program, and what those beyond the CPU's own share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.context import Array, symbolic_sizes
from tilewright.runtime.devices import Device
from tilewright.runtime.gpu.arrays import ALIGNMENT, DeviceArray, on_cuda, placed
from tilewright.runtime.ndarray import as_array
from tilewright.runtime.program import Program

Tensor: TypeAlias = Array | DeviceArray


def dtype_of(tensor: Tensor) -> str:
    return tensor.dtype if isinstance(tensor, DeviceArray) else str(tensor.dtype.name)


class Runner:
    """`compute` leaves its results wherever it made them, and may use the arrays in `out`."""

    def __init__(self, program: Program) -> None:
        self.program, self.manifest, self.device = program, program.manifest, program.device

    def compute(self, inputs: Sequence[Tensor], out: Mapping[int, Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def time_steps(self, inputs: Sequence[Any]) -> Array:
        """Runs once, and gives each step's seconds."""
        raise NotImplementedError

    def bind(self, tensors: Sequence[Any]) -> Callable[[], object]:
        inputs, outputs = tensors[: len(self.manifest.inputs)], tensors[len(self.manifest.inputs) :]
        out = {spec.name: x for spec, x in zip(self.manifest.outputs, outputs, strict=True)}
        return lambda: self.execute(inputs, out)

    def execute(self, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> list[Any]:
        """Results are on the GPU if an input was, and otherwise NumPy arrays."""
        tensors, given = self.tensors(inputs), self._given(out)
        results: list[Any] = self.compute(tensors, given)
        home = (
            self.device_for(tensors) if any(isinstance(x, DeviceArray) for x in tensors) else None
        )
        for position, own in given.items():
            result, name = results[position], self.manifest.outputs[position].name
            if (own.shape, dtype_of(own)) != (result.shape, dtype_of(result)):
                raise wrong_output(name, dtype_of(result), result.shape)
        for position, result in enumerate(results):
            if (own := given.get(position)) is None:  # type: ignore[assignment]
                results[position] = placed(result, home) if home else as_array(result, "a result")
                continue
            if isinstance(own, DeviceArray) and own is not result:
                own.copyfrom(result)
            elif isinstance(own, np.ndarray):
                own[...] = as_array(result, "a result")
            results[position] = own
        return results

    def device_for(self, tensors: Sequence[Tensor]) -> Device:
        """Of several GPUs, the one that the inputs are on."""
        for x in tensors:
            if isinstance(x, DeviceArray) and x.device.device_type == self.device.device_type:
                return x.device
        return self.device

    def _tensor(self, value: Any, what: str) -> Tensor:
        if self.device.is_cpu:
            return as_array(value, what)
        return value if isinstance(value, DeviceArray) else on_cuda(value) or as_array(value, what)

    def tensors(self, inputs: Sequence[Any]) -> list[Tensor]:
        tensors = []
        for value, spec in zip(inputs, self.manifest.inputs, strict=True):
            tensors.append(self._tensor(value, f"input {spec.name!r}"))
            if dtype_of(tensors[-1]) != spec.dtype:
                raise Error(
                    f"input {spec.name!r} is {dtype_of(tensors[-1])}; the model takes {spec}"
                )
        return tensors

    def sizes(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        return symbolic_sizes(self.manifest.inputs, [x.shape for x in tensors])

    def require_outputs(self, out: Any) -> None:
        names = [spec.name for spec in self.manifest.outputs]
        if not isinstance(out, Mapping) or out.keys() - set(names):
            raise Error(f"`out` must be a dict whose keys are among the outputs {names}")
        if late := [names[k] for k in self.manifest.late_outputs if names[k] in out]:
            raise Error(
                f"the size of the output {late[0]!r} comes from data, so `out` cannot hold it"
            )

    def _given(self, out: Mapping[str, Any] | None) -> dict[int, Tensor]:
        given: dict[int, Tensor] = {}
        if out is None:
            return given
        self.require_outputs(out)
        for position, spec in enumerate(self.manifest.outputs):
            if spec.name not in out:
                continue
            own = self._tensor(out[spec.name], what := f"out[{spec.name!r}]")
            if not (
                own.view.strides is None if isinstance(own, DeviceArray) else own.flags.writeable
            ):
                raise Error(f"{what} must be writable, and on a GPU contiguous")
            if any(_overlap(own, other) for other in given.values()):
                raise Error(f"{what} overlaps another output")
            given[position] = own
        return given

    def output_on(
        self,
        device: Device,
        shape: tuple[int, ...],
        dtype: str,
        given: Tensor | None,
        inputs: Sequence[Tensor],
        alignment: int = ALIGNMENT,
    ) -> DeviceArray:
        """Kernels write an output while they still read the inputs, so the two must be apart."""
        if (
            isinstance(given, DeviceArray)
            and given.is_plain(alignment)
            and not any(map(given.overlaps, inputs))
        ):
            if (given.device, given.shape, given.dtype) == (device, shape, dtype):
                return given
        return DeviceArray.unset(shape, dtype, device)


def _overlap(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, DeviceArray):
        return first.overlaps(second)
    return isinstance(second, np.ndarray) and bool(np.shares_memory(first, second))


def wrong_output(name: str, dtype: object, shape: Sequence[int]) -> Error:
    return Error(f"out[{name!r}] must be a writable {dtype} array of shape {list(shape)}")
