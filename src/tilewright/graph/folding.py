"""Constant folding, of numbers and of symbolic sizes. It runs each operator's own definition."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from tilewright import arith
from tilewright.arith import Index
from tilewright.graph.ir import Call, Constant, Node
from tilewright.loop import expr as ex
from tilewright.loop.evaluate import evaluate
from tilewright.loop.expr import Buffer, Const, Expr, Load
from tilewright.loop.rewrite import LoadRule, rewrite, walk
from tilewright.loop.tensor import Tensor, combine, identity, stages
from tilewright.ops.indexing import literal
from tilewright.ops.operator import Kind, Shape, placeholders
from tilewright.ops.quantized import dequantize, dequantize_blocks

# Beyond these, computing at run time is cheaper than storing, or than NumPy at compile time.
_ALWAYS_FOLDED_ELEMENTS = 1 << 16
_MOST_REDUCTION_STEPS = 1 << 25
_MOST_SYMBOLIC_ELEMENTS = 64


def fold(call: Call, is_forced: bool = False) -> Node:
    """A constant or literal equal to `call` where there is one, or else `call`.

    Unless it `is_forced`, quantised weights stay narrow, and long work is left for run time.
    """
    size = call.type.size
    if not all(isinstance(extent, int) for extent in call.shape) or call.op is literal:
        return call
    if call.kind == Kind.SEALED:
        return call
    if size == 0:
        return Constant(np.empty([arith.estimate(extent) for extent in call.shape], call.dtype))
    constants = [arg for arg in call.args if isinstance(arg, Constant)]
    is_numeric = len(constants) == len(call.args)
    if not is_numeric and any(elements(arg) is None for arg in call.args):
        return call
    inputs = placeholders([arg.type for arg in call.args])
    result = call.op(*inputs, **call.attrs)
    if not is_numeric or any(arith.symbols(stage.value.leaves) for stage in stages(result)):
        return _fold_symbolic(call, inputs, result)
    stored = sum(constant.array.size for constant in constants)
    is_large = arith.estimate(size) > max(_ALWAYS_FOLDED_ELEMENTS, 2 * stored)
    is_long = _reduction_steps(result) > _MOST_REDUCTION_STEPS
    if not is_forced and (is_large or is_long or is_narrow_weight(call)):
        return call
    return Constant(evaluate(result, {x: c.array for x, c in zip(inputs, constants, strict=True)}))


def is_narrow_weight(call: Call) -> bool:
    if call.op not in (dequantize, dequantize_blocks) or call.rank < 2 or call.dtype != "float32":
        return False
    is_narrow = call.args[0].dtype in ("int8", "uint8", "int4", "uint4")
    is_known = all(isinstance(arg, Constant) for arg in call.args)
    return is_narrow and is_known and call.type.size != 1


def _reduction_steps(result: Tensor) -> int:
    steps = [
        stage.size * arith.product(axis.extent for axis in stage.reduction.axes)
        for stage in stages(result)
        if stage.reduction
    ]
    return arith.estimate(sum(steps))


def elements(node: Node) -> Sequence[Expr] | None:
    """The elements of a small tensor that depends on nothing but sizes, in row-major order."""
    if isinstance(node, Call) and node.op is literal:
        return tuple(node.attrs["values"])
    if isinstance(node, Constant) and node.array.size <= _MOST_SYMBOLIC_ELEMENTS:
        return [ex.const(value, node.dtype) for value in node.array.flat]
    return None


def from_elements(values: Sequence[Expr], shape: Shape, dtype: str) -> Node:
    numbers = [value.value for value in values if isinstance(value, Const)]
    if len(numbers) == len(values):
        return Constant(np.array(numbers, dtype).reshape([arith.estimate(n) for n in shape]))
    return Call(literal, (), {"values": tuple(values), "shape": shape})


def _fold_symbolic(call: Call, inputs: Sequence[Buffer], result: Tensor) -> Node:
    known = {x: elements(arg) for x, arg in zip(inputs, call.args, strict=True)}
    if max(_reduction_steps(result), arith.estimate(result.size)) > _MOST_SYMBOLIC_ELEMENTS:
        return call

    def read(load: Load) -> Expr:
        values, at = known.get(load.buffer), load.offset
        if values is None or not isinstance(at, int) or not 0 <= at < len(values):
            return load
        return ex.select(load.guard, values[at], 0)

    for stage in stages(result):
        if not isinstance(stage.size, int) or stage.size > _MOST_SYMBOLIC_ELEMENTS:
            return call
        known[stage] = [_element(stage, at, read) for at in _points(stage.shape)]
    values = known[result] or ()
    if any(isinstance(node, Load | ex.Checked) for node in walk(*values)):
        return call
    return from_elements(values, call.shape, call.dtype)


def _points(shape: Sequence[Index]) -> list[tuple[int, ...]]:
    return list(itertools.product(*[range(arith.estimate(size)) for size in shape]))


def _element(stage: Tensor, at: tuple[int, ...], read: LoadRule) -> Expr:
    reduction = stage.reduction
    if reduction is None:
        return rewrite(stage.value, dict(zip(stage.axes, at, strict=True)), read)
    start = identity(reduction.combiner, stage.dtype)
    term, axes = ex.select(reduction.where, stage.value, start), stage.axes + reduction.axes
    terms = [
        rewrite(term, dict(zip(axes, at + step, strict=True)), read)
        for step in _points([axis.extent for axis in reduction.axes])
    ]
    return functools.reduce(functools.partial(combine, reduction.combiner), terms, start)
