"""Writes the expressions of one statement, as a declaration for each step."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from tilewright import arith
from tilewright.arith import Index, Opaque
from tilewright.arith.expr import Atom, Binary, terms_of
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.codegen.gpu.primitives import c_type, constant, expansion, write_primitive
from tilewright.loop import expr as ex
from tilewright.loop.expr import Apply, Buffer, Checked, Const, Expr, IndexValue, Load, NonNegative
from tilewright.loop.rewrite import walk

_INT32_END = 2**31 - 1


def _size(index: Index) -> float:
    """No step in computing it is further from zero."""

    def reach(atom: Atom) -> float:
        return max(-atom.low, atom.high, 1)

    return sum(abs(n) * math.prod(map(reach, atoms)) for atoms, n in terms_of(index).items())


def index_type(*indices: Index) -> str:
    """A GPU takes several instructions for each operation on 64 bits."""
    return "i32" if all(_size(index) < _INT32_END for index in indices) else "i64"


class Values:
    """`names` holds the text of variables and buffers, and of any loads that are already done."""

    def __init__(
        self, dialect: Dialect, names: dict[Any, str], line: Callable[[str], None]
    ) -> None:
        self._dialect, self._names, self._line = dialect, names, line
        self._done: dict[Expr | Atom, str] = {}
        self._count = 0
        self.is_checked = False
        self.dtypes: set[str] = set()

    def forget(self) -> None:
        """Call it wherever memory may have changed, or a C block has ended."""
        self._done.clear()

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _declare(self, type: str, text: str) -> str:
        self._line(f"{type} {(name := self.fresh('t'))} = {text};")
        return name

    def index(self, index: Index) -> str:
        if isinstance(index, Atom):
            return self._atom(index)
        parts, start = [], "" if index_type(index) == "i32" else "(i64)"
        for atoms, factor in terms_of(index).items():
            factors = [*map(self._atom, atoms), *[str(factor)] * (factor != 1 or not atoms)]
            parts.append(start + " * ".join(factors))
        return f"({' + '.join(parts) or 0})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Opaque):
            return self.value(atom.payload)
        if not isinstance(atom, Binary):
            return self._names[atom]
        if atom not in self._done:
            self._done[atom] = self._declare(index_type(atom), self._binary(atom))
        return self._done[atom]

    def _binary(self, atom: Binary) -> str:
        type = index_type(atom.left, atom.right)
        left, right = (f"({type}){self.index(side)}" for side in (atom.left, atom.right))
        if atom.op in ("min", "max"):
            return f"{atom.op}({left}, {right})"
        if arith.bounds(atom.right)[0] < 1:
            right = self._declare(type, f"max({right}, ({type})1)")
        sign = atom.op[0]
        if arith.is_nonnegative(atom.left):
            return f"(u{type[1:]}){left} {sign} (u{type[1:]}){right}"
        left = self._declare(type, left)
        mend = (
            f"- ({left} % {right} < 0)"
            if sign == "/"
            else f"+ ({left} % {right} < 0 ? {right} : 0)"
        )
        return f"{left} {sign} {right} {mend}"

    def values(self, roots: Iterable[Expr]) -> list[str]:
        return list(map(self.value, roots))

    def value(self, root: Expr) -> str:
        if root not in self._done:
            for node in walk(root):
                if node not in self._done:
                    self.dtypes.add(node.dtype)
                    self._done[node] = self._names.get(node) or self._written(node)
        return self._done[root]

    def _written(self, node: Expr) -> str:
        if isinstance(node, Const):
            return constant(node)
        if isinstance(node, Apply) and (other := expansion(node, self._dialect)):
            return self.value(other)
        return self._declare(
            "bool" if node.dtype == "bool" else c_type(node.dtype), self._text(node)
        )

    def _text(self, node: Expr) -> str:
        match node:
            case Apply():
                return write_primitive(node, self.values(node.operands), self._dialect)
            case IndexValue():
                return self.index(node.index)
            case NonNegative():
                return f"{self.index(node.index)} >= 0"
            case Checked():
                self.is_checked = True
                given, counts = self.values([node.value, node.guard])
                extent = self.index(node.extent)
                return f"checked({given}, {extent}, {int(node.wraps)}, {counts}, fault, step)"
        assert isinstance(node, Load)
        if node.buffer.scope == "texture":
            pixel, channel = self.pixel(node.buffer, node.offset), self.index(node.offset % 4)
            text = f"read_channel({pixel}, {channel})"
        else:
            text = f"{self._names[node.buffer]}[{self.index(node.offset)}]"
        return text if node.guard is ex.TRUE else f"{self.value(node.guard)} ? ({text}) : 0"

    def pixel(self, texture: Buffer, offset: Index) -> str:
        """The image, column and row that hold an element."""
        place = offset // 4 % texture.shape[-2], offset // 4 // texture.shape[-2]
        return ", ".join([self._names[texture], *map(self.index, place)])
