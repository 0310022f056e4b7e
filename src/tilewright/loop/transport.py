"""Pickles a function for a process that is trusted to run code anyway, such as a Dask worker."""

import io
import pickle
from typing import Any

from tilewright import arith
from tilewright.arith.expr import Atom, Binary, IntExpr, Opaque, Symbol, Var
from tilewright.loop import expr as ex
from tilewright.loop.stmt import Function, blocks

# What each kind of expression is built from.
_FIELDS: dict[type, tuple[str, ...]] = {
    ex.IndexValue: ("index",),
    ex.NonNegative: ("index",),
    ex.Load: ("buffer", "indices", "guard"),
    ex.Checked: ("value", "extent", "guard", "wraps"),
    ex.Apply: ("op", "dtype", "operands"),
}


def _polynomial(terms: list[tuple[tuple[Atom, ...], int]]) -> arith.Index:
    return sum(arith.product(atoms) * factor for atoms, factor in terms)


class _Pickler(pickle.Pickler):
    """Expressions are interned, so each is built again in the usual way."""

    leaves: set[Atom]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Var | Symbol):
            self.leaves.add(value)
            return type(value), (
                value.name,
                value.extent if isinstance(value, Var) else value.typical,
            )
        if isinstance(value, Opaque):
            return Opaque.of, (value.payload,)
        if isinstance(value, Binary):
            return Binary.of, (value.op, value.left, value.right)
        if isinstance(value, IntExpr):
            return _polynomial, (list(value.terms.items()),)
        if isinstance(value, ex.Const):
            return ex.const, (value.value, value.dtype)
        if isinstance(value, ex.Expr):
            return ex.intern, (type(value), *(getattr(value, x) for x in _FIELDS[type(value)]))
        return NotImplemented


def dumps(function: Function) -> bytes:
    """Variables come first and by age, which fixes the order of terms. Tensors keep theirs."""
    leaves: set[Atom] = set()
    for _ in range(2):
        pickler = _Pickler(file := io.BytesIO())
        pickler.leaves, oldest_first = leaves, sorted(leaves, key=lambda leaf: leaf.serial)
        pickler.dump((oldest_first, [block.buffer for block in blocks(function.body)], function))
    return file.getvalue()


def loads(data: bytes) -> Function:
    return pickle.loads(data)[-1]  # type: ignore[no-any-return]
