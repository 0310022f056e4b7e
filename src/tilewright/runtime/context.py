"""The frame of one call at a time, and the sizes in it. Concurrent calls each have their own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import Error
from tilewright.runtime.abi import Frame
from tilewright.runtime.dtypes import numpy_dtype
from tilewright.runtime.program import Manifest, Size, StepInfo, TensorSpec

Array = NDArray[Any]
Shape = tuple[int, ...]


def symbolic_sizes(specs: Sequence[TensorSpec], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        expected = [
            sizes.setdefault(size, given) if isinstance(size, str) else size
            for size, given in zip(spec.shape, shape, strict=False)
        ]
        if len(shape) != len(spec.shape) or expected != list(shape):
            named = [f"{s} = {sizes[s]}" for s in spec.shape if isinstance(s, str) and s in sizes]
            where = f" with {', '.join(named)}" if named and len(shape) == len(spec.shape) else ""
            raise Error(
                f"input {spec.name!r} has shape {list(shape)}; the model takes {spec}{where}"
            )
    return sizes


class Context:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self.late_outputs = manifest, manifest.late_outputs
        self._words = np.zeros(manifest.frame_words, np.int64)
        self._frame = self._words.data
        self._input_shapes: list[Shape] | None = None
        self.outputs: list[tuple[Shape, np.dtype[Any]]] = []

    def _compute_sizes(self) -> None:
        """Runs the first table of steps."""
        raise NotImplementedError

    def _make_room(self, arena_bytes: int, scratch_bytes: int) -> None:
        raise NotImplementedError

    def bind(self, inputs: Sequence[Any]) -> None:
        """Works out every size for these inputs, unless the last call had the same shapes."""
        shapes = [array.shape for array in inputs]
        if shapes == self._input_shapes:
            return
        self._input_shapes = None
        manifest, frame = self._manifest, self._frame
        sizes = symbolic_sizes(manifest.inputs, shapes)
        for position, name in enumerate(
            manifest.symbols, Frame.TENSORS + len(inputs) + len(manifest.outputs)
        ):
            frame[position] = sizes[name]
        if manifest.symbols:
            self._compute_sizes()
        for position, message in manifest.requirements:
            if not frame[position]:
                given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                raise Error(f"with {given}: {message}")
        self._make_room(self._size(manifest.arena_bytes), self._size(manifest.scratch_bytes))
        self.outputs = [
            (
                () if position in self.late_outputs else tuple(map(self._size, shape)),
                numpy_dtype(spec.dtype),
            )
            for position, (shape, spec) in enumerate(
                zip(manifest.output_sizes, manifest.outputs, strict=True)
            )
        ]
        self._input_shapes = shapes

    def _size(self, size: Size) -> int:
        return self._frame[size[0]] + size[1]

    def _late_output(self, position: int) -> tuple[Shape, np.dtype[Any], int]:
        """After a run, the shape, type and address of an output whose size came from data."""
        shape = tuple(map(self._size, self._manifest.output_sizes[position]))
        address = self._frame[Frame.TENSORS + len(self._manifest.inputs) + position]
        return shape, self.outputs[position][1], address

    def _index_error(self, step: int, index: int, extent: int) -> Error:
        return Error(index_fault(self._manifest.steps[step - 1], index, extent))


def index_fault(
    step: StepInfo, index: object, extent: object, quote: Callable[[str], str] = str
) -> str:
    gathers = [x for x in step.layers if x.lower().startswith(("gather", "take"))]
    culprits = quote(", ".join(gathers or step.layers))
    return f"{culprits}: index {index} is out of range for an axis of size {extent}"
