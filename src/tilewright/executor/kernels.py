"""Builds kernels of the loop IR on their own, to be called with their inputs and outputs."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright import arith, pipeline
from tilewright.errors import Error
from tilewright.executor.library import (
    FORMAT_VERSION,
    export_program,
    load_library,
    threads_from_environment,
)
from tilewright.executor.module import Module
from tilewright.graph import ir
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.kernel import call_sealed
from tilewright.loop import expr as ex
from tilewright.loop.layout import apply_layouts
from tilewright.loop.stmt import Function, blocks
from tilewright.ops.operator import TensorType
from tilewright.program.kernels import scheduled
from tilewright.program.listing import listing
from tilewright.runtime.gpu.arrays import on_any_device
from tilewright.runtime.model import Model, load
from tilewright.target import Target


class KernelModule(Module):
    """Called with one array for each parameter, in order. Results are written in place."""

    def __init__(
        self,
        model: Model,
        name: str,
        order: list[str],
        source: tuple[Function, Target] | None = None,
    ) -> None:
        self._model, self.entry_name, self._order, self._source = model, name, order, source
        # TVM keeps a GPU's code in a module of its own.
        self.imported_modules = () if model.device.is_cpu else (self,)

    def functions(self) -> dict[str, Callable[..., Any]]:
        return dict.fromkeys((self.entry_name, "main"), self._run)

    def _run(self, *args: Any) -> None:
        if len(args) != len(self._order):
            raise Error(f"{self.entry_name} takes the arrays {self._order}, but got {len(args)}")
        arrays = dict(zip(self._order, map(on_any_device, args), strict=True))
        self._model.run(
            {spec.name: arrays.pop(spec.name) for spec in self._model.inputs}, out=arrays
        )

    def get_source(self, fmt: str = "ll") -> str:
        """The generated code: LLVM text, CUDA or OpenCL, or with "asm" assembly or PTX."""
        if self._source is None:
            raise Error("a loaded module has no source")
        function, target = self._source
        return listing(scheduled(function, target), target, fmt in ("s", "asm", "ptx"))

    def export_library(self, file_name: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        about = {"version": FORMAT_VERSION, "name": self.entry_name, "order": self._order}
        attachments = {"kernel.json": json.dumps(about).encode()}
        export_program(replace(self._model.program, attachments=attachments), file_name, options)


def build_kernel(function: Function, target: Target, name: str | None = None) -> KernelModule:
    """A function to which no primitive has been applied gets the default schedule."""
    function = replace(apply_layouts(function), constants=frozenset())
    names = [buffer.name for buffer in function.params]
    label = {
        b: b.name if names.count(b.name) == 1 else f"{b.name}{k}"
        for k, b in enumerate(function.params)
    }
    given = {size for buffer in function.inputs for size in buffer.shape}
    for buffer in (*function.params, *(block.buffer for block in blocks(function.body))):
        for size in buffer.shape:
            is_derived = buffer in function.inputs and not isinstance(size, int | arith.Symbol)
            if is_derived or not arith.leaves(size) <= given:
                raise Error(
                    f"the size {size} of {buffer.name} is not simply that of an input's axis"
                )
    for block in blocks(function.body):
        used = block.value.leaves.union(*(arith.leaves(axis.extent) for axis in block.all_axes))
        if unknown := [symbol for symbol in arith.symbols(used) if symbol not in given]:
            raise Error(
                f"{block.name} uses the size {unknown[0]}, which is that of no input's axis"
            )
    inputs = tuple(ir.Var(label[x], TensorType(x.shape, x.dtype)) for x in function.inputs)
    results = call_sealed(function, inputs)
    credit(results, name or function.name)
    requirements = {
        ex.at_most(0, size): f"the size {size} of {block.buffer.name} is negative"
        for block in blocks(function.body)
        for size in block.buffer.shape
        if not arith.is_nonnegative(size)
    }
    outputs = {label[x]: node for x, node in zip(function.outputs, results, strict=True)}
    graph = Graph(inputs, outputs, requirements)
    model = Model(pipeline.build(graph, target), threads_from_environment())
    return KernelModule(model, name or function.name, list(label.values()), (function, target))


def load_module(path: str | os.PathLike[str], fmt: str = "") -> Module:
    """Opens what `export_library` wrote. It holds machine code, so trust it as a library."""
    model = load(path, threads_from_environment())
    files = model.program.attachments
    if "library.json" in files:
        return load_library(model, Path(path))
    if "kernel.json" not in files:
        raise Error(f"{path} was written by Model.save; open it with tilewright.load")
    about = json.loads(bytes(files["kernel.json"]))
    if about["version"] != FORMAT_VERSION:
        raise Error(f"{path}: library version {about['version']} needs a newer Tilewright")
    return KernelModule(model, about["name"], about["order"])
