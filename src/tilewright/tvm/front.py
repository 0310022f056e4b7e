"""Functions whose arguments TVM spells differently from the core."""

import atexit
import functools
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import importers, schedule
from tilewright.arith import Symbol
from tilewright.errors import Error
from tilewright.executor import evaluate, history, kernels, library, prepare
from tilewright.graph import ir, walk
from tilewright.graph.dataflow import Graph
from tilewright.graph.module import IRModule, as_module
from tilewright.graph.passes import name_operators
from tilewright.graph.passes.infer_types import infer_types
from tilewright.graph.text.parser import parse_untyped
from tilewright.graph.types import Type
from tilewright.loop import language, stmt
from tilewright.ops.operator import TensorType
from tilewright.runtime import ndarray
from tilewright.runtime import params as blob
from tilewright.runtime.devices import CPU, Device
from tilewright.runtime.engines.tensorrt import TensorRt
from tilewright.runtime.files import replacing
from tilewright.runtime.ndarray import NDArray
from tilewright.tvm.targets import compiler_target, compiler_targets


def var(
    name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: str = "float32"
) -> ir.Var:
    if type_annotation is not None and shape is not None:
        raise Error("give a variable either a type_annotation or a shape, not both")
    if isinstance(type_annotation, str):
        shape, dtype = (), type_annotation
    try:
        if shape is not None:
            type_annotation = TensorType(shape, ndarray.dtype_name(dtype))
    except (TypeError, ValueError):
        raise Error(
            f"the shape of {name_hint!r} must list whole numbers or relay.Any(), not {shape!r}"
        ) from None
    return ir.Var(name_hint, type_annotation)


def const(value: Any, dtype: str | None = None) -> ir.Constant:
    """TVM narrows NumPy's 64-bit types as it does Python's numbers, but not an NDArray's."""
    if dtype is None and isinstance(value, np.ndarray | np.generic):
        dtype = ir.NARROWED.get(value.dtype.name)
    return ir.const(value, dtype)


def any_size() -> Symbol:
    return Symbol("?")


def number(dtype: str, value: float) -> float:
    """`tir.IntImm` and `tir.FloatImm`: attributes are plain numbers."""
    return value


@dataclass(frozen=True)
class Choice:
    """`relay.backend.Executor` and `Runtime`. Their options are about files that TVM links."""

    name: str
    options: Any = field(default=None, compare=False)


def build(
    ir_mod: Any,
    target: Any = None,
    target_host: Any = None,
    executor: Any = None,
    runtime: Any = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
) -> library.Factory:
    if executor not in (None, Choice("graph")) or runtime not in (None, Choice("cpp")):
        raise Error('only Executor("graph") and Runtime("cpp") exist')
    built = library.build_graph(ir_mod, compiler_targets(target), params, mod_name)
    return library.Factory(built, ir_mod, target)


def optimize(mod: Any, target: Any = None, params: Any = None) -> tuple[IRModule, dict[str, Any]]:
    """The fused module, with `params` bound in it."""
    return IRModule({"main": prepare.prepare(mod, params).function}), {}


def create_executor(
    kind: str = "debug",
    mod: Any = None,
    device: Device = CPU,
    target: Any = "llvm",
    params: Any = None,
) -> evaluate.Executor:
    (device or CPU).require()
    module = None if mod is None else IRModule(as_module(mod).functions)
    if module is not None and params:
        module["main"] = prepare.bind_params_by_name(module["main"], params)
    return evaluate.Executor(kind, module, compiler_targets(target))


def compile_for_vm(
    mod: Any, target: Any = None, target_host: Any = None, params: Any = None
) -> evaluate.Executor:
    return create_executor("vm", mod, CPU, target, params)


def save_json(node: ir.Node | IRModule) -> str:
    return json.dumps({"relay_text": node.astext()})


def load_json(json_str: str) -> ir.Node | IRModule:
    try:
        text = json.loads(json_str)["relay_text"]
    except (ValueError, LookupError, TypeError):
        raise Error(
            "load_json reads only what Tilewright's save_json wrote; "
            "bring a module from TVM as mod.astext(), and read it with relay.parse"
        ) from None
    return parse_untyped(text)


def list_op_freqs(mod: IRModule) -> dict[str, int]:
    return walk.operator_counts(mod["main"])


def function_with_fields(
    function: ir.Function,
    params: Any = None,
    body: Any = None,
    ret_type: Any = None,
    ty_params: Any = None,
    attrs: Any = None,
) -> ir.Function:
    return ir.Function(
        function.params if params is None else params,
        function.body if body is None else body,
        ret_type or function.declared_type,
        attrs=function.attrs if attrs is None else attrs,
    )


def from_onnx(
    model: Any,
    shape: Mapping[str, Any] | None = None,
    dtype: Any = "float32",
    opset: int | None = None,
    freeze_params: bool = True,
) -> tuple[IRModule, dict[str, NDArray]]:
    """Types and the opset come from the model. Unfrozen weights are called weight0, weight1, ..."""
    from tilewright.importers.onnx import import_onnx

    return _imported(import_onnx(model, shape), freeze_params)


def from_pytorch(
    script_module: Any,
    input_infos: Sequence[tuple[str, Any]],
    custom_convert_map: Any = None,
    default_dtype: str = "float32",
    **naming: Any,
) -> tuple[IRModule, dict[str, NDArray]]:
    """An input is `(name, shape)` or `(name, (shape, dtype))`. The module need not be scripted."""
    if not importers.is_from_torch(script_module):
        raise Error(f"from_pytorch takes a torch module, not a {type(script_module).__name__}")
    if custom_convert_map:
        raise Error("custom_convert_map is not supported; write the operator with torch's own")
    from tilewright.importers.pytorch.model import import_torch

    examples = {}
    try:
        for name, info in input_infos:
            shape, dtype = info if info and isinstance(info[-1], str) else (info, default_dtype)
            examples[name] = np.zeros(shape, dtype)
    except (TypeError, ValueError):
        raise Error(
            f"input_infos must list (name, shape) or (name, (shape, dtype)), not {input_infos!r}"
        ) from None
    graph = import_torch(script_module, tuple(examples.values()))[0]
    renamed = {x: ir.Var(name, x.type) for x, name in zip(graph.inputs, examples, strict=True)}
    return _imported(graph, False, renamed)


def _imported(
    graph: Graph, freeze_params: bool, renamed: Mapping[ir.Var, ir.Var] | None = None
) -> tuple[IRModule, dict[str, NDArray]]:
    function, renamed = name_operators.name_operators(graph), renamed or {}
    inputs = [renamed.get(x, x) for x in function.params]
    weights = [
        x
        for x in walk.all_nodes(function)
        if isinstance(x, ir.Constant) and x.rank and not freeze_params
    ]
    named = {x: ir.Var(f"weight{position}", x.type) for position, x in enumerate(weights)}
    params = {named[x].name: NDArray(np.array(x.array)) for x in weights}
    body = walk.substitute(function.body, dict([*named.items(), *renamed.items()]))
    return infer_types(IRModule.from_expr(ir.Function([*inputs, *named.values()], body))), params


def kernel_of(value: Any) -> stmt.Function:
    if isinstance(value, schedule.Schedule):
        return value.function
    functions = list(value.functions.values()) if isinstance(value, IRModule) else [value]
    if len(functions) != 1 or not isinstance(functions[0], stmt.Function):
        raise Error("one kernel is needed, from te.create_prim_func; graphs go to relay.build")
    return functions[0]


def build_kernel(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str | None = None,
) -> kernels.KernelModule:
    if isinstance(inputs, IRModule) and not name:
        name = next((var.name_hint for var in inputs.functions if var.name_hint != "main"), None)
    is_target = args is not None and not isinstance(args, list | tuple)
    return kernels.build_kernel(
        kernel_of(inputs), compiler_target(args if is_target else target), name
    )


class Schedule(schedule.Schedule):
    def __init__(self, mod: Any, *, seed: int | None = None, **checking: Any) -> None:
        super().__init__(kernel_of(mod), seed)

    @property
    def mod(self) -> IRModule:
        return IRModule({"main": self.function})


def apply_fixed_schedules(relay_mod: Any, target: Any, params: Any, schedule_fn: Any) -> Any:
    return history.apply_fixed_schedules(relay_mod, target, params, schedule_fn, Schedule)


def joined(op: str) -> Any:
    """`tir.all` and `tir.any`."""
    return lambda *conditions: functools.reduce(language.primitive(op), conditions)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + language.primitive("exp")(-x))


def run_opt_pass(expr: ir.Node, opt_pass: Any) -> Any:
    main = opt_pass(infer_types(IRModule.from_expr(expr)))["main"]
    return main if isinstance(expr, ir.Function) else main.body


def scalar_type(dtype: str) -> Type:
    return TensorType((), dtype)


def save_param_dict_to_file(params: Mapping[str, Any], path: str) -> None:
    try:
        with replacing(Path(path)) as file:
            file.write(blob.save_param_dict(params))
    except OSError as error:
        raise Error(f"{path}: cannot write the file: {error.strerror}") from None


def load_param_dict_from_file(path: str) -> dict[str, NDArray]:
    try:
        return blob.load_param_dict(Path(path).read_bytes())
    except OSError as error:
        raise Error(f"{path}: cannot read the file: {error.strerror}") from None


class TempDirectory:
    """Removed when the process ends, if not before."""

    def __init__(self) -> None:
        self.temp_dir = tempfile.mkdtemp()
        self.path = Path(self.temp_dir)
        atexit.register(self.remove)

    def relpath(self, name: str) -> str:
        return str(self.path / name)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def listdir(self) -> list[str]:
        return [entry.name for entry in self.path.iterdir()]

    def remove(self) -> None:
        shutil.rmtree(self.temp_dir, ignore_errors=True)

    def __enter__(self) -> "TempDirectory":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def get_global_func(name: str, allow_missing: bool = False) -> Any:
    """Programs ask it whether an optional back end can be used. What it gives builds for that."""
    if name == "relax.ext.tensorrt" and TensorRt.can_run():
        return functools.partial(build, target="tensorrt")
    if not allow_missing:
        raise Error(f"Tilewright has no global function {name!r} on this machine")
    return None
