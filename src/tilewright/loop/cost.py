"""Rough instruction counts, for deciding what to recompute and what to share among threads."""

from tilewright import arith
from tilewright.loop import primitives
from tilewright.loop.expr import Apply, Expr, Load
from tilewright.loop.rewrite import walk
from tilewright.loop.stmt import Body, For, If, Store

_SLOW_PRIMITIVES = dict.fromkeys(primitives.TRANSCENDENTAL, 14)
_SLOW_PRIMITIVES |= {"exp2": 8, "div": 6, "rem": 14, "sqrt": 8}


def _cost(node: Expr) -> int:
    if isinstance(node, Apply):
        return _SLOW_PRIMITIVES.get(node.op, 1)
    return isinstance(node, Load) and node.buffer.scope != "register"


def arithmetic_cost(value: Expr) -> int:
    return sum(_cost(node) for node in walk(value) if isinstance(node, Apply))


def body_cost(body: Body) -> int:
    """Instructions for one run of a lowered body, counting a vector instruction as one."""
    total = 0
    for stmt in body:
        if isinstance(stmt, For):
            trips = 1 if stmt.kind == "vectorized" else max(1, arith.estimate(stmt.var.extent))
            total += trips * body_cost(stmt.body)
        elif isinstance(stmt, If):
            total += max(body_cost(stmt.body), body_cost(stmt.otherwise))
        elif isinstance(stmt, Store):
            total += sum(map(_cost, walk(stmt.value))) + (stmt.buffer.scope != "register")
    return total
