"""Spells out a pointwise operator, for a tool that has no operator of its own for it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tilewright.graph.ir import Call
from tilewright.loop.expr import Apply, Buffer, Const, Expr, Load
from tilewright.loop.rewrite import walk
from tilewright.loop.tensor import stages

Value = TypeVar("Value")


def spell_out(
    call: Call,
    args: Sequence[Value],
    constant: Callable[[Any], Value],
    primitive: Callable[[Apply, list[Value]], Value],
) -> Value:
    """Follows the operator's own definition, with whole tensors in place of its scalars."""
    inputs = [Buffer(f"x{k}", (), arg.dtype) for k, arg in enumerate(call.args)]
    tensors: dict[Buffer, Value] = dict(zip(inputs, args, strict=True))
    result = call.op(*inputs, **call.attrs)
    for stage in stages(result):
        done: dict[Expr, Value] = {}
        for node in walk(stage.value):
            if isinstance(node, Load):
                done[node] = tensors[node.buffer]
            elif isinstance(node, Apply):
                done[node] = primitive(node, [done[x] for x in node.operands])
            elif isinstance(node, Const):
                done[node] = constant(node.value)
        tensors[stage] = done[stage.value]
    return tensors[result]
