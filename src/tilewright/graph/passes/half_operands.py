"""Lets products read 16-bit floats as they are stored, where a model widens them only to sum."""

from typing import Any

import numpy as np

from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, is_call
from tilewright.loop.expr import Buffer
from tilewright.loop.tensor import Tensor
from tilewright.ops import elementwise, movement
from tilewright.ops.matmul import matmul
from tilewright.ops.operator import Kind, Operator
from tilewright.ops.window import conv

_MOVES = (movement.reshape, movement.transpose)


def _summing_wide(op: Operator) -> Operator:
    def define(*operands: Buffer, **attributes: Any) -> Tensor:
        return op(*[elementwise.cast(x, dtype="float32") for x in operands], **attributes)

    return Operator(op.name, define, Kind.ANCHOR)


_WIDE = {op: _summing_wide(op) for op in (conv, matmul)}


def _narrow(node: Node, dtype: str | None = None) -> Node | None:
    """The same values in 16 bits, if that is what they came from or, with a `dtype`, fit."""
    if isinstance(node, Constant) and dtype:
        with np.errstate(over="ignore"):
            narrow = node.array.astype(dtype)
        return Constant(narrow) if np.array_equal(narrow.astype(node.dtype), node.array) else None
    if is_call(node, elementwise.cast):
        is_half = node.args[0].dtype in ((dtype,) if dtype else ("float16", "bfloat16"))
        return node.args[0] if is_half else None
    if isinstance(node, Call) and node.op in _MOVES and (inner := _narrow(node.args[0], dtype)):
        return build.recall(node, [inner])
    return None


def keep_operands_narrow(graph: Graph) -> Graph:
    def rule(call: Call, args: list[Node]) -> Node:
        if call.op in _WIDE and call.dtype == "float32" and (left := _narrow(args[0])):
            if right := _narrow(args[1], left.dtype):
                return Call(_WIDE[call.op], [left, right], call.attrs)
        return call.with_children(args) if tuple(args) != call.args else call

    return graph.rebuild(rule)
