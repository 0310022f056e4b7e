"""Scalar expressions. They are interned and have no control flow: a load carries its own guard."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tilewright import arith
from tilewright.arith import Index, Opaque
from tilewright.arith.expr import Atom
from tilewright.loop import primitives

Scope = Literal["global", "texture", "shared", "thread", "register"]

# Adding this pushes the fraction out of a float32, and leaves the integer in its low bits.
ROUNDER = 1.5 * 2**23

_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


class Buffer:
    """A row-major array. `thread` and `register` buffers are private to one task.

    It is dense, unless it is a box inside an array of a larger `outer_shape`. On a GPU, a `shared`
    buffer belongs to one block of threads, and a `texture` is an image with the last axis as a
    pixel's four channels, and the one before it across.
    """

    def __init__(
        self, name: str, shape: Sequence[Index], dtype: str, scope: Scope = "global"
    ) -> None:
        self.name, self.shape, self.dtype, self.scope = name, tuple(shape), dtype, scope
        self.outer_shape = self.shape
        # Whether a schedule should make it large enough for all the threads of a GPU block.
        self.is_cooperative = False

    @property
    def size(self) -> Index:
        return arith.product(self.shape)

    @property
    def nbytes(self) -> Index:
        return self.size * primitives.itemsize(self.dtype)

    def offset(self, indices: Sequence[Index]) -> Index:
        """The position of an element, counted in elements."""
        return arith.recombine(arith.ravel(indices, self.outer_shape))

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        return load(self, indices if isinstance(indices, Sequence) else (indices,))

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


class Expr:
    """`operands` are the expressions that this one reads, those inside its indices included."""

    __slots__ = ("__weakref__", "dtype", "leaves", "operands")

    def __init__(self, dtype: str, args: tuple[Expr, ...], indices: Iterable[Index] = ()) -> None:
        in_indices: frozenset[Atom] = frozenset().union(*map(arith.leaves, indices))
        computed = sorted((a for a in in_indices if isinstance(a, Opaque)), key=lambda a: a.serial)
        self.dtype = dtype
        self.operands: tuple[Expr, ...] = (*args, *(atom.payload for atom in computed))
        self.leaves: frozenset[Atom] = in_indices.union(*[arg.leaves for arg in args])

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __repr__(self) -> str:
        from tilewright.loop.printer import show_expr

        return show_expr(self)


Operand: TypeAlias = Expr | float


class Const(Expr):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        super().__init__(value.dtype.name, ())
        self.value = value


class IndexValue(Expr):
    """An index used as int64 data."""

    __slots__ = ("index",)

    def __init__(self, index: Index) -> None:
        super().__init__("int64", (), [index])
        self.index = index


class NonNegative(Expr):
    """`index >= 0`: the one form of every comparison between indices."""

    __slots__ = ("index",)

    def __init__(self, index: Index) -> None:
        super().__init__("bool", (), [index])
        self.index = index


class Load(Expr):
    """An element of a buffer. Where `guard` is false, nothing is read and the value is zero."""

    __slots__ = ("buffer", "guard", "indices")

    def __init__(self, buffer: Buffer, indices: tuple[Index, ...], guard: Expr) -> None:
        super().__init__(buffer.dtype, (guard,), indices)
        self.buffer, self.indices, self.guard = buffer, indices, guard

    @property
    def offset(self) -> Index:
        return self.buffer.offset(self.indices)


class Checked(Expr):
    """An index read from data. One outside `0 .. extent - 1` fails the call and yields 0.

    With `wraps`, a negative index counts from the end. Nothing is checked where `guard` is false.
    """

    __slots__ = ("extent", "guard", "value", "wraps")

    def __init__(self, value: Expr, extent: Index, guard: Expr, wraps: bool) -> None:
        super().__init__("int64", (value, guard), [extent])
        self.value, self.extent, self.guard, self.wraps = value, extent, guard, wraps


class Apply(Expr):
    """A primitive applied to its operands."""

    __slots__ = ("op",)

    def __init__(self, op: str, dtype: str, args: tuple[Expr, ...]) -> None:
        super().__init__(dtype, args)
        self.op = op


_Node = TypeVar("_Node", bound=Expr)


def intern(kind: type[_Node], *args: Any, key: object = None) -> _Node:
    key = key or (kind, *args)
    found: _Node | None = _interned.get(key)
    return _interned.setdefault(key, kind(*args)) if found is None else found


def const(value: Any, dtype: str) -> Const:
    with np.errstate(over="ignore"):
        array = np.array(value, dtype)
    return intern(Const, array[()], key=(dtype, array.tobytes()))


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def index_value(index: Index) -> Expr:
    return const(index, "int64") if isinstance(index, int) else intern(IndexValue, index)


def known_index(value: Expr) -> Index | None:
    """`value` as an index, if it is an integer that does not depend on data."""
    if isinstance(value, Const) and value.value.dtype.kind in "iu":
        return int(value.value)
    return value.index if isinstance(value, IndexValue) else None


def as_index(value: Expr) -> Index:
    """A non-negative int64 value, for use in a subscript."""
    known = known_index(value)
    return Opaque.of(value) if known is None else known


def at_most(left: Index, right: Index) -> Expr:
    gap = right - left
    if arith.is_nonnegative(gap):
        return TRUE
    return FALSE if arith.is_nonnegative(-gap - 1) else intern(NonNegative, gap)


def below(left: Index, right: Index) -> Expr:
    return at_most(left + 1, right)


def same(left: Index, right: Index) -> Expr:
    return at_most(left, right) & at_most(right, left)


def within(index: Index, extent: Index) -> Expr:
    return at_most(0, index) & below(index, extent)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = result & condition
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for operand in condition.operands for part in conjuncts(operand)]
    return [] if condition is TRUE else [condition]


def load(buffer: Buffer, indices: Sequence[Index], guard: Expr = TRUE) -> Expr:
    assert len(indices) == len(buffer.shape), f"{buffer} takes {len(buffer.shape)} indices"
    if guard is FALSE:
        return const(0, buffer.dtype)
    return intern(Load, buffer, tuple(indices), guard)


def checked(value: Expr, extent: Index, guard: Expr = TRUE, wraps: bool = True) -> Expr:
    if guard is FALSE:
        return const(0, "int64")
    known = known_index(value)
    for index in () if known is None else (known, known + extent * wraps):
        if within(index, extent) is TRUE:
            return index_value(index)
    return intern(Checked, value, extent, guard, wraps)


def cast(value: Expr, dtype: str) -> Expr:
    """The primitive joins a narrow type only to its wide one, so other casts go through that."""
    if value.dtype == dtype:
        return value
    value = widened(value)
    if wide := primitives.WIDE.get(dtype):
        if wide == "int32" and primitives.is_float(value.dtype):
            # What does not fit becomes 0, as in ml_dtypes. ONNX leaves it open.
            least, greatest = primitives.limits(dtype)
            value = select((value > least - 1) & (value < greatest + 1), value, 0)
        value = sticky_float32(value) if wide == "float32" else cast(value, wide)
    return value if value.dtype == dtype else apply("cast", value, dtype=dtype)


def widened(value: Expr) -> Expr:
    wide = primitives.WIDE.get(value.dtype)
    return apply("cast", value, dtype=wide) if wide else value


def sticky_float32(value: Expr) -> Expr:
    """Rounds to odd, so that rounding again to a narrow float is the same as rounding once."""
    if value.dtype == "float32" or primitives.itemsize(value.dtype) < 4:
        return cast(value, "float32")
    exact = cast(value, "float64")
    near = cast(exact, "float32")
    wanted, got = apply("abs", exact), apply("abs", cast(near, "float64"))
    toward_zero = bitcast(near, "int32") - cast(got > wanted, "int32")
    return bitcast(toward_zero | cast((got > wanted) | (got < wanted), "int32"), "float32")


def bitcast(value: Expr, dtype: str) -> Expr:
    return apply("bitcast", value, dtype=dtype)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Chooses between two values, both of which are computed."""
    return apply("select", condition, if_true, if_false)


def floor_remainder(x: Expr, y: Expr) -> Expr:
    """The remainder that takes the sign of the divisor."""
    rest = apply("rem", x, y)
    return select(apply("ne", rest, 0) & apply("xor", rest < 0, y < 0), rest + y, rest)


def floor_quotient(x: Expr, y: Expr) -> Expr:
    if primitives.is_float(x.dtype):
        return apply("floor", x / y)
    return x / y - cast(apply("ne", apply("rem", x, y), floor_remainder(x, y)), x.dtype)


def apply(op: str, *operands: Operand, dtype: str | None = None) -> Expr:
    """Builds a primitive. Python numbers take the type of the other operands."""
    data = operands[1:] if op == "select" else operands
    common = next(operand.dtype for operand in data if isinstance(operand, Expr))
    if common in primitives.WIDE and op not in primitives.MOVES:
        result = apply(op, *[widened(x) if isinstance(x, Expr) else x for x in operands])
        return result if op in primitives.COMPARISONS else cast(result, common)
    args = tuple(x if isinstance(x, Expr) else const(x, common) for x in operands)
    assert all(arg.dtype == common for arg in args[-len(data) :]), f"mixed types in {op}"
    dtype = dtype or ("bool" if op in primitives.COMPARISONS else common)
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) == len(args):
        return const(primitives.compute(op, dtype, values), dtype)
    simpler = None
    if op == "select":
        simpler = _simplify_select(*args)
    elif common == "bool":
        simpler = _simplify_logic(op, args)
    elif common == "int64" and len(args) == 2:
        simpler = _simplify_indices(op, *args)
    return intern(Apply, op, dtype, args) if simpler is None else simpler


def _simplify_select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr | None:
    if condition is TRUE or if_true is if_false:
        return if_true
    if condition is FALSE:
        return if_false
    if isinstance(if_true, Load) and if_true.guard is condition:
        return if_true if if_false is const(0, if_true.dtype) else None
    return None


def _simplify_logic(op: str, args: tuple[Expr, ...]) -> Expr | None:
    if op == "not" and isinstance(args[0], NonNegative):
        return below(args[0].index, 0)
    if op == "not" and isinstance(args[0], Apply) and args[0].op == "or":
        return ~args[0].operands[0] & ~args[0].operands[1]
    if op in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        if absorbing in args:
            return absorbing
        if neutral in args or args[0] is args[1]:
            return args[1] if args[0] is neutral else args[0]
    return None


def _simplify_indices(op: str, first: Expr, second: Expr) -> Expr | None:
    """Arithmetic on sizes stays symbolic, which is how a graph's shape arithmetic folds."""
    left, right = known_index(first), known_index(second)
    # Indices never wrap around, so constants big enough to overflow stay plain data.
    if left is None or right is None:
        return None
    if any(isinstance(side, int) and abs(side) >= 2**32 for side in (left, right)):
        return None
    match op:
        case "add" | "sub":
            return index_value(left + right if op == "add" else left - right)
        case "mul":
            return index_value(left * right)
        case "min" | "max":
            return index_value((arith.minimum if op == "min" else arith.maximum)(left, right))
        case "div" | "rem" if arith.is_nonnegative(left) and arith.is_nonnegative(right - 1):
            return index_value(left // right if op == "div" else left % right)
        case "lt" | "le":
            return (below if op == "lt" else at_most)(left, right)
        case "eq" | "ne":
            return same(left, right) if op == "eq" else ~same(left, right)
    return None
