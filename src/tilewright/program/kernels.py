"""Makes the kernel of a fused group. Groups that differ only in their tensors share one."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tilewright import arith, observing
from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.codegen.llvm.objects import ObjectCompiler
from tilewright.codegen.stage import Stage
from tilewright.graph.ir import Constant, Node
from tilewright.graph.kernel import is_number, kernel_function, outside_inputs
from tilewright.graph.passes.fusion import Group
from tilewright.graph.passes.joins import View
from tilewright.kernels.default import default_schedule
from tilewright.loop import primitives
from tilewright.loop.printer import show
from tilewright.loop.stmt import Function, blocks
from tilewright.ops.matmul import matmul
from tilewright.ops.window import conv
from tilewright.program.device_code import DeviceSources
from tilewright.target import Target

_MOST_NAMED_OPERATORS = 6
_MOST_ZEROS, _LARGEST_WEIGHT = 0.25, 1e15


@dataclass(frozen=True, eq=False)
class Kernel:
    """`code` is the key of its object file, or of its source for a GPU."""

    function: Function
    stages: list[Stage]
    code: str
    flushes_denormals: bool = False
    multiply_adds: int = 0
    is_tuned: bool = False

    def __str__(self) -> str:
        return show(self.function)


def _is_dense(node: Node) -> bool:
    """Whether these may be learned weights, which suit methods with errors relative to a whole row.

    Many zeros suggest a selection or a filter bank, where a small output ignores large inputs.
    """
    if not isinstance(node, Constant) or node.dtype != "float32" or node.rank < 2:
        return False
    values = node.array
    if np.count_nonzero(values == 0) >= values.size * _MOST_ZEROS:
        return False
    return bool(values.min() > -_LARGEST_WEIGHT and values.max() < _LARGEST_WEIGHT)


def _dense_arguments(group: Group) -> tuple[bool, ...]:
    weights = {call.args[1] for call in group.calls if call.op in (conv, matmul)}
    return tuple(x in weights and _is_dense(x) for x in group.arguments)


def _function_for(group: Group, dense: tuple[bool, ...]) -> Function:
    name = "_".join(["fused", *(call.op.name for call in group.calls[:_MOST_NAMED_OPERATORS])])
    if isinstance(group.sealed, Function):
        return group.sealed
    function = kernel_function(name, group.calls, group.arguments, [group.output])
    return replace(function, dense=frozenset(itertools.compress(function.inputs, dense)))


def _structure(group: Group) -> object:
    """Equal for groups whose functions would be the same."""
    if isinstance(sealed := group.sealed, Function):
        return (
            str(sealed),
            sealed.is_scheduled,
            tuple(x in sealed.constants for x in sealed.inputs),
            tuple((x.shape, x.scope) for x in sealed.params),
        )
    outside = outside_inputs(group.calls)
    position = {node: k for k, node in enumerate([*outside, *group.calls])}
    inputs = tuple(
        (x.type, isinstance(x, Constant) and (x.array.tobytes() if is_number(x) else True))
        for x in outside
    )
    calls = tuple((c.op, c.attributes, tuple(position[arg] for arg in c.args)) for c in group.calls)
    return inputs, calls


def scheduled(function: Function, target: Target) -> Function:
    return function if function.is_scheduled else default_schedule(function, target).function


# Told of every use of a kernel. It gives the scheduled function, or None for the default.
Chooser = Callable[[Function], Function | None]


class KernelMaker:
    def __init__(
        self,
        target: Target,
        compiler: ObjectCompiler | DeviceSources,
        choose: Chooser | None = None,
    ) -> None:
        self._target, self._compiler, self._choose = target, compiler, choose
        self._functions: dict[object, Function] = {}
        self._made: dict[object, Kernel] = {}

    @property
    def features(self) -> list[str]:
        """What a processor needs for the kernels so far."""
        stages = (stage for kernel in self._made.values() for stage in kernel.stages)
        return [
            *self._target.isa.features,
            *sorted({x for stage in stages for x in stage.features}),
        ]

    def kernel_for(self, group: Group, views: Mapping[Node, View]) -> Kernel:
        dense = _dense_arguments(group)
        tensors = enumerate([*group.arguments, group.output])
        outer = tuple((k, views[x].whole.shape) for k, x in tensors if x in views)
        key = _structure(group), dense, outer
        if key not in self._functions:
            self._functions[key] = _function_for(group, dense)
            for position, shape in outer:
                self._functions[key].params[position].outer_shape = shape
        function = self._functions[key]
        chosen = self._choose(function) if self._choose and not function.is_scheduled else None
        if key not in self._made:
            self._made[key] = self._make(function, chosen)
            observing.finished(f"schedule {function.name}", self._made[key])
        return self._made[key]

    def _make(self, function: Function, chosen: Function | None) -> Kernel:
        sums = [
            block
            for block in blocks(function.body)
            if block.reduction and block.reduction.combiner == "add"
        ]
        products = [arith.product(a.extent for a in b.all_axes) for b in sums if len(b.reads) > 1]
        function = chosen or scheduled(function, self._target)
        if isinstance(self._compiler, DeviceSources):
            code, stages = self._compiler.add(function)
        else:
            text, stages = write_kernel(function, self._target.isa)
            code = self._compiler.submit(text)
        # Denormals can slow a sum a hundredfold, and add nothing that survives its rounding.
        return Kernel(
            function,
            stages,
            code,
            any(primitives.is_float(block.buffer.dtype) for block in sums),
            arith.estimate(sum(products)),
            chosen is not None,
        )
