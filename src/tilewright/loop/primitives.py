"""The scalar operations of the loop IR, and their meaning in NumPy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.errors import Error

# Narrow types are only stored, chosen and converted. Each does its arithmetic in a wide type.
WIDE = {
    **dict.fromkeys(("float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"), "float32"),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), "float32"),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"), "float32"),
    **dict.fromkeys(("int4", "uint4", "int2", "uint2"), "int32"),
}
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float32", "float64", *WIDE),
)
MOVES = frozenset({"select", "cast", "bitcast"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
# The bits of a field in each dot product, and whether the left operand's fields are signed.
DOTS = {"dot2": (16, True), "dot4": (8, False), "signed_dot4": (8, True)}

# The C library has each of these under the same name.
TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}


def supported(dtype: str) -> str:
    if dtype not in DTYPES:
        raise Error(f"the element type {dtype} is not supported; the types are {', '.join(DTYPES)}")
    return dtype


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def type_info(dtype: str) -> Any:
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def bits(dtype: str) -> int:
    """A type of under eight bits still takes a byte for each element, and uses its low bits."""
    return int(type_info(dtype).bits) if dtype in WIDE else 8 * itemsize(dtype)


def code_of(value: Any) -> int:
    """The bits of one NumPy value."""
    return int.from_bytes(np.asarray(value).tobytes(), "little")


def finite_limits(dtype: str) -> tuple[float, float]:
    if dtype == "bool":
        return False, True
    number = float if is_float(dtype) else int
    return number(type_info(dtype).min), number(type_info(dtype).max)


def limits(dtype: str) -> tuple[float, float]:
    """The least and greatest value of a type. The names of floats with no infinity have "fn"."""
    return (-math.inf, math.inf) if is_float(dtype) and "fn" not in dtype else finite_limits(dtype)


def _divide(left: Any, right: Any) -> Any:
    """Integers round toward zero, and give 0 for a zero divisor."""
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right


def _cast(value: Any, dtype: str) -> Any:
    """Floats saturate on their way to integers, and NaN becomes 0."""
    if dtype == "float8_e8m0fnu":
        # ml_dtypes rounds every denormal above the least power upward, and lesser ones to it.
        value = np.where(
            value < 2.0**-127, np.nan, np.where(value < 1.5 * 2.0**-127, 2.0**-127, value)
        )
    if value.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return value.astype(dtype)
    low, high = (np.array(limit, dtype) for limit in limits(dtype))
    inside = np.where(np.isnan(value), 0, value).astype(dtype)
    return np.where(value >= high, high, np.where(value <= low, low, inside))


def _dot(left: Any, right: Any, total: Any, *, bits: int, is_signed: bool) -> Any:
    """Adds the products of the fields of two int32 to `total`. Those of `right` are signed."""
    for shift in range(0, 32, bits):
        x, y = (word << shift >> 32 - bits for word in (left, right))
        total = total + (x if is_signed else x & 2**bits - 1) * y
    return total


def _word(*parts: Any) -> Any:
    """Two or four bytes, each extended to fill its share of an int32. The first is the lowest."""
    bits = 32 // len(parts)
    return sum((x.astype(np.int32) & 2**bits - 1) << k * bits for k, x in enumerate(parts))


def _to_tfloat32(value: Any) -> Any:
    """Rounds a float32 to 11 significant bits, with halves away from zero."""
    bits = value.view(np.int32) + np.int32(0x1000) & np.int32(-0x2000)
    return np.where(np.isnan(value), np.float32(np.nan), bits.view(np.float32))


_NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "fma": lambda a, b, c: a * b + c,
    **{name: partial(_dot, bits=bits, is_signed=sign) for name, (bits, sign) in DOTS.items()},
    "word": _word,
    "to_byte": lambda value: _cast(np.rint(value), "uint8"),
    "to_tfloat32": _to_tfloat32,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "abs": np.abs,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp2": np.exp2,  # machine code may round its outermost finite powers to 0 and infinity
    "fraction": lambda value: np.where(np.isinf(value), 0, value - np.floor(value)),
    "scale2": lambda value, power: value * np.exp2(np.floor(power), dtype=np.float64),
    **TRANSCENDENTAL,
}


def compute(op: str, dtype: str, args: list[Any]) -> Any:
    """Applies a primitive to NumPy values, giving an array of `dtype`."""
    arrays = [np.asarray(arg) for arg in args]
    with np.errstate(all="ignore"):
        if op == "cast":
            return _cast(arrays[0], dtype)
        if op == "bitcast":
            return arrays[0].view(dtype)
        return np.asarray(_NUMPY[op](*arrays), dtype)
