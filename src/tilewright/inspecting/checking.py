"""Finds the first node of an ONNX model at which Tilewright and ONNX Runtime differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from tilewright.bench.peers import Feed
from tilewright.bench.timing import relative_error
from tilewright.errors import Error
from tilewright.importers.onnx.graphs import in_order, inputs_of
from tilewright.importers.onnx.model import read_model
from tilewright.importers.onnx.tensors import TensorReader
from tilewright.runtime.context import Array
from tilewright.runtime.engines.onnxruntime import session
from tilewright.runtime.model import Model
from tilewright.traversal import post_order

# Protocol buffers hold no more.
_MOST_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Difference:
    """All that the node reads agrees with the reference, and its output `value` does not."""

    node: onnx.NodeProto
    value: str
    error: float


class Checker:
    """`compile` makes a model from a part of the file, with the options that are being checked."""

    def __init__(self, path: Path, feed: Feed, compile: Callable[[onnx.ModelProto], Model]) -> None:
        self._path, self._feed, self._compile = path, feed, compile
        self._model, reader, total = read_model(path), TensorReader(path), 0
        for tensor in self._model.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                if (total := total + (array := reader.read(tensor)).nbytes) > _MOST_BYTES:
                    raise Error(f"{path}: only a model under 2 GB can be checked")
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        self._nodes = in_order(list(self._model.graph.node), {})
        self._makers = {name: k for k, node in enumerate(self._nodes) for name in node.output}
        self._makers.pop("", None)

    def _ending_at(self, names: Sequence[str], nodes: Sequence[int]) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        del model.graph.output[:], model.graph.node[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        model.graph.node.extend(self._nodes[k] for k in sorted(nodes))
        return model

    def _reference(self, names: Sequence[str]) -> dict[str, Array]:
        """Sequences and other values that are not tensors are left out."""
        data = self._ending_at(names, range(len(self._nodes))).SerializeToString()
        try:
            values = session(data, 0, optimises=False).run(None, dict(self._feed))
        except Error:
            raise
        except Exception as error:  # It has exception types of its own.
            cause = " ".join(str(error).split())
            raise Error(f"onnxruntime cannot run {self._path}: {cause}") from None
        return {name: x for name, x in zip(names, values, strict=True) if hasattr(x, "dtype")}

    def errors(self, results: Mapping[str, Array]) -> dict[str, float]:
        expected = self._reference(list(results))
        return {name: relative_error([x], [expected[name]]) for name, x in results.items()}

    def _behind(self, node: int) -> set[int]:
        """It, and all that it depends on."""
        makers = self._makers
        found = post_order(
            [node], lambda k: [makers[x] for x in inputs_of(self._nodes[k]) if x in makers]
        )
        return set(found)

    def first_difference(self, output: str, error: float, allowed: float) -> Difference | None:
        """It halves the nodes behind a wrong output. Exposing all at once would undo fusion."""
        if (last := self._makers.get(output)) is None:
            return None
        expected = self._reference(list(self._makers))
        found, suspects = Difference(self._nodes[last], output, error), self._behind(last) - {last}
        while suspects:
            middle = sorted(suspects)[len(suspects) // 2]
            behind = self._behind(middle)
            if not (names := [x for x in self._nodes[middle].output if x in expected]):
                suspects.remove(middle)
                continue
            ours = self._compile(self._ending_at(names, list(behind))).run(self._feed)
            error, name = max((relative_error([ours[x]], [expected[x]]), x) for x in names)
            if error > allowed:
                found = Difference(self._nodes[middle], name, error)
                suspects &= behind - {middle}
            else:
                suspects -= behind
        return found
