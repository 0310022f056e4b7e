"""Calls a graph function from Python: node by node, or compiled."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright import pipeline
from tilewright.errors import Error
from tilewright.executor.library import build_graph
from tilewright.graph import ir, walk
from tilewright.graph.dataflow import Graph
from tilewright.graph.evaluator import Closure, Evaluator, inline_functions
from tilewright.graph.ir import Node
from tilewright.graph.module import IRModule
from tilewright.graph.passes.infer_types import infer_types
from tilewright.graph.types import TupleType, Type, fits
from tilewright.ops.operator import TensorType
from tilewright.runtime.devices import Device
from tilewright.runtime.model import Model
from tilewright.runtime.ndarray import NDArray, as_numpy
from tilewright.target import Target

KINDS = ("debug", "graph", "vm")


class Interpreter(Evaluator):
    """Evaluates each operator's definition in NumPy, or compiles it alone if it is too large."""

    keeps_primitives = False

    def __init__(self, module: IRModule, target: Target) -> None:
        super().__init__(module)
        self._target = target

    def on_operator(self, call: ir.Call, args: list[Node]) -> Node:
        result: Node = call.op.expand(args, call.attributes)
        leaves = ir.leaves_of(result)
        if all(isinstance(leaf, ir.Constant) for leaf in leaves):
            return result
        graph = Graph((), {str(position): leaf for position, leaf in enumerate(leaves)})
        values = Model(pipeline.build_source(graph, self._target)).run({}).values()
        return ir.from_leaves(result.checked_type, map(ir.Constant, values))


def _argument(value: Any, type: Type, name: str) -> Node:
    if isinstance(type, TupleType):
        fields = value.fields if isinstance(value, ir.Tuple) else value
        if not isinstance(fields, list | tuple) or len(fields) != len(type.fields):
            raise Error(f"{name} must be a tuple of {len(type.fields)}")
        return ir.Tuple([_argument(x, t, name) for x, t in zip(fields, type.fields, strict=True)])
    if not isinstance(type, TensorType):
        raise Error(f"{name} is a function, which cannot be passed from Python")
    array = value.array if isinstance(value, ir.Constant) else as_numpy(value)
    if not fits(TensorType(array.shape, type.dtype), type):
        raise Error(f"{name} has shape {list(array.shape)}, but the function takes {type}")
    return ir.Constant(array, type.dtype)


def _result(type: Type, arrays: Iterator[Any]) -> Any:
    if isinstance(type, TupleType):
        return [_result(field, arrays) for field in type.fields]
    return NDArray(np.array(next(arrays), order="C"))


class Executor:
    """Kind "debug" interprets, "graph" compiles, and "vm" compiles unless there is an If."""

    def __init__(self, kind: str, module: IRModule | None, targets: Sequence[Target]) -> None:
        if kind not in KINDS:
            raise Error(f"unknown kind of executor {kind!r}; the kinds are {KINDS}")
        self._kind, self.mod, self._targets = kind, module or IRModule(), targets

    def evaluate(self, expr: Node | None = None, binds: Any = None) -> Any:
        """A Python function for a graph function, by default `main`; otherwise the value."""
        expr = self.mod["main"] if expr is None else expr
        expr = self.mod[expr] if isinstance(expr, ir.GlobalVar) else expr
        if binds:
            expr = walk.bind(
                expr, {x: v if isinstance(v, Node) else ir.const(v) for x, v in binds.items()}
            )
        function = expr if isinstance(expr, ir.Function) else ir.Function([], expr)
        if unbound := walk.free_vars(function):
            raise Error(f"%{unbound[0].name} has no value; make it a parameter, or bind it")
        names = (var.name_hint for var, known in self.mod.functions.items() if known is function)
        entry = next(names, "(entry)")
        module = infer_types(IRModule({**self.mod.functions, entry: function}))
        call = self._caller(module, entry)
        return call if isinstance(expr, ir.Function) else call()

    def _caller(self, module: IRModule, entry: str) -> Callable[..., Any]:
        function: ir.Function = module[entry]
        nodes = [node for f in module.graphs().values() for node in walk.all_nodes(f)]
        branches = any(isinstance(node, ir.If) for node in nodes)
        is_interpreted = self._kind == "debug" or (self._kind == "vm" and branches)
        model = None
        if not is_interpreted:
            model = build_graph(inline_functions(module, entry), self._targets, None, "").model

        def call(*args: Any, **named: Any) -> Any:
            names = [param.name for param in function.params]
            if len(args) > len(names) or sorted(named) != sorted(names[len(args) :]):
                raise Error(f"the function takes {names}; it got {len(args)} and {list(named)}")
            given = [*args, *(named[name] for name in names[len(args) :])]
            values = [
                _argument(x, p.checked_type, p.name)
                for x, p in zip(given, function.params, strict=True)
            ]
            if model is None:
                leaves = ir.leaves_of(Interpreter(module, self._targets[0]).run(function, values))
                if any(isinstance(leaf, Closure) for leaf in leaves):
                    raise Error("the result is a function, which cannot be returned to Python")
                arrays = [leaf.array for leaf in leaves if isinstance(leaf, ir.Constant)]
            else:
                inputs = [
                    x.array for v in values for x in ir.leaves_of(v) if isinstance(x, ir.Constant)
                ]
                feed = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
                arrays = list(model.run(feed).values())
            return _result(function.body.checked_type, iter(arrays))

        return call


class VirtualMachine:
    """Calls the functions of a module by name."""

    def __init__(self, exe: Executor, device: Device | list[Device]) -> None:
        for each in device if isinstance(device, list) else [device]:
            each.require()
        self._executor = exe
        self._functions: dict[str, Callable[..., Any]] = {}
        self._inputs: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {}
        self._outputs: list[Any] = []

    def set_input(self, func_name: str, *args: Any, **named: Any) -> None:
        self._inputs[func_name] = args, named

    def invoke(self, func_name: str, *args: Any, **named: Any) -> Any:
        """Without arguments, it uses the last ones."""
        if args or named:
            self.set_input(func_name, *args, **named)
        if func_name not in self._functions:
            self._functions[func_name] = self._executor.evaluate(self._executor.mod[func_name])
        args, named = self._inputs.get(func_name, ((), {}))
        result = self._functions[func_name](*args, **named)
        self._outputs = result if isinstance(result, list) else [result]
        return result

    invoke_stateful = invoke

    def run(self, *args: Any, **named: Any) -> Any:
        return self.invoke("main", *args, **named)

    def get_outputs(self) -> list[Any]:
        return self._outputs
