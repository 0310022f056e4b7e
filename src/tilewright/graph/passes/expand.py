"""Expands a function over named operators into the graph of core operators that is compiled."""

import itertools
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.graph import build, ir
from tilewright.graph.dataflow import Graph, credit
from tilewright.graph.devices import VirtualDevice, as_virtual_device, is_texture_scope
from tilewright.graph.evaluator import Closure, Evaluator, Steps
from tilewright.graph.ir import Call, Constant, Node, Var
from tilewright.graph.kernel import call_sealed, is_number, kernel_function, outside_inputs
from tilewright.graph.module import IRModule
from tilewright.graph.passes.optimize import optimize
from tilewright.graph.passes.outline import RESHAPE_ONLY
from tilewright.graph.passes.outputs import with_own_outputs
from tilewright.graph.textures import in_buffer, with_textures
from tilewright.graph.types import FuncType, tensor_types
from tilewright.graph.walk import all_nodes
from tilewright.loop import primitives, stmt
from tilewright.loop.expr import Expr
from tilewright.ops import elementwise
from tilewright.schedule import Schedule, Trace
from tilewright.traversal import post_order

# The attribute of a primitive function that holds a user's trace, as JSON.
SCHEDULE = "Schedule"
_MOST_NAMED_OPERATORS = 12


def kernel_name(function: ir.Function) -> str:
    ops = [x.op for x in all_nodes(function) if isinstance(x, Call) and not isinstance(x.op, Node)]
    return "_".join(["fused", *(op.name for op in ops[:_MOST_NAMED_OPERATORS])]).replace(".", "_")


class Expander(Evaluator):
    def __init__(self, module: IRModule | None = None, keeps_primitives: bool = True) -> None:
        super().__init__(module)
        self.keeps_primitives = keeps_primitives
        self.requirements: dict[Expr, str] = {}
        # Of the calls in functions that say where they run.
        self.places: dict[Call, VirtualDevice] = {}
        self.has_textures = False

    def graph(self, function: ir.Function, args: Sequence[Node]) -> Graph:
        """Its inputs are the variables among `args`."""
        results = list(map(in_buffer, ir.leaves_of(self.run(function, args))))
        given = [leaf for arg in args for leaf in ir.leaves_of(arg)]
        if any(isinstance(node.checked_type, FuncType) for node in (*given, *results)):
            raise Error("a compiled function can neither take nor return a function")
        for node in (*given, *results):
            primitives.supported(node.dtype)
        self._credit(results, "output")
        inputs = tuple(node for node in given if isinstance(node, Var))
        return Graph(inputs, {f"output{k}": x for k, x in enumerate(results)}, self.requirements)

    def _credit(self, results: Sequence[Node], source: str) -> None:
        for call in credit(results, source):
            for arg in call.args:
                primitives.supported(arg.dtype)
            for condition, message in call.requirements:
                self.requirements.setdefault(condition, f"{source}: {message}")

    def _call(self, callee: Closure, args: list[Node]) -> Steps:
        result = yield from super()._call(callee, args)
        if place := callee.function.virtual_device_:
            given = {leaf for arg in args for leaf in ir.leaves_of(arg)}

            def unplaced(nodes: Sequence[Node]) -> list[Call]:
                return [
                    x
                    for x in nodes
                    if isinstance(x, Call) and x not in given and x not in self.places
                ]

            new = post_order(unplaced(ir.leaves_of(result)), lambda call: unplaced(call.args))
            self.places |= dict.fromkeys(new, as_virtual_device(place))
        return result

    def _in_buffers(self, values: list[Node]) -> list[Node]:
        if not self.has_textures:
            return values
        return [ir.from_leaves(x.checked_type, map(in_buffer, ir.leaves_of(x))) for x in values]

    def on_operator(self, call: Call, args: list[Node]) -> Node:
        result: Node = call.op.expand(self._in_buffers(args), call.attributes)
        self._credit(ir.leaves_of(result), call.op.name)
        return result

    def on_branches(self, condition: Node, if_true: Node, if_false: Node) -> Node:
        pairs = zip(*map(ir.leaves_of, self._in_buffers([if_true, if_false])), strict=True)
        chosen = [build.call(elementwise.where, condition, *pair) for pair in pairs]
        self._credit(chosen, "If")
        return ir.from_leaves(if_true.checked_type, iter(chosen))

    def on_primitive(self, function: ir.Function, args: list[Node]) -> Node:
        inner = Expander(self._module, keeps_primitives=False)
        inner.requirements = self.requirements
        if function.attrs.get(RESHAPE_ONLY) or SCHEDULE in function.attrs:
            args = self._in_buffers(args)
        if function.attrs.get(RESHAPE_ONLY):
            return inner.run(function, args)
        given = [leaf for arg in args for leaf in ir.leaves_of(arg)]
        if SCHEDULE in function.attrs:
            schedule = Schedule(task_function(function, given, inner))
            schedule.replay(Trace.from_json(function.attrs[SCHEDULE]))
            kernel = schedule.function
            if any(layout.old in kernel.params for layout in kernel.layouts):
                raise Error(
                    f"the schedule of {kernel.name} changes the layout of a parameter; "
                    "use cache_read or cache_write, and transform that buffer"
                )
        else:
            # Constants go inside, so that they fold and are packed as anywhere else.
            stand_ins: list[Node] = [
                x if isinstance(x, Constant) else Var("x", x.type) for x in given
            ]
            graph = optimize(inner.graph(function, _arguments(function, stand_ins)))
            calls, outer = graph.calls(), dict(zip(stand_ins, given, strict=True))
            inputs = [node for node in outside_inputs(calls) if not is_number(node)]
            kernel = kernel_function(
                kernel_name(function), calls, inputs, list(graph.outputs.values())
            )
            given = [outer.get(node, node) for node in inputs]
            if self.has_textures:
                kernel = with_textures(kernel, given, is_texture_scope(function.virtual_device_))
        results = call_sealed(kernel, given)
        self._credit(results, kernel.name)
        return ir.from_leaves(function.body.checked_type, iter(results))


def _arguments(function: ir.Function, leaves: Sequence[Node]) -> list[Node]:
    remaining = iter(leaves)
    return [ir.from_leaves(param.checked_type, remaining) for param in function.params]


def task_function(
    function: ir.Function, given: list[Node], expander: Expander | None = None
) -> stmt.Function:
    """The kernel of a primitive function as a user schedules it, with no pass applied.

    `given` are the tensors that it is called with. Constants from its body are appended to them.
    """
    inputs: list[Node] = [Var("x", node.type) for node in given]
    known = [var for var, node in zip(inputs, given, strict=True) if isinstance(node, Constant)]
    expander = expander or Expander(keeps_primitives=False)
    graph = with_own_outputs(expander.graph(function, _arguments(function, inputs)))
    calls = graph.calls()
    embedded = [x for x in outside_inputs(calls) if isinstance(x, Constant) and not is_number(x)]
    given += embedded
    outputs = list(graph.outputs.values())
    return kernel_function(kernel_name(function), calls, inputs + embedded, outputs, known)


def expand(module: IRModule) -> Graph:
    return expand_placed(module, has_textures=False)[0]


def expand_placed(module: IRModule, has_textures: bool) -> tuple[Graph, dict[Call, VirtualDevice]]:
    """A parameter that is a tuple becomes one input for each tensor. Names are made unique."""
    main: ir.Function = module["main"]
    leaves, taken = [], set()
    for param in main.params:
        for type in tensor_types(param.checked_type):
            names = itertools.chain([param.name], (f"{param.name}_{k}" for k in itertools.count(1)))
            leaves.append(Var(next(name for name in names if name not in taken), type))
            taken.add(leaves[-1].name)
        if isinstance(param.checked_type, FuncType):
            raise Error(f"%{param.name} is a function, which a compiled function cannot take")
    expander = Expander(module)
    expander.has_textures = has_textures
    return expander.graph(main, _arguments(main, leaves)), expander.places
