"""Operators that work on each element alone, with broadcasting."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.expr import Buffer, Expr, apply, select
from tilewright.loop.tensor import Tensor, compute
from tilewright.ops.operator import (
    Operator,
    broadcast_indices,
    broadcast_shape,
    require,
    require_float,
    require_same_dtype,
)

Check = Callable[..., None]

# Operators made by `pointwise`, which give the same result in any order of axes.
POINTWISE: set[Operator] = set()


def _numbers(*inputs: Buffer) -> None:
    require_same_dtype(*inputs)
    require(inputs[0].dtype != "bool", "needs numbers, not bool")


def _floats(*inputs: Buffer) -> None:
    require_same_dtype(*inputs)
    require_float(*inputs)


def _bits(*inputs: Buffer) -> None:
    require_same_dtype(*inputs)
    require(not primitives.is_float(inputs[0].dtype), "needs integers or bool")


def _choice(condition: Buffer, *values: Buffer) -> None:
    require(condition.dtype == "bool", f"the condition must be bool, not {condition.dtype}")
    require_same_dtype(*values)


def _anything(*inputs: Buffer) -> None:
    """Every type will do."""


def pointwise(name: str, formula: Callable[..., Expr], check: Check = _floats) -> Operator:
    def define(*inputs: Buffer, **attributes: Any) -> Tensor:
        check(*inputs)

        def element(*indices: Index) -> Expr:
            return formula(*[x[broadcast_indices(indices, x)] for x in inputs], **attributes)

        return compute(name, broadcast_shape(*[x.shape for x in inputs]), element)

    define.__signature__ = inspect.signature(formula)  # type: ignore[attr-defined]
    op = Operator(name, define)
    POINTWISE.add(op)
    return op


def _formula(check: Check = _floats) -> Callable[[Callable[..., Expr]], Operator]:
    return lambda formula: pointwise(formula.__name__, formula, check)


_FUNCTION_NAMES = ("sqrt", "floor", "ceil", "round", *primitives.TRANSCENDENTAL)


def _primitive(name: str, primitive: str, check: Check) -> Operator:
    if primitive in ("neg", "abs", "not") or name in _FUNCTION_NAMES:
        return pointwise(name, lambda x: apply(primitive, x), check)
    return pointwise(name, lambda x, y: apply(primitive, x, y), check)


copy = pointwise("copy", lambda x: x, _anything)
cast = pointwise("cast", lambda x, *, dtype: ex.cast(x, dtype), _anything)
where = pointwise("where", select, _choice)


@_formula(_numbers)
def reinterpret(x: Expr, *, dtype: str) -> Expr:
    is_same_width = dtype != "bool" and primitives.bits(dtype) == primitives.bits(x.dtype)
    require(is_same_width, f"the bits of {x.dtype} cannot be read as {dtype}")
    return apply("bitcast", x, dtype=dtype)


add = _primitive("add", "add", _numbers)
subtract = _primitive("subtract", "sub", _numbers)
multiply = _primitive("multiply", "mul", _numbers)
divide = _primitive("divide", "div", _numbers)
remainder = _primitive("remainder", "rem", _numbers)
maximum = _primitive("maximum", "max", _numbers)
minimum = _primitive("minimum", "min", _numbers)
negative = _primitive("negative", "neg", _numbers)
absolute = _primitive("abs", "abs", _numbers)
less = _primitive("less", "lt", _numbers)
less_equal = _primitive("less_equal", "le", _numbers)
equal = _primitive("equal", "eq", require_same_dtype)
bitwise_and = _primitive("bitwise_and", "and", _bits)
bitwise_or = _primitive("bitwise_or", "or", _bits)
bitwise_xor = _primitive("bitwise_xor", "xor", _bits)
bitwise_not = _primitive("bitwise_not", "not", _bits)

# Functions of one float, by the name of their primitive.
FUNCTIONS = {name: _primitive(name, name, _floats) for name in _FUNCTION_NAMES if name != "pow"}


floor_remainder = pointwise("floor_remainder", ex.floor_remainder, _numbers)
floor_divide = pointwise("floor_divide", ex.floor_quotient, _numbers)


def _truncate(x: Expr) -> Expr:
    return select(x < 0, apply("ceil", x), apply("floor", x)) if primitives.is_float(x.dtype) else x


truncate = pointwise("truncate", _truncate, _numbers)
truncating_divide = pointwise("truncating_divide", lambda x, y: _truncate(x / y), _numbers)


@_formula()
def round_away(x: Expr) -> Expr:
    """Rounds halves away from zero."""
    whole = _truncate(x)
    return select(apply("abs", x - whole) >= 0.5, select(x < 0, whole - 1, whole + 1), whole)


def _shift(op: str, x: Expr, count: Expr) -> Expr:
    """A count outside the type's width shifts every bit out."""
    last = 8 * primitives.itemsize(x.dtype) - 1
    is_inside = (count >= 0) & (count <= last)
    shifted = apply(op, x, select(is_inside, count, last))
    return select(is_inside, shifted, apply(op, shifted, 1))


def _integers(*inputs: Buffer) -> None:
    _numbers(*inputs)
    _bits(*inputs)


left_shift = pointwise("left_shift", partial(_shift, "shl"), _integers)
right_shift = pointwise("right_shift", partial(_shift, "shr"), _integers)


@_formula(_anything)
def power(x: Expr, y: Expr) -> Expr:
    if primitives.is_float(x.dtype) and x.dtype == y.dtype:
        return apply("pow", x, y)
    if primitives.is_float(x.dtype) or primitives.is_float(y.dtype):
        return ex.cast(apply("pow", ex.cast(x, "float64"), ex.cast(y, "float64")), x.dtype)
    # Repeated squaring is exact where float64 is not.
    result: Expr = ex.const(1, x.dtype)
    square, magnitude = x, ex.cast(apply("abs", ex.cast(y, "int64")), "uint64")
    for bit in range(8 * primitives.itemsize(x.dtype)):
        result = select(apply("ne", magnitude & (1 << bit), 0), result * square, result)
        square = square * square
    return select(y < 0, 1 / select(apply("eq", apply("abs", x), 1), result, 0), result)


@_formula(_numbers)
def sign(x: Expr) -> Expr:
    one = ex.const(1, x.dtype)
    return select(x > 0, one, select(x < 0, -one, x))


@_formula()
def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


@_formula()
def is_inf(x: Expr, *, positive: bool, negative: bool) -> Expr:
    return (apply("eq", x, math.inf) & positive) | (apply("eq", x, -math.inf) & negative)


@_formula(_numbers)
def relu(x: Expr) -> Expr:
    return apply("max", x, 0)


@_formula(_numbers)
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return select(x < 0, x * slope, x)


def quick_exp(x: Expr, factor: float = 1) -> Expr:
    """`exp(factor * x)`, as if `x` were off by one rounding."""
    return apply("exp2", x * (factor * math.log2(math.e)))


sigmoid = pointwise("sigmoid", lambda x: 1 / (1 + quick_exp(x, -1)))
silu = pointwise("silu", lambda x: x / (1 + quick_exp(x, -1)))


def _ramp(x: Expr, *, alpha: float, beta: float) -> Expr:
    return apply("min", apply("max", apply("fma", x, alpha, beta), 0), 1)


hard_sigmoid = pointwise("hard_sigmoid", _ramp)
hard_swish = pointwise("hard_swish", lambda x: x * _ramp(x, alpha=1 / 6, beta=0.5))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The lowest power comes first."""
    result: Expr = ex.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = apply("fma", result, x, coefficient)
    return result


# A minimax fit of log2 of the normal distribution's tail up to 6.5.
_LOG_TAIL = (
    *(-1, -1.15111422, -0.459120013, -0.0527806529, 0.00748512803),
    *(-0.000460209494, -5.46307292e-05, 1.25885694e-05, -7.01125901e-07),
)


@_formula()
def gelu(x: Expr, *, approximate: bool) -> Expr:
    """In float32, `1 + erf` and `1 + tanh` would cancel for negative `x`."""
    if approximate:
        slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
        return x / (1 + apply("exp2", x * apply("fma", x * x, 0.044715 * slope, slope)))
    if x.dtype != "float32":
        return x * apply("fma", apply("erf", x * math.sqrt(0.5)), 0.5, 0.5)
    distance = apply("min", apply("abs", x), 13)  # where the tail has underflowed
    tail = apply("exp2", polynomial(distance, _LOG_TAIL))
    return apply("fma", -distance, tail, apply("max", x, 0))


@_formula()
def elu(x: Expr, *, alpha: float, gain: float = 1, width: float = 1) -> Expr:
    """With a `gain` this is SELU, and with `width` equal to `alpha` it is CELU."""
    return select(x < 0, alpha * apply("expm1", x / width), x) * gain


def _softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + apply("log1p", apply("exp", -apply("abs", x)))


softplus = pointwise("softplus", _softplus)
mish = pointwise("mish", lambda x: x * apply("tanh", _softplus(x)))
softsign = pointwise("softsign", lambda x: x / (1 + apply("abs", x)))
