"""A built graph: native code, with what is needed to build it again for other weights."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright import pipeline
from tilewright.errors import Error
from tilewright.executor.graph_json import graph_json
from tilewright.executor.graph_module import Executor
from tilewright.executor.history import best_trace, current_chooser
from tilewright.executor.module import Module
from tilewright.executor.prepare import prepare
from tilewright.graph import ir, walk
from tilewright.graph.devices import as_virtual_device
from tilewright.graph.module import IRModule
from tilewright.graph.passes.expand import SCHEDULE, expand
from tilewright.graph.passes.optimize import optimize
from tilewright.graph.passes.storage_ids import in_execution_order
from tilewright.program.kernels import Chooser
from tilewright.program.records import StoredRecords
from tilewright.runtime import params as blob
from tilewright.runtime import saved
from tilewright.runtime.context import Array
from tilewright.runtime.model import Model
from tilewright.runtime.ndarray import Device, NDArray
from tilewright.target import Target, parse_target

FORMAT_VERSION = 1


def threads_from_environment() -> int | None:
    text = os.environ.get("TVM_NUM_THREADS", "")
    if text and not text.isdecimal():
        raise Error(f"TVM_NUM_THREADS must be a whole number, not {text!r}")
    return int(text or 0) or None


def compile_module(module: IRModule, target: Target, choose: Chooser | None = None) -> Model:
    program = pipeline.build(optimize(expand(module)), target, choose=choose)
    return Model(program, threads_from_environment())


class Library(Module):
    """`source` takes the model's inputs and then `params`. Loading leaves it as text."""

    def __init__(
        self,
        source: ir.Function | str,
        params: Mapping[str, Array],
        graph: str,
        target: Target,
        name: str = "default",
        model: Model | None = None,
    ) -> None:
        self._source, self.params, self.graph = source, dict(params), graph
        self.target, self.name = target, name
        self._choose = None if model else current_chooser(target)
        self.model = model or self.compile_with(params)
        if isinstance(self._choose, StoredRecords):
            self._choose.report()

    def compile_with(self, params: Mapping[str, Array]) -> Model:
        """Weights are packed into the code's own layout, so other weights mean another compile."""
        return compile_module(self.module_with(params), self.target, self._choose)

    def module_with(self, params: Mapping[str, Array]) -> IRModule:
        if isinstance(self._source, str):
            from tilewright.graph.text.parser import parse

            self._source = parse(self._source)["main"]
        assert isinstance(self._source, ir.Function)
        weights = self._source.params[len(self._source.params) - len(params) :]
        values: dict[ir.Node, ir.Node] = {
            var: ir.Constant(params[name]) for var, name in zip(weights, self.params, strict=True)
        }
        return IRModule({"main": walk.bind(self._source, values)})

    def functions(self) -> dict[str, Callable[..., Any]]:
        return {self.name: self._executor, "get_graph_json": lambda: self.graph}

    def _executor(self, *devices: Device) -> Executor:
        for device in devices:
            device.require()
        return Executor(self)

    def export_library(self, file_name: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        """Writes a saved model, whatever the name's ending. `load_module` reads it."""
        source = (
            self._source
            if isinstance(self._source, str)
            else IRModule({"main": self._source}).astext()
        )
        about = {"version": FORMAT_VERSION, "name": self.name, "isa": self.target.isa.name}
        attachments = {
            "library.json": json.dumps(about).encode(),
            "graph.json": self.graph.encode(),
            "source.relay": source.encode(),
            "params.bin": blob.save_param_dict(self.params),
        }
        saved.write(replace(self.model.program, attachments=attachments), Path(file_name))


def load_library(model: Model, path: Path) -> Library:
    files = model.program.attachments
    about = json.loads(bytes(files["library.json"]))
    if about["version"] != FORMAT_VERSION:
        raise Error(f"{path}: library version {about['version']} needs a newer Tilewright")
    source, graph = (bytes(files[name]).decode() for name in ("source.relay", "graph.json"))
    params = blob.Reader(files["params.bin"]).named_arrays()
    return Library(source, params, graph, parse_target(about["isa"]), about["name"], model)


class Factory:
    """What `build` returns. It unpacks as graph JSON, library and parameters."""

    def __init__(self, library: Library, mod: Any, target: Any) -> None:
        self.lib = self.module = library
        self.ir_mod, self.target, self.libmod_name = mod, target, library.name
        self.graph_json, self.export_library = library.graph, library.export_library
        self.params = {name: NDArray(array.view()) for name, array in library.params.items()}
        for value in self.params.values():
            value.array.flags.writeable = False

    def get_graph_json(self) -> str:
        return self.graph_json

    get_executor_config = get_graph_json

    def get_params(self) -> dict[str, NDArray]:
        return self.params

    def get_lib(self) -> Library:
        return self.lib

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self.lib[name]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.graph_json, self.lib, self.params))


def build_graph(mod: Any, target: Target, params: Mapping[str, Any] | None, name: str) -> Library:
    fused = prepare(mod, params)
    function = fused.function
    for node in walk.all_nodes(function):
        attrs = node.attrs.values() if isinstance(node, ir.Call | ir.Function) else ()
        for place in (getattr(node, "virtual_device_", None), *attrs):
            if hasattr(place, "device_type") or hasattr(place, "memory_scope"):
                (as_virtual_device(place).device or Device(1)).require()
    taken = {param.name for param in function.params}
    free_names = (f"p{k}" for k in itertools.count() if f"p{k}" not in taken)
    constants = [node for node in in_execution_order(function) if isinstance(node, ir.Constant)]
    names: dict[ir.Node, str] = dict(zip(constants, free_names, strict=False))
    weights: dict[ir.Node, ir.Node] = {node: ir.Var(names[node], node.type) for node in constants}

    def rule(old: ir.Node, new: ir.Node) -> ir.Node:
        """Groups that nobody asked for are dissolved, so that the compiler can fuse further."""
        if not isinstance(old, ir.Call) or not ir.is_primitive(old.op):
            return weights.get(old, new)
        callee, trace = old.op, best_trace(old)
        if trace and trace.steps:
            callee = callee.with_attr(SCHEDULE, trace.to_json())
        elif callee not in fused.sealed:
            callee = callee.with_attr("Primitive", 0)
        return ir.Call(callee, new.args)

    body = walk.rewrite(function.body, rule)
    source = ir.Function([*function.params, *weights.values()], body)
    arrays = {names[node]: node.array for node in constants}
    return Library(source, arrays, graph_json(function, names), target, name)
