"""Equality and hashing by structure: names of bound variables do not count, but sharing does."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright import arith
from tilewright.errors import Error
from tilewright.graph import ir
from tilewright.graph.module import IRModule
from tilewright.graph.types import FuncType, TupleType
from tilewright.graph.walk import all_nodes, free_vars
from tilewright.loop import stmt
from tilewright.ops.operator import TensorType
from tilewright.runtime.ndarray import NDArray


def structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> bool:
    if isinstance(lhs, ir.Node) and isinstance(rhs, ir.Node) and not map_free_vars:
        if free_vars(lhs) != free_vars(rhs):
            return False
    return bool(_canonical(lhs) == _canonical(rhs))


def assert_structural_equal(lhs: Any, rhs: Any, map_free_vars: bool = False) -> None:
    if not structural_equal(lhs, rhs, map_free_vars):
        raise StructureError(f"these differ in structure:\n{lhs}\nand\n{rhs}")


class StructureError(Error, ValueError):
    pass


def structural_hash(value: Any, map_free_vars: bool = False) -> int:
    """The same in every process."""
    return int.from_bytes(
        hashlib.sha256(repr(_canonical(value)).encode()).digest()[:8], signed=True
    )


def _canonical(value: Any) -> Any:
    match value:
        case ir.Node():
            return _canonical_graph(value)
        case IRModule():
            return _canonical({var.name_hint: f for var, f in value.functions.items()})
        case stmt.Function():
            return str(replace(value, name="main")), [x in value.dense for x in value.inputs]
        case TensorType():
            return value.dtype, _canonical(value.shape)
        case TupleType() | FuncType() | dict():
            fields = value if isinstance(value, dict) else vars(value)
            return tuple((key, _canonical(fields[key])) for key in sorted(fields))
        case list() | tuple():
            return tuple(map(_canonical, value))
        case np.ndarray() | NDArray():
            array = np.asarray(value, order="C")
            return array.dtype.name, array.shape, hashlib.sha256(array.data).hexdigest()
        case bool() | int() | float():
            return repr(int(value) if value % 1 == 0 else value)
    return "?" if isinstance(value, arith.IntExpr) else repr(value)


def _canonical_graph(root: ir.Node) -> Any:
    """One row for each node, which refers to its children by their rows."""
    rows: list[Any] = []
    place: dict[ir.Node, Any] = {}
    for node in all_nodes(root):
        own: Any = None
        match node:
            case ir.Constant():
                place[node] = _canonical(node.array)
                continue
            case ir.GlobalVar():
                place[node] = node.name_hint
                continue
            case ir.Var():
                own = node.known_type, node.virtual_device_
            case ir.Call() if not isinstance(node.op, ir.Node):
                own = node.op.name, node.attributes
            case ir.TupleGetItem():
                own = node.index
            case ir.Function():
                own = node.attrs, node.ret_type
        place[node] = len(rows)
        rows.append((type(node).__name__, _canonical(own), *(place[x] for x in node.children)))
    return place[root], tuple(rows)
