"""The transforms of Winograd's convolution along one line, by Toom and Cook's method.

A line of `span` inputs and a filter of `taps` give `span - taps + 1` results from `span` products.
With a span of 1 the transforms do nothing.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop.expr import Expr
from tilewright.loop.tensor import combine

# Besides 0 and infinity, polynomials are evaluated at plus and minus these, by the span.
# 3/2 and 2/3 give half the rounding error of the usual 1 and 2.
POINTS = {4: (1.0,), 6: (1.5, 2 / 3)}


def _finite_points(span: int) -> list[float]:
    return [0.0, *(sign * point for point in POINTS[span] for sign in (1, -1))]


def _weighted(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """Terms with a weight of 1 come first, so that the others are fused multiply-adds."""
    kept = sorted((term for term in terms if abs(term[0]) > 1e-12), key=lambda term: term[0] != 1)
    scaled = [value if weight == 1 else value * float(weight) for weight, value in kept]
    return reduce(lambda total, term: combine("add", total, term), scaled)


def into_points(pixels: Sequence[Expr]) -> list[Expr]:
    """The input transform. Opposite points share their even and odd halves."""
    if len(pixels) == 1:
        return list(pixels)
    points = _finite_points(len(pixels))

    def part(roots: Sequence[float], parity: slice) -> Expr:
        weights = np.polynomial.polynomial.polyfromroots(roots).round(12)
        return _weighted(list(zip(weights.tolist(), pixels, strict=False))[parity])

    results = [part(points[1:], slice(None))]
    for point in POINTS[len(pixels)]:
        others = [other for other in points if other != point]
        even, odd = part(others, slice(0, None, 2)), part(others, slice(1, None, 2))
        results += [even + odd, even - odd]
    return [*results, part(points, slice(None))]


def into_pixels(values: Sequence[Expr], count: int) -> list[Expr]:
    """The output transform."""
    if len(values) == 1:
        return list(values)
    pairs = list(zip(POINTS[len(values)], values[1:-1:2], values[2:-1:2], strict=True))
    results = []
    for power in range(count):
        terms = [(point**power, x - y if power % 2 else x + y) for point, x, y in pairs]
        results.append(
            _weighted([*terms, (power == 0, values[0]), (power == count - 1, values[-1])])
        )
    return results


def weight_at(point: Index, span: int, taps: int, tap: Callable[[int], Expr]) -> Expr:
    """The weight transform, in float64, at one of its points."""
    if span == 1:
        return tap(0)
    points = _finite_points(span)
    scales = [np.prod([p - other for other in points if other != p]) for p in points]

    def factor(power: int) -> Expr:
        chosen: Expr = ex.const(power == taps - 1, "float64")
        for number in reversed(range(len(points))):
            value = points[number] ** power / scales[number]
            chosen = ex.select(ex.at_most(point, number), value, chosen)
        return chosen

    return reduce(Expr.__add__, (factor(power) * tap(power) for power in range(taps)))
