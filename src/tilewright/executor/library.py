"""A built graph: native code, with what is needed to build it again for other weights."""

import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright import pipeline
from tilewright.deploy.library import MOST_BYTES, is_library_name, write_library
from tilewright.deploy.toolchain import NoLinker
from tilewright.errors import Error
from tilewright.executor.graph_json import graph_json
from tilewright.executor.graph_module import Executor
from tilewright.executor.history import best_trace, current_chooser
from tilewright.executor.module import Module
from tilewright.executor.placing import needs_placing, targets_for
from tilewright.executor.prepare import prepare
from tilewright.graph import ir, walk
from tilewright.graph.devices import VirtualDevice, is_texture_scope
from tilewright.graph.module import IRModule
from tilewright.graph.passes.expand import SCHEDULE, expand_placed
from tilewright.graph.passes.plan_devices import Placement
from tilewright.graph.passes.storage_ids import in_execution_order
from tilewright.program.kernels import Chooser
from tilewright.program.records import StoredRecords
from tilewright.runtime import params as blob
from tilewright.runtime import saved
from tilewright.runtime.context import Array
from tilewright.runtime.devices import Device
from tilewright.runtime.model import Model
from tilewright.runtime.ndarray import NDArray
from tilewright.runtime.program import Program
from tilewright.target import Target, parse_target

FORMAT_VERSION = 1


def threads_from_environment() -> int | None:
    text = os.environ.get("TVM_NUM_THREADS", "")
    if text and not text.isdecimal():
        raise Error(f"TVM_NUM_THREADS must be a whole number, not {text!r}")
    return int(text or 0) or None


def compile_module(module: IRModule, targets: Sequence[Target], choose: Chooser | None) -> Model:
    """Textures stay inside one OpenCL program, so a model in parts has none."""
    graph, places = expand_placed(module, has_textures=False)
    elsewhere, target = targets_for(places, targets), targets[0]
    is_whole = target.device.kind == "opencl" and not elsewhere
    if is_whole and any(map(is_texture_scope, places.values())):
        graph = expand_placed(module, has_textures=True)[0]
    program = pipeline.build_source(graph, target, choose=choose, places=elsewhere)
    return Model(program, threads_from_environment())


class Library(Module):
    """`source` takes the model's inputs and then `params`. Loading leaves it as text."""

    def __init__(
        self,
        source: ir.Function | str,
        params: Mapping[str, Array],
        graph: str,
        targets: Sequence[Target],
        name: str = "default",
        model: Model | None = None,
    ) -> None:
        self._source, self.params, self.graph = source, dict(params), graph
        self.targets, self.target, self.name = targets, targets[0], name
        self._choose = None if model else current_chooser(self.target)
        self.model = model or self.compile_with(params)
        if isinstance(self._choose, StoredRecords):
            self._choose.report()

    def compile_with(self, params: Mapping[str, Array]) -> Model:
        """Weights are packed into the code's own layout, so other weights mean another compile."""
        return compile_module(self.module_with(params), self.targets, self._choose)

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
            if type(device) is not Device:
                raise Error(f"to run on {device}, upload the exported library and load it there")
            device.require()
        own = self.model.device
        fitting = [device for device in devices if device.kind == own.kind]
        if devices and not fitting and all(x.device.kind != devices[0].kind for x in self.targets):
            raise Error(f"the library was built for {own.kind}, so it cannot run on {devices[0]}")
        return Executor(self, fitting[0] if fitting else own)

    def export_library(self, file_name: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        source = (
            self._source
            if isinstance(self._source, str)
            else IRModule({"main": self._source}).astext()
        )
        about = {"version": FORMAT_VERSION, "name": self.name, "isa": self.target.isa.name}
        if any(target.gpu or target.engine for target in self.targets):
            about["targets"] = [target.text for target in self.targets]
        attachments = {
            "library.json": json.dumps(about).encode(),
            "graph.json": self.graph.encode(),
            "source.relay": source.encode(),
            "params.bin": blob.save_param_dict(self.params),
        }
        export_program(replace(self.model.program, attachments=attachments), file_name, options)


def export_program(
    program: Program, name: str | os.PathLike[str], options: Mapping[str, Any]
) -> None:
    """A C library if the name and the target suit one, and otherwise a saved model."""
    path = Path(name)
    nbytes = program.weight_bytes + sum(len(data) for data in program.attachments.values())
    if program.is_native and is_library_name(path):
        try:
            if nbytes < MOST_BYTES * 0.99:
                return write_library(program, path, cc=options.get("cc"))
            reason = "a library holds at most 2 GB"
        except NoLinker as error:
            reason = str(error)
        warnings.warn(
            f"{path} is a saved model, which only Python can load: {reason}", stacklevel=3
        )
    saved.write(program, path)
    return None


def load_library(model: Model, path: Path) -> Library:
    files = model.program.attachments
    about = json.loads(bytes(files["library.json"]))
    if about["version"] != FORMAT_VERSION:
        raise Error(f"{path}: library version {about['version']} needs a newer Tilewright")
    source, graph = (bytes(files[name]).decode() for name in ("source.relay", "graph.json"))
    params = blob.Reader(files["params.bin"]).named_arrays()
    targets = [parse_target(text) for text in about.get("targets", [about["isa"]])]
    return Library(source, params, graph, targets, about["name"], model)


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


def build_graph(
    mod: Any, targets: Sequence[Target], params: Mapping[str, Any] | None, name: str
) -> Library:
    """The first target takes whatever is not placed on another's device."""
    usual, is_placed = VirtualDevice(targets[0].device), needs_placing(mod, targets)
    fused = prepare(mod, params, usual if is_placed else None)
    function = fused.function
    place_of = Placement(function, usual).__getitem__ if is_placed else lambda _: usual
    taken = {param.name for param in function.params}
    free_names = (f"p{k}" for k in itertools.count() if f"p{k}" not in taken)
    constants = [node for node in in_execution_order(function) if isinstance(node, ir.Constant)]
    names: dict[ir.Node, str] = dict(zip(constants, free_names, strict=False))
    weights: dict[ir.Node, ir.Node] = {node: ir.Var(names[node], node.type) for node in constants}

    def rule(old: ir.Node, new: ir.Node) -> ir.Node:
        """Groups that nobody asked for are dissolved, so that the compiler can fuse further."""
        if not isinstance(old, ir.Call) or not ir.is_primitive(old.op):
            return weights.get(old, new)
        callee, trace, place = old.op, best_trace(old), place_of(old)
        if trace and trace.steps:
            callee = callee.with_attr(SCHEDULE, trace.to_json())
        elif callee not in fused.sealed and not is_texture_scope(place):
            callee = callee.with_attr("Primitive", 0)
        if is_placed:
            callee = callee.with_attr("virtual_device", place)
        return ir.Call(callee, new.args)

    body = walk.rewrite(function.body, rule)
    source = ir.Function([*function.params, *weights.values()], body)
    arrays = {names[node]: node.array for node in constants}
    return Library(source, arrays, graph_json(function, names, place_of), targets, name)
