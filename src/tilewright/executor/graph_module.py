"""The graph executor: inputs and outputs are held between calls, and weights can be replaced."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.errors import Error
from tilewright.executor.module import BenchmarkResult, Module
from tilewright.runtime import ndarray
from tilewright.runtime import params as blob
from tilewright.runtime.context import Array
from tilewright.runtime.devices import Device
from tilewright.runtime.gpu.arrays import on_any_device
from tilewright.runtime.ndarray import NDArray, as_numpy
from tilewright.runtime.program import TensorSpec

if TYPE_CHECKING:
    from tilewright.executor.library import Library

_FUNCTIONS = (
    *("run", "set_input", "get_input", "get_output", "get_input_index", "get_input_info"),
    *("get_num_inputs", "get_num_outputs", "load_params", "share_params", "run_from_inputs"),
    *("set_input_zero_copy", "set_output_zero_copy"),
)


class Map(dict[Any, Any]):
    pass


class ShapeTuple(tuple[int, ...]):
    pass


class String(str):
    pass


def _blank(spec: TensorSpec, device: Device) -> NDArray:
    return ndarray.empty([n if isinstance(n, int) else 1 for n in spec.shape], spec.dtype, device)


def _memory(handle: NDArray) -> Any:
    return handle.array if handle.device.is_cpu else handle


def _have_equal_bits(first: Array, second: Array) -> bool:
    bits = f"u{first.itemsize}"
    return first is second or np.array_equal(first.view(bits), second.view(bits))


class Executor(Module):
    """One executor serves one thread. Make one for each; they share the code and the weights."""

    def __init__(self, library: Library, device: Device) -> None:
        self._library, self._model, self._device = library, library.model, device
        self._inputs = {spec.name: _blank(spec, device) for spec in self._model.inputs}
        self._outputs = {spec.name: _blank(spec, device) for spec in self._model.outputs}
        self._is_dynamic = bool(self._model.program.manifest.symbols)
        self._names = [*self._inputs, *library.params]
        self._compiled = library.params
        # Weights that may differ from the compiled ones: set since, or handed out to be written.
        self._changed: dict[str, Array] = {}
        self._handed_out: dict[str, NDArray] = {}
        self._bind()

    def functions(self) -> dict[str, Callable[..., Any]]:
        return {name: getattr(self, name) for name in _FUNCTIONS}

    def _bind(self) -> None:
        arrays = [_memory(x) for x in (*self._inputs.values(), *self._outputs.values())]
        self._call = None if self._is_dynamic else self._model.bind(arrays)

    def _output_name(self, index: int) -> str:
        if not isinstance(index, int | np.integer) or not 0 <= index < len(self._outputs):
            raise Error(f"there is no output {index!r}; there are {len(self._outputs)}")
        return self._model.outputs[index].name

    def _name(self, key: str | int) -> str:
        if key in self._names or (
            isinstance(key, int | np.integer) and 0 <= key < len(self._names)
        ):
            return key if isinstance(key, str) else self._names[key]
        raise Error(f"there is no input {key!r}; the inputs are {list(self._inputs)}")

    def set_input(self, key: str | int, value: Any) -> None:
        name = self._name(key)
        array: Any = on_any_device(value) if name in self._inputs else as_numpy(value)
        try:
            if name in self._inputs:
                if self._is_dynamic and array.shape != self._inputs[name].shape:
                    self._inputs[name] = ndarray.empty(
                        array.shape, self._inputs[name].dtype, self._device
                    )
                self._inputs[name].copyfrom(array)
            elif name in self._handed_out:
                self._handed_out[name].copyfrom(array)
            else:
                old = self._compiled[name]
                self._changed.pop(name, None)
                is_alike = (array.shape, array.dtype) == (old.shape, old.dtype)
                if not (is_alike and _have_equal_bits(array, old)):
                    self._changed[name] = (
                        ndarray.empty(old.shape, old.dtype.name).copyfrom(array).array
                    )
        except Error as error:
            raise Error(f"input {name!r}: {error}") from None

    def set_input_zero_copy(self, key: str | int, value: NDArray) -> None:
        """Later runs read `value` itself. A weight is copied all the same."""
        if (name := self._name(key)) in self._inputs:
            self._attach(self._inputs, name, value)
        else:
            self.set_input(name, value)

    def set_output_zero_copy(self, index: int, value: NDArray) -> None:
        if self._is_dynamic:
            raise Error("outputs with symbolic sizes are allocated by each run; use get_output")
        self._attach(self._outputs, self._output_name(index), value)

    def _attach(self, arrays: dict[str, NDArray], name: str, value: NDArray) -> None:
        old, new = arrays[name], ndarray.handle_on(value)
        if new.dtype != old.dtype or not (self._is_dynamic or new.shape == old.shape):
            raise Error(f"{name!r} needs an array of {old.dtype}{list(old.shape)}")
        if new.device != self._device:
            raise Error(f"{name!r} needs an array on {self._device}, not on {new.device}")
        if not new.is_plain():
            raise Error(f"{name!r} needs a contiguous, writable array")
        others = self._outputs if arrays is self._inputs else self._inputs | self._outputs
        if any(x is not old and new.overlaps(x) for x in others.values()):
            raise Error("an output cannot share memory with an input or another output")
        arrays[name] = new
        self._bind()

    def get_input(self, key: str | int) -> NDArray:
        name = self._name(key)
        if name not in self._inputs and name not in self._handed_out:
            self._handed_out[name] = ndarray.array(self._changed.pop(name, self._compiled[name]))
        return self._inputs[name] if name in self._inputs else self._handed_out[name]

    def _adopt_weights(self) -> None:
        for name, value in self._handed_out.items():
            if not _have_equal_bits(value.array, self._compiled[name]):
                self._changed[name] = value.numpy()
        if self._changed:
            self._model = self._library.compile_with(self._compiled | self._changed)
            self._compiled, self._changed = self._compiled | self._changed, {}
            self._bind()

    def run(self) -> None:
        if self._changed or self._handed_out:
            self._adopt_weights()
        if self._call:
            self._call()
        else:
            results = self._model.run(
                {name: _memory(value) for name, value in self._inputs.items()}
            )
            self._outputs = {name: ndarray.handle_on(array) for name, array in results.items()}

    def run_from_inputs(self, inputs: dict[str, Any]) -> list[Array]:
        for name, value in inputs.items():
            self.set_input(name, value)
        self.run()
        return [output.numpy() for output in self._outputs.values()]

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        """The executor's own array, which the next run overwrites, unless `out` takes a copy."""
        result = self._outputs[self._output_name(index)]
        return result if out is None else out.copyfrom(result)

    def get_input_index(self, name: str) -> int:
        return self._names.index(name) if name in self._names else -1

    def get_input_info(self) -> tuple[Map, Map]:
        specs = self._model.inputs
        shapes = {
            x.name: ShapeTuple(n if isinstance(n, int) else -1 for n in x.shape) for x in specs
        }
        return Map(shapes), Map({spec.name: String(spec.dtype) for spec in specs})

    def get_num_inputs(self) -> int:
        return len(self._names)

    def get_num_outputs(self) -> int:
        return len(self._outputs)

    def load_params(self, params_bytes: Any) -> None:
        """Names that the graph lacks are ignored."""
        for name, array in blob.Reader(params_bytes).named_arrays().items():
            if name in self._names:
                self.set_input(name, array)

    def share_params(self, other: Any, params_bytes: Any) -> None:
        """Takes `other`'s present values of the parameters that are named in `params_bytes`."""
        source: Executor = getattr(other, "module", other)
        source._adopt_weights()
        names = [name for name in blob.Reader(params_bytes).named_arrays() if name in self._names]
        if source._library is self._library and self._compiled.keys() <= set(names):
            self._model, self._compiled, self._changed = source._model, source._compiled, {}
            self._bind()
        for name in names:
            self.set_input(
                name, source._compiled[name] if name in source._compiled else source.get_input(name)
            )


class GraphModule:
    def __init__(self, module: Executor) -> None:
        """It may also be an executor on a remote device."""
        if not isinstance(module, Module) or not set(_FUNCTIONS) <= module.functions().keys():
            raise Error('GraphModule takes lib["default"](device)')
        self.module = module
        self.get_output, self.load_params = module.get_output, module.load_params
        self.get_input_index, self.get_input_info = module.get_input_index, module.get_input_info
        self.get_num_inputs, self.get_num_outputs = module.get_num_inputs, module.get_num_outputs
        self.share_params = module.share_params
        self.set_output_zero_copy = module.set_output_zero_copy

    def set_input(self, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """An unknown `key` is an error. Unknown keywords are ignored: they were folded away."""
        self._set(self.module.set_input, key, value, params)

    def set_input_zero_copy(
        self, key: str | int | None = None, value: Any = None, **params: Any
    ) -> None:
        self._set(self.module.set_input_zero_copy, key, value, params)

    def _set(
        self, setter: Callable[..., None], key: str | int | None, value: Any, params: dict[str, Any]
    ) -> None:
        if key is not None:
            setter(key, value)
        for name, array in params.items():
            if self.get_input_index(name) >= 0:
                setter(name, array)

    def run(self, **input_dict: Any) -> None:
        if input_dict:
            self._set(self.module.set_input, None, None, input_dict)
        self.module.run()

    def get_input(self, index: str | int, out: NDArray | None = None) -> NDArray:
        found = self.module.get_input(index)
        return found if out is None else out.copyfrom(found)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self.module[name]

    def benchmark(
        self,
        device: Device,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        end_to_end: bool = False,
        cooldown_interval_ms: float = 0,
        **inputs: Any,
    ) -> BenchmarkResult:
        """With `end_to_end`, each call also sets the inputs and copies the outputs."""
        inputs = {name: value for name, value in inputs.items() if self.get_input_index(name) >= 0}
        self.set_input(**inputs)
        name = "run_from_inputs" if end_to_end else func_name
        timer = self.module.time_evaluator(
            name, device, number, repeat, min_repeat_ms or 0, cooldown_interval_ms
        )
        return timer(inputs) if end_to_end else timer()


def create(graph_json_str: str, libmod: Any, device: Device | list[Device]) -> GraphModule:
    """The graph is compiled into the library, so the JSON must be the one built with it."""
    library = getattr(libmod, "lib", libmod)
    if not hasattr(library, "graph"):
        raise Error("create takes the library that relay.build or load_module gave")
    try:
        is_same = graph_json_str == library.graph or json.loads(graph_json_str) == json.loads(
            library.graph
        )
    except (ValueError, TypeError) as error:
        raise Error(f"the graph is not JSON: {error}") from None
    if not is_same:
        raise Error("this graph JSON is not the one that the library was built with")
    return GraphModule(
        library[library.name](*(device if isinstance(device, list | tuple) else [device]))
    )
