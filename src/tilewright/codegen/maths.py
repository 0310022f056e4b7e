"""float32 exponentials, logarithms, tanh and erf as plain arithmetic, which vectorises inline.

Coefficients are minimax fits for relative error, lowest power first. Each result is within
6 units in the last place, and NaN and infinity behave as in the C library.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.expr import ROUNDER, Expr, apply, select
from tilewright.ops.elementwise import polynomial

_LN2_HIGH = 0.693359375  # has few bits, so its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP = (1, 0.999999707, 0.499991483, 0.166676376, 0.0418980973, 0.00829028362)
_EXP2_AROUND_0 = (1, 0.693146978, 0.24022242, 0.0555073376, 0.009671518, 0.00132647425)
_EXP2_UP_TO_1 = (1, 0.693151312, 0.240164444, 0.055799935, 0.00901699972, 0.00186714452)
_EXPM1 = tuple(1 / math.factorial(power) for power in range(1, 11))
_LOG = (0.666667765, 0.39977527, 0.298721532)
_TANH_TOP = (0.999999979, 0.133810262, 0.00349558884, 2.06090939e-05, 1.33546769e-08)
_TANH_BOTTOM = (1, 0.467143418, 0.0258769849, 0.000328563598, 7.77656476e-07)
_ERF_TOP = (1.12837915, 0.189667656, 0.0526681964, 0.00373838282, 0.00028506321, 2.06646929e-06)
_ERF_BOTTOM = (1, 0.501421365, 0.113819305, 0.0149143504, 0.00115738543, 3.82700325e-05)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _bits(x: Expr) -> Expr:
    return apply("bitcast", x, dtype="int32")


def _from_bits(x: Expr) -> Expr:
    return apply("bitcast", x, dtype="float32")


def _exp(x: Expr) -> Expr:
    x = _clamp(x, -104, 89)
    power = apply("fma", x, math.log2(math.e), ROUNDER) - ROUNDER
    rest = apply("fma", power, -_LN2_LOW, apply("fma", power, -_LN2_HIGH, x))
    return apply("scale2", polynomial(rest, _EXP), power)


def _exp2(x: Expr) -> Expr:
    """Quicker than `_exp`, but 0 below 2**-126.5 and infinity above 2**127.5."""
    x = _clamp(x, -127, 128)
    biased = x + (ROUNDER + 127)
    power = _from_bits(apply("shl", _bits(biased), 23))
    return polynomial(x - (biased - (ROUNDER + 127)), _EXP2_AROUND_0) * power


def exp2_by_parts(x: Expr) -> Expr:
    """For processors with instructions for both parts."""
    return apply("scale2", polynomial(apply("fraction", x), _EXP2_UP_TO_1), x)


def _scale2(x: Expr, power: Expr) -> Expr:
    """Multiplies by two factors, because one cannot reach both infinity and the denormals."""
    whole = _bits(power + ROUNDER) - _bits(ex.const(ROUNDER, "float32"))
    half = apply("shr", whole, 1)
    for part in (half, whole - half):
        x = x * _from_bits(apply("shl", part + 127, 23))
    return x


def _log(x: Expr) -> Expr:
    is_tiny = x < 2.0**-126
    root_half = _bits(ex.const(math.sqrt(0.5), "float32"))
    shifted = _bits(select(is_tiny, x * 2.0**24, x)) - root_half
    mantissa = _from_bits((shifted & 0x7FFFFF) + root_half)
    power = ex.cast(apply("shr", shifted, 23), "float32")
    power = select(is_tiny, power - 24, power)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = apply("fma", ratio * square, polynomial(square, _LOG), ratio + ratio)
    result = apply("fma", power, _LN2_HIGH, apply("fma", power, _LN2_LOW, series))
    special = select(apply("eq", x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def _expm1(x: Expr) -> Expr:
    return select(apply("abs", x) < 0.7, x * polynomial(x, _EXPM1), _exp(x) - 1)


def _log1p(x: Expr) -> Expr:
    """The second term puts back what rounding `1 + x` lost."""
    rounded = 1 + x
    lost = select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return _log(rounded) + lost


def _saturating(x: Expr, top: Sequence[float], bottom: Sequence[float], limit: float) -> Expr:
    """An odd function that reaches 1 at `limit`. The fit passes 1 beyond it, and is clamped."""
    x = _clamp(x, -limit, limit)
    square = x * x
    return _clamp(x * polynomial(square, top) / polynomial(square, bottom), -1, 1)


def dot(op: str, left: Expr, right: Expr, total: Expr) -> Expr:
    """A dot product in plain int32 arithmetic."""
    bits, is_signed = primitives.DOTS[op]
    for shift in range(0, 32, bits):
        x, y = (apply("shr", apply("shl", word, shift), 32 - bits) for word in (left, right))
        total = total + (x if is_signed else x & 2**bits - 1) * y
    return total


def word(*parts: Expr) -> Expr:
    bits = 32 // len(parts)
    fields = (ex.cast(part, "int32") & 2**bits - 1 for part in parts)
    return functools.reduce(Expr.__or__, (apply("shl", x, k * bits) for k, x in enumerate(fields)))


def _to_byte(x: Expr) -> Expr:
    return ex.cast(_bits(apply("min", select(x > 0, x, 0), 255) + ROUNDER), "uint8")


INLINE: dict[str, Callable[..., Expr]] = {
    "to_byte": _to_byte,
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log1p": _log1p,
    "scale2": _scale2,
    "log": _log,
    "tanh": lambda x: _saturating(x, _TANH_TOP, _TANH_BOTTOM, 10),
    "erf": lambda x: _saturating(x, _ERF_TOP, _ERF_BOTTOM, 4.25),
}
