"""Softmax and normalisation: reductions whose result goes back to every element."""

from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.tensor import Tensor, compute
from tilewright.ops import elementwise, reduction
from tilewright.ops.operator import (
    Kind,
    broadcast_indices,
    operator,
    require,
    require_float,
    require_same_dtype,
)


def _below_peak(x: Buffer, axes: tuple[int, ...]) -> Tensor:
    require_float(x)
    return elementwise.subtract(x, reduction.reduce(x, axes=axes, combiner="max"))


@operator(Kind.OPAQUE)
def softmax(x: Buffer, *, axes: tuple[int, ...]) -> Tensor:
    shifted = _below_peak(x, axes)
    powers = compute("exp", x.shape, lambda *i: elementwise.quick_exp(shifted[i]))
    total = reduction.reduce(powers, axes=axes, combiner="add")
    return elementwise.multiply(powers, compute("inverse", total.shape, lambda *i: 1 / total[i]))


@operator(Kind.OPAQUE)
def log_softmax(x: Buffer, *, axes: tuple[int, ...]) -> Tensor:
    shifted = _below_peak(x, axes)

    # The peak's own term of 1 is left out of the sum, where it would round small terms away.
    def term(at: tuple[Index, ...]) -> Expr:
        return ex.select(ex.apply("eq", shifted[at], 0), 0, ex.apply("exp", shifted[at]))

    def peak(at: tuple[Index, ...]) -> Expr:
        return ex.cast(ex.apply("eq", shifted[at], 0), x.dtype)

    rest = reduction.reduce_elements("sum", x.shape, axes, "add", term)
    peaks = reduction.reduce_elements("peaks", x.shape, axes, "add", peak)
    log = compute("log", rest.shape, lambda *i: ex.apply("log1p", rest[i] + (peaks[i] - 1)))
    return elementwise.subtract(shifted, log)


@operator(Kind.OPAQUE)
def normalize(
    x: Buffer, scale: Buffer, bias: Buffer, *, axes: tuple[int, ...], epsilon: float
) -> Tensor:
    """Layer, instance or group norm. Squaring after centring avoids cancellation."""
    require_float(x)
    require_same_dtype(x, scale, bias)
    centred = elementwise.subtract(x, reduction.mean(x, axes=axes))
    variance = reduction.mean(elementwise.multiply(centred, centred), axes=axes)

    def inverse_deviation(*indices: Index) -> Expr:
        return 1 / ex.apply("sqrt", variance[indices] + epsilon)

    unit = elementwise.multiply(centred, compute("inverse", variance.shape, inverse_deviation))
    shape = elementwise.add(elementwise.multiply(unit, scale), bias).shape
    require(len(shape) == len(x.shape), "the scale and bias have more axes than the data")
    require(ex.all_of(map(ex.same, shape, x.shape)), "the scale and bias do not fit the data")

    def element(*i: Index) -> Expr:
        gain, shift = scale[broadcast_indices(i, scale)], bias[broadcast_indices(i, bias)]
        return ex.apply("fma", unit[i], gain, shift)

    return compute("normalize", x.shape, element)
