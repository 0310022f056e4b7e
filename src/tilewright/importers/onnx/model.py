"""Reads an ONNX model, and declares its inputs, weights and outputs."""

import os
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tilewright.errors import Error
from tilewright.graph import regions
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Constant, Node
from tilewright.importers.onnx import settings
from tilewright.importers.onnx.graphs import STANDARD_DOMAINS, NodeConverter, Scope
from tilewright.importers.onnx.inputs import NOT_A_TENSOR, Pins, declare_inputs
from tilewright.importers.onnx.structures import Structure
from tilewright.importers.onnx.tensors import TensorReader

Source = str | os.PathLike[str] | onnx.ModelProto


def import_onnx(source: Source, pins: Pins | None = None) -> Graph:
    """`pins` fixes symbolic sizes: by their name, or by giving an input's whole shape."""
    if isinstance(source, onnx.ModelProto):
        return _convert(source, None, pins or {})
    path = Path(source)
    try:
        return _convert(read_model(path), path, pins or {})
    except Error as error:
        raise Error(f"{path}: {error}") from None


def read_model(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise Error("this is only a pointer to the model; fetch it with `git lfs pull`")
        return onnx.ModelProto.FromString(data)
    except OSError as error:
        raise Error(f"cannot read the file: {error.strerror}") from None
    except DecodeError:
        raise Error("this is not an ONNX model, or the file is cut short") from None


def _convert(model: onnx.ModelProto, path: Path | None, pins: Pins) -> Graph:
    importer = Importer(model, path)
    inputs = declare_inputs(importer.declared, pins)
    with regions.tracing() as trace, settings.reading(settings.Inputs(dict.fromkeys(inputs))):
        outputs = importer.outputs({node.name: node for node in inputs})
    for value in model.graph.output:
        if isinstance(outputs[value.name], Structure):
            raise Error(f"output {value.name!r} {NOT_A_TENSOR}")
    return trace.graph(inputs, outputs)


class Importer:
    """`declared` are the inputs that a caller must give."""

    def __init__(self, model: onnx.ModelProto, path: Path | None = None) -> None:
        self._graph, self._opset, reader = model.graph, _opset(model), TensorReader(path)
        self._converter = NodeConverter(model, reader)
        self._converter.refuse_unsupported(model.graph.node, self._opset)
        self._weights = {t.name: Constant(reader.read(t)) for t in model.graph.initializer}
        self.declared = [x for x in model.graph.input if x.name not in self._weights]

    def outputs(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        names = [output.name for output in self._graph.output]
        scope = Scope({**self._weights, **inputs}, self._opset)
        return dict(
            zip(names, self._converter.convert(self._graph.node, names, scope), strict=True)
        )


def _opset(model: onnx.ModelProto) -> int:
    if not model.graph.output or not model.opset_import:
        raise Error("this is not a whole ONNX model: it lacks outputs or an operator set")
    newest = onnx.defs.onnx_opset_version()
    opset = next((x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS), newest)
    if opset > newest:
        raise Error(f"opset {opset} is newer than the onnx package knows ({newest}); upgrade onnx")
    return opset
