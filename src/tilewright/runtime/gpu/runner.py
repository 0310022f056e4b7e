"""Runs a program whose kernels are on a GPU."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tilewright.runtime.context import Array
from tilewright.runtime.devices import Device, driver_for
from tilewright.runtime.gpu.arrays import DeviceArray, placed
from tilewright.runtime.gpu.context import DeviceContext, Loaded
from tilewright.runtime.program import Program
from tilewright.runtime.runners import Runner, Tensor

Result = TypeVar("Result")


class DeviceRunner(Runner):
    """It loads the program onto each device when that is first needed."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._loaded: dict[Device, tuple[Loaded, list[DeviceContext]]] = {}
        self._lock = threading.Lock()
        self._dtypes = [spec.dtype for spec in self.manifest.outputs]

    def _on(self, device: Device) -> tuple[Loaded, list[DeviceContext]]:
        driver = driver_for(device)
        if device not in self._loaded:
            with self._lock:
                self._loaded[device] = self._loaded.get(device) or (
                    Loaded(self.program, driver),
                    [],
                )
        return self._loaded[device]

    def _with_context(
        self,
        inputs: Sequence[Tensor],
        out: Mapping[int, Tensor],
        use: Callable[[DeviceContext, list[DeviceArray]], Result],
    ) -> Result:
        loaded, idle = self._on(device := self.device_for([*inputs, *out.values()]))
        try:
            context = idle.pop()
        except IndexError:
            context = DeviceContext(loaded)
        try:
            context.bind(inputs)
            tensors = [placed(x, device) for x in inputs]
            outputs = [
                self.output_on(device, shape, self._dtypes[position], out.get(position), tensors)
                for position, (shape, _) in enumerate(context.outputs)
            ]
            return use(context, tensors + outputs)
        finally:
            idle.append(context)

    def compute(self, inputs: Sequence[Tensor], out: Mapping[int, Tensor]) -> list[Tensor]:
        return self._with_context(inputs, out, self._results)

    def _results(self, context: DeviceContext, tensors: list[DeviceArray]) -> list[Tensor]:
        context.run(tensors)
        results: list[Tensor] = list(tensors[len(self.manifest.inputs) :])
        for position in context.late_outputs:
            results[position] = context.late_output(position)
        return results

    def time_steps(self, inputs: Sequence[Any]) -> Array:
        return self._with_context(self.tensors(inputs), {}, DeviceContext.run_timed)

    def bind(self, tensors: Sequence[Any]) -> Callable[[], object]:
        """Arrays that kernels can use as they are get a context, and a recording, of their own."""
        count, device = len(self.manifest.inputs), self.device_for(tensors)
        if all(isinstance(x, DeviceArray) and x.device == device and x.is_plain() for x in tensors):
            context, own = DeviceContext(self._on(device)[0]), list(tensors)
            context.bind(self.tensors(own[:count]))
            if [(x.shape, x.dtype) for x in own[count:]] == [
                (x, y.name) for x, y in context.outputs
            ]:
                return lambda: context.run(own)
        return super().bind(tensors)
