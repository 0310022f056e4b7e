"""Prints graphs. Each shared node is named once, in the innermost block that holds all its uses."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tilewright import arith
from tilewright.graph import ir
from tilewright.graph.devices import VirtualDevice, as_virtual_device
from tilewright.graph.ir import Node
from tilewright.graph.module import IRModule
from tilewright.graph.text import metadata
from tilewright.graph.types import FuncType, TupleType, Type
from tilewright.graph.walk import all_nodes, free_vars
from tilewright.ops.operator import Operator
from tilewright.runtime.devices import Device
from tilewright.traversal import post_order

VERSION = "0.0.5"
SUFFIXES = {"float32": "f", "float64": "f64", "int32": ""}
SUFFIXES |= {f"{u}int{n}": f"{u or 'i'}{n}" for u in ("", "u") for n in (8, 16, 64)} | {
    "uint32": "u32"
}


def to_text(value: Node | IRModule, show_meta_data: bool = True) -> str:
    printer, parts = _Printer(), [f'#[version = "{VERSION}"]']
    if isinstance(value, IRModule):
        for var, function in value.functions.items():
            is_graph = isinstance(function, Node)
            parts.append(printer.definition(var, function) if is_graph else str(function))
    else:
        parts += [f"free_var {printer.declaration(var)};" for var in free_vars(value)]
        parts.append(printer.text(value))
    if show_meta_data and printer.tables:
        tables = {kind: list(items) for kind, items in printer.tables.items()}
        parts += ["#[metadata]", metadata.write_metadata(tables)]
    return "\n".join(parts)


def show_type(type: Type) -> str:
    if isinstance(type, TupleType):
        return _parenthesised([show_type(field) for field in type.fields])
    if isinstance(type, FuncType):
        return f"fn ({', '.join(map(show_type, type.arg_types))}) -> {show_type(type.ret_type)}"
    sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in type.shape)
    return f"Tensor[({sizes}), {type.dtype}]" if type.shape else type.dtype


def _parenthesised(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _name(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII) else json.dumps(text)


@dataclass(eq=False)
class _Block:
    parent: _Block | None = None
    depth: int = 0
    lines: list[str] = field(default_factory=list)

    def inner(self) -> _Block:
        return _Block(self, self.depth + 1)

    def meet(self, other: _Block) -> _Block:
        first = self
        while first is not other:
            first, other = (first, other) if first.depth >= other.depth else (other, first)
            assert first.parent is not None
            first = first.parent
        return first

    def close(self, result: str, brackets: str = "{}") -> str:
        body = "\n".join([*self.lines, result]).replace("\n", "\n  ")
        return f"{brackets[0]}\n  {body}\n{brackets[1]}"


@dataclass(frozen=True)
class _Binding:
    """The moment between a let's value and its body."""

    let: ir.Let


class _Printer:
    def __init__(self) -> None:
        self.tables: dict[str, dict[Any, int]] = {}
        self._names: dict[Node, str] = {}
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def definition(self, var: ir.GlobalVar, function: Node) -> str:
        self._names, self._taken, self._counts = {}, set(), Counter()
        return f"def @{_name(var.name_hint)}{self.text(function).removeprefix('fn ')}"

    def declaration(self, var: ir.Var) -> str:
        text = self._variable(var)
        if var.virtual_device_ is not None:
            text += f" {{virtual_device={self._value(var.virtual_device_)}}}"
        return f"{text}: {show_type(var.known_type)}" if var.known_type else text

    def _variable(self, var: ir.Var) -> str:
        if var not in self._names:
            name = var.name
            while name in self._taken:
                self._counts[var.name] += 1
                name = f"{var.name}{self._counts[var.name]}"
            self._taken.add(name)
            self._names[var] = f"%{_name(name)}"
        return self._names[var]

    def _meta(self, kind: str, item: object) -> str:
        table = self.tables.setdefault(kind, {})
        return f"meta[{kind}][{table.setdefault(item, len(table))}]"

    def _value(self, value: Any) -> str:
        if isinstance(value, VirtualDevice | Device):
            return self._meta(metadata.DEVICES, as_virtual_device(value))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, str | float):
            return json.dumps(value) if isinstance(value, str) else f"{value!r}f"
        return "?" if isinstance(value, arith.IntExpr) else str(value)

    def text(self, root: Node) -> str:
        top = _Block()
        home, inside, tails = self._blocks(root, top)
        numbers, text = itertools.count(), dict[Node, str]()
        roots: list[Node | _Binding] = [root]

        def parts(node: Node | _Binding) -> tuple[Node | _Binding, ...]:
            if isinstance(node, ir.Let):
                return node.var, node.value, _Binding(node), node.body
            return () if isinstance(node, _Binding) else node.children

        for node in post_order(roots, parts):
            if isinstance(node, _Binding):
                line = f"let {self.declaration(node.let.var)} = {text[node.let.value]};"
                inside[node.let][0].lines.append(line)
                continue
            text[node] = self._node(
                node, [text[x] for x in node.children], inside.get(node, []), home[node]
            )
            if (node.children or isinstance(node, ir.Call)) and node not in tails:
                name = f"%{next(numbers)}"
                home[node].lines.append(f"{name} = {text[node]};")
                text[node] = name
        return "\n".join([*top.lines, text[root]])

    @staticmethod
    def _blocks(
        root: Node, top: _Block
    ) -> tuple[dict[Node, _Block], dict[Node, list[_Block]], set[Node]]:
        """Each node's block, the blocks that it opens, and the nodes that are written in place."""
        nodes = all_nodes(root)
        uses = Counter(child for node in nodes for child in node.children)
        home, inside, tails, ends = {root: top}, dict[Node, list[_Block]](), {root}, {root}
        for node in reversed(nodes):
            here = home[node]
            places, last = [here] * len(node.children), node.children[-1:]
            if isinstance(node, ir.If):
                inside[node] = [here.inner(), here.inner()]
                places, last = [here, *inside[node]], node.children[1:]
            elif isinstance(node, ir.Function | ir.Let):
                inside[node] = [here if isinstance(node, ir.Let) and node in ends else here.inner()]
                places = inside[node] * len(node.children)
            else:
                last = ()
            ends.update(child for child in last if uses[child] == 1)
            tails.update(child for child in last if uses[child] == 1)
            if isinstance(node, ir.Let) and uses[node.value] == 1:
                tails.add(node.value)
            for child, place in zip(node.children, places, strict=True):
                home[child] = place.meet(home.get(child, place))
        return home, inside, tails

    def _node(self, node: Node, parts: list[str], inside: list[_Block], home: _Block) -> str:
        match node:
            case ir.Var():
                return self._variable(node)
            case ir.GlobalVar():
                return f"@{_name(node.name_hint)}"
            case ir.Constant():
                if node.rank or node.dtype not in (*SUFFIXES, "bool"):
                    return self._meta(metadata.CONSTANTS, node)
                return str(node.array[()]).removesuffix(".0") + SUFFIXES.get(node.dtype, "")
            case ir.Tuple():
                return _parenthesised(parts)
            case ir.TupleGetItem():
                return f"{parts[0]}.{node.index}"
            case ir.Let():
                return parts[2] if inside[0] is home else inside[0].close(parts[2], "()")
            case ir.If():
                return (
                    f"if ({parts[0]}) {inside[0].close(parts[1])} else {inside[1].close(parts[2])}"
                )
            case ir.Function():
                header = [self.declaration(param) for param in node.params]
                header += [f"{key}={self._value(value)}" for key, value in node.attrs.items()]
                result = f" -> {show_type(node.ret_type)}" if node.ret_type else ""
                return f"fn ({', '.join(header)}){result} {inside[0].close(parts[-1])}"
        assert isinstance(node, ir.Call)
        if isinstance(node.op, Node):
            return f"{parts[0]}({', '.join(parts[1:])})"
        usual = {} if isinstance(node.op, Operator) else node.op.usual_attributes(node.attrs)
        shown = [
            f"{k}={self._value(v)}" for k, v in node.attributes if k not in usual or usual[k] != v
        ]
        return f"{node.op.name}({', '.join(parts + shown)})"
