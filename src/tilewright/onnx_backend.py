"""Tilewright as an `onnx.backend.base.Backend`. The module itself can stand for the class.

Unlike `tilewright.compile`, it takes sequences, optionals, and axes or scales as inputs: it
compiles when it is called, once for each form of those.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from tilewright import pipeline
from tilewright.errors import Error
from tilewright.importers.onnx.model import Importer
from tilewright.importers.onnx.specialise import Feed, Specialisation, specialise
from tilewright.runtime import devices
from tilewright.runtime.model import Model
from tilewright.runtime.ndarray import as_array
from tilewright.target import parse_target

MOST_SPECIALISATIONS = 16


class PreparedModel(base.BackendRep):
    """`compiled` holds the specialisations that are kept, the last one used first."""

    def __init__(
        self, model: onnx.ModelProto, target: str, threads: int | None, precision: str
    ) -> None:
        self._importer, self._threads = Importer(model), threads
        self._target = parse_target(target, threads, precision)
        self._inputs = [value.name for value in self._importer.declared]
        self._outputs = [value.name for value in model.graph.output]
        self._results = base.namedtupledict("Outputs", self._outputs)
        self._lock = threading.Lock()
        self.compiled: list[tuple[Specialisation, Model]] = []

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs in order or by name. A sequence is a list, and an empty optional is None."""
        feed = Feed(self._importer, _by_name(self._inputs, inputs))
        specialisation, model = self._compiled_for(feed)
        arrays = model.run(feed.arrays)

        def value(names: str | list[str] | None) -> Any:
            if isinstance(names, list):
                return [arrays[name] for name in names]
            return None if names is None else arrays[names]

        return self._results(*[value(specialisation.outputs[name]) for name in self._outputs])

    def _compiled_for(self, feed: Feed) -> tuple[Specialisation, Model]:
        with self._lock:
            found = next((entry for entry in self.compiled if entry[0].serves(feed)), None)
            if found is None:
                graph, specialisation = specialise(self._importer, feed)
                program = pipeline.build_source(graph, self._target)
                found = specialisation, Model(program, self._threads)
            others = [entry for entry in self.compiled if entry is not found]
            self.compiled = [found, *others][:MOST_SPECIALISATIONS]
            return found


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        if inputs.keys() != set(names):
            raise Error(f"the model takes the inputs {names}, but got {list(inputs)}")
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise Error(f"the model takes the inputs {names}, but got {len(listed)}")
    return dict(zip(names, listed, strict=True))


def _type_of(value: Any, name: str) -> onnx.TypeProto:
    if value is None:
        return onnx.helper.make_optional_type_proto(onnx.TypeProto())
    if isinstance(value, list | tuple):
        element = _type_of(value[0], name) if value else onnx.TypeProto()
        return onnx.helper.make_sequence_type_proto(element)
    array = as_array(value, f"input {name!r}")
    try:
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    except (KeyError, ValueError):
        raise Error(f"input {name!r} is {array.dtype}, which ONNX has no type for") from None
    return onnx.helper.make_tensor_type_proto(code, array.shape)


class Backend(base.Backend):
    """The options `target`, `threads` and `precision` are those of `tilewright.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.partition(":")[0]
        return kind == "CPU" or (device in ("CUDA", "CUDA:0") and devices.device("cuda").exist)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise Error(f"the device {device!r} is not supported here; use 'CPU'")
        if not isinstance(model, onnx.ModelProto):
            raise Error(f"the backend takes an onnx.ModelProto, not a {type(model).__name__}")
        # It compiles later, by when the caller may have changed the model.
        own = onnx.ModelProto()
        own.CopyFrom(model)
        target, precision = (
            kwargs.get("target", device.partition(":")[0].lower()),
            kwargs.get("precision", "float32"),
        )
        return PreparedModel(own, target, kwargs.get("threads"), precision)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` skip the omitted operands. `opset_version` defaults to the newest."""
        values = _by_name([name for name in node.input if name], inputs)
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [onnx.helper.make_value_info(name, _type_of(x, name)) for name, x in values.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        return cls.run_model(model, values, device, **kwargs)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
