"""The passes of a build, up to the fused function that tasks and graph JSON are read from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.graph import ir, walk
from tilewright.graph.devices import VirtualDevice
from tilewright.graph.module import IRModule, as_module
from tilewright.graph.passes import catalog
from tilewright.graph.passes.infer_types import infer_types
from tilewright.graph.passes.manager import PassContext, Sequential
from tilewright.graph.passes.outline import outline_groups
from tilewright.graph.passes.plan_devices import plan_devices
from tilewright.graph.types import fits
from tilewright.runtime.ndarray import as_numpy
from tilewright.traversal import post_order


def bind_params_by_name(function: ir.Function, params: Mapping[str, Any]) -> ir.Node:
    """Makes parameters constants. Names that the function lacks are ignored."""
    values: dict[ir.Node, ir.Node] = {}
    for param in function.params:
        if param.name not in params:
            continue
        if any(isinstance(var, ir.Var) and var.name == param.name for var in values):
            raise Error(f"two parameters are called {param.name!r}, so it cannot be bound by name")
        given = params[param.name]
        value = values[param] = (
            given if isinstance(given, ir.Constant) else ir.const(as_numpy(given))
        )
        declared = param.known_type
        if declared and not fits(declared, value.type):
            raise Error(
                f"the parameter {param.name!r} is {declared}, but its value is {value.type}"
            )
    return walk.bind(function, values)


@dataclass(frozen=True)
class Fused:
    """`sealed` are the primitive functions that must stay as they are: the user's own, or all."""

    function: ir.Function
    sealed: frozenset[ir.Node]

    @property
    def calls(self) -> list[ir.Call]:
        return primitive_calls(self.function)


def primitive_calls(function: ir.Function) -> list[ir.Call]:
    nodes = post_order([function.body], lambda node: node.args)
    return [node for node in nodes if isinstance(node, ir.Call) and ir.is_primitive(node.op)]


def prepare(
    mod: Any, params: Mapping[str, Any] | None, place: VirtualDevice | None = None
) -> Fused:
    """With a default `place`, values are given their devices before anything is fused."""
    module = IRModule(as_module(mod).functions)
    main = module["main"]
    if not isinstance(main, ir.Function):
        raise Error("this module holds a kernel, not a graph; build it with tvm.build")
    if main.is_primitive:
        outer = [ir.Var(param.name, param.known_type) for param in main.params]
        main = ir.Function(outer, main(*outer))
    module["main"] = bind_params_by_name(main, params) if params else main
    # Without these two there is nothing to build, so no context can switch them off.
    with PassContext():
        module = catalog.ToGraphNormalForm()(infer_types(module))
    if place:
        module["main"] = plan_devices(infer_types(module)["main"], place)
    passes = [catalog.InferType(), catalog.SimplifyInference(), catalog.EliminateCommonSubexpr()]
    module = Sequential([*passes, catalog.FoldConstant()])(module)
    own = frozenset(call.op for call in primitive_calls(module["main"]))
    context, fuse = PassContext.current(), catalog.FuseOps()
    fused = fuse(module)["main"] if context.enables(fuse.info) else module["main"]
    if fused is module["main"] or context.opt_level == 0:
        fused = outline_groups(fused, joins=False)
        assert isinstance(fused, ir.Function)
        own = frozenset(call.op for call in primitive_calls(fused))
    return Fused(fused, own)
