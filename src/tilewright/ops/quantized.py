"""Conversions between real numbers and quantised ones."""

import math

from tilewright import arith
from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop import narrow, primitives
from tilewright.loop.expr import Buffer, Expr, apply, select
from tilewright.loop.tensor import Tensor, compute
from tilewright.ops.elementwise import pointwise
from tilewright.ops.operator import Operator, operator, require, with_item
from tilewright.ops.reduction import reduce_elements

LEAST_ROW_SCALE = 2.0**-120


def _numbers(*inputs: Buffer) -> None:
    require(all(x.dtype != "bool" for x in inputs), "needs numbers, not bool")


def _clamped(x: Expr, dtype: str) -> Expr:
    least, greatest = primitives.finite_limits(dtype)
    return apply("min", apply("max", x, least), greatest)


def _saturating_cast(x: Expr, *, dtype: str, clamps_infinity: bool) -> Expr:
    value = ex.sticky_float32(x)
    clamped = _clamped(value, dtype)
    if not clamps_infinity:
        clamped = select(apply("abs", value) < math.inf, clamped, value)
    return ex.cast(clamped, dtype)


def _power_of_two(x: Expr, *, round_mode: str, saturate: bool) -> Expr:
    require(round_mode in narrow.ROUND_MODES, f"unknown round_mode {round_mode!r}")
    return narrow.power_of_two(ex.sticky_float32(x), round_mode, saturate)


def _to_byte(x: Expr) -> Expr:
    return apply("to_byte", x, dtype="uint8")


def _flip_sign(x: Expr) -> Expr:
    """Moves a byte between 0 to 255 and -128 to 127."""
    return ex.cast(
        apply("xor", ex.cast(x, "uint8"), 128), "int8" if x.dtype == "uint8" else "uint8"
    )


def _stored(steps: Expr, zero: Expr, dtype: str, saturate: bool = True) -> Expr:
    """Rounds before it adds the zero point, which would move ties if it were odd."""
    steps = ex.widened(steps)
    zero = ex.cast(zero, steps.dtype)
    if dtype in ("uint8", "int8"):
        lift = 128 * (dtype == "int8")
        byte = _to_byte(ex.cast(apply("round", steps) + (zero + lift), "float32"))
        return _flip_sign(byte) if lift else byte
    if not primitives.is_float(dtype):
        return ex.cast(_clamped(apply("round", steps) + zero, dtype), dtype)
    # Subtracting keeps the sign of a negative zero.
    moved = steps - (0 - zero)
    return ex.cast(_clamped(moved, dtype) if saturate else moved, dtype)


def _quantize(
    x: Expr, scale: Expr, zero: Expr, *, precision: str, dtype: str, saturate: bool
) -> Expr:
    return _stored(ex.cast(x, precision) / ex.cast(scale, precision), zero, dtype, saturate)


def _centre(x: Expr, zero: Expr) -> Expr:
    wide = "float32" if primitives.is_float(x.dtype) else "int32"
    return ex.cast(x, wide) - ex.cast(zero, wide)


def _dequantize(x: Expr, scale: Expr, zero: Expr, *, dtype: str) -> Expr:
    return ex.cast(ex.cast(_centre(x, zero), "float32") * ex.cast(scale, "float32"), dtype)


def _requantize(total: Expr, factor: Expr, zero: Expr, *, dtype: str) -> Expr:
    """float32 would drop the low bits of a large sum."""
    return _stored(ex.cast(total, "float64") * ex.cast(factor, "float64"), zero, dtype)


def _rescale(*operands: Expr, low: float, high: float, dtype: str, odd: bool = False) -> Expr:
    """Takes pairs of a term and its factor, and then a shift. It clips their sum.

    With `odd`, 1 is added after rounding: the part of a zero point that would move ties.
    """
    *pairs, total = operands
    for term, factor in zip(pairs[::2], pairs[1::2], strict=True):
        total = apply("fma", ex.cast(term, "float32"), factor, total)
    total = apply("max", total, low) if low > -math.inf else total
    total = apply("min", total, high) if high < math.inf else total
    total = apply("round", total) + 1 if odd else total
    return _to_byte(total) if dtype == "uint8" else total


def _quantize_rows(x: Expr, gain: Expr, scale: Expr, *, zero: int) -> Expr:
    return _to_byte(apply("fma", x * gain, 1 / scale, zero))


@operator()
def row_scales(x: Buffer, gains: Buffer, *, zero: int) -> Tensor:
    """For each row of `x * gains`, the scale with which it just fits into bytes around `zero`."""

    def size(at: tuple[Index, ...]) -> Expr:
        value = x[at] * gains[at[-1]]
        if zero != 128:
            value = select(value < 0, value * ((255 - zero) / zero), value)
        # Sizes compare as their bits do, which is quicker, and puts NaN above them all.
        return ex.bitcast(value, "int32") & 0x7FFFFFFF

    peaks = reduce_elements("peak", x.shape, [len(x.shape) - 1], "max", size)

    def scale(*i: Index) -> Expr:
        return apply("max", ex.bitcast(peaks[i], "float32") * (1 / (255 - zero)), LEAST_ROW_SCALE)

    return compute("scale", peaks.shape, scale)


flip_sign = pointwise("flip_sign", _flip_sign, _numbers)
rescale = pointwise("rescale", _rescale, _numbers)
quantize_rows = pointwise("quantize_rows", _quantize_rows)
saturating_cast = pointwise("saturating_cast", _saturating_cast, lambda x: None)
power_of_two = pointwise("power_of_two", _power_of_two, lambda x: None)
quantize = pointwise("quantize", _quantize, _numbers)
dequantize = pointwise("dequantize", _dequantize, _numbers)
requantize = pointwise("requantize", _requantize, _numbers)
# The difference from the zero point, in a type wide enough for sums of products.
centre = pointwise("centre", _centre, _numbers)


def _blocked(op: Operator) -> Operator:
    """`op` with a scale and a zero point for each `block` elements along `axis`."""

    def define(x: Buffer, *parameters: Buffer, axis: int, block: int, **others: object) -> Tensor:
        shape = with_item(x.shape, axis, arith.ceildiv(x.shape[axis], block))

        def spread(values: Buffer) -> Buffer:
            if not values.shape:
                return values
            message = f"blocks of {block} need scales and zero points of shape {list(shape)}"
            require(len(values.shape) == len(shape), message)
            require(ex.all_of(map(ex.same, values.shape, shape)), message)

            def element(*i: Index) -> Expr:
                return values[with_item(i, axis, i[axis] // block)]

            return compute("blocks", x.shape, element)

        return op(x, *map(spread, parameters), **others)

    return Operator(f"{op.name}_blocks", define)


quantize_blocks, dequantize_blocks = _blocked(quantize), _blocked(dequantize)
