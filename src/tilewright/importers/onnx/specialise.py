"""Imports a model for the form of one call: its sequences' lengths, and its settings' values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx

from tilewright.errors import Error
from tilewright.graph import regions
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Node, Var
from tilewright.importers.onnx import settings
from tilewright.importers.onnx.inputs import declare_inputs
from tilewright.importers.onnx.model import Importer
from tilewright.importers.onnx.structures import Absent, TensorSequence, item_name
from tilewright.loop.evaluate import Array
from tilewright.runtime.ndarray import as_array

# For each value, the name of its tensor, those of a sequence's, or None for an empty optional.
Layout = dict[str, str | list[str] | None]


class Feed:
    """A call's values as named tensors. Calls of equal `form` can share a graph."""

    def __init__(self, importer: Importer, values: Mapping[str, Any]) -> None:
        self.arrays: dict[str, Array] = {}
        self.declared: list[onnx.ValueInfoProto] = []
        self.layout: Layout = {
            x.name: self._add(x.name, x.type, values[x.name]) for x in importer.declared
        }
        self.form = repr(self.layout), *(x.SerializeToString() for x in self.declared)

    def _add(self, name: str, type: onnx.TypeProto, value: Any) -> Any:
        if type.HasField("optional_type"):
            return None if value is None else self._add(name, type.optional_type.elem_type, value)
        if not type.HasField("sequence_type"):
            return self._add_tensor(name, type, value, shares_sizes=True)
        if not isinstance(value, list | tuple):
            raise Error(f"input {name!r} is a sequence; pass a list of arrays")
        element = type.sequence_type.elem_type
        return [
            self._add_tensor(item_name(name, position), element, item, shares_sizes=False)
            for position, item in enumerate(value)
        ]

    def _add_tensor(self, name: str, type: onnx.TypeProto, value: Any, shares_sizes: bool) -> str:
        if not type.HasField("tensor_type"):
            raise Error(f"input {name!r} must hold tensors, not a {type.WhichOneof('value')}")
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        self.arrays[name] = array = as_array(value, f"input {name!r}")
        declared = onnx.ValueInfoProto(name=name, type=type)
        tensor = declared.type.tensor_type
        # The tensors of a sequence differ in shape whatever the file declares.
        if not shares_sizes or not tensor.HasField("shape"):
            blank = [onnx.TensorShapeProto.Dimension()] * array.ndim
            tensor.shape.CopyFrom(onnx.TensorShapeProto(dim=blank))
        for dim, size in zip(tensor.shape.dim, array.shape, strict=False):
            # A symbolic size does not broadcast, so a size of 1 is part of the form.
            if size == 1 and (not dim.HasField("dim_value") or dim.dim_value < 0):
                dim.dim_value = 1
        self.declared.append(declared)
        return name


@dataclass(frozen=True)
class Specialisation:
    """It serves the calls of one form that have the `consulted` values and the `pinned` shapes."""

    form: object
    consulted: Mapping[str, Array]
    pinned: Mapping[str, tuple[int, ...]]
    outputs: Layout

    def serves(self, feed: Feed) -> bool:
        return (
            feed.form == self.form
            and all(feed.arrays[name].shape == shape for name, shape in self.pinned.items())
            and all(_is_same(feed.arrays[name], x) for name, x in self.consulted.items())
        )


def _is_same(first: Array, second: Array) -> bool:
    alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return alike and first.tobytes() == second.tobytes()


def specialise(importer: Importer, feed: Feed) -> tuple[Graph, Specialisation]:
    """Sizes stay symbolic, unless the model cannot be imported that way."""
    variables = declare_inputs(feed.declared, {})
    for variable in variables:
        _check(variable, feed.arrays[variable.name])
    try:
        return _import(importer, feed, {})
    except Error:
        if all(isinstance(size, int) for x in variables for size in x.shape):
            raise
    return _import(importer, feed, {name: x.shape for name, x in feed.arrays.items()})


def _check(variable: Var, array: Array) -> None:
    fits = array.ndim == variable.rank and all(
        size == given or not isinstance(size, int)
        for size, given in zip(variable.shape, array.shape, strict=True)
    )
    if not fits or array.dtype.name != variable.dtype:
        found = f"{array.dtype.name}{list(array.shape)}"
        raise Error(f"input {variable.name!r} is {found}; the model takes {variable.type}")


def _import(
    importer: Importer, feed: Feed, pins: Mapping[str, tuple[int, ...]]
) -> tuple[Graph, Specialisation]:
    variables = {x.name: x for x in declare_inputs(feed.declared, pins)}

    def node_of(names: str | list[str] | None) -> Node:
        if isinstance(names, list):
            return TensorSequence([variables[name] for name in names])
        return Absent() if names is None else variables[names]

    inputs = settings.Inputs({x: feed.arrays[name] for name, x in variables.items()})
    with regions.tracing() as trace, settings.reading(inputs):
        results = importer.outputs({name: node_of(names) for name, names in feed.layout.items()})
    layout: Layout = {}
    tensors: dict[str, Node] = {}
    for name, result in results.items():
        if isinstance(result, TensorSequence):
            items = {item_name(name, position): x for position, x in enumerate(result.args)}
            layout[name], tensors = list(items), tensors | items
        elif isinstance(result, Absent):
            layout[name] = None
        else:
            layout[name], tensors[name] = name, result
    graph = trace.graph(list(variables.values()), tensors)
    return graph, Specialisation(feed.form, inputs.consulted, pins, layout)
