"""Recognises attention: a product, pointwise steps, a softmax, and another product."""

from collections import Counter
from collections.abc import Callable

from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, is_call
from tilewright.ops import movement
from tilewright.ops.attention import Step, attention, swapped_order
from tilewright.ops.elementwise import POINTWISE, is_nan, where
from tilewright.ops.matmul import matmul
from tilewright.ops.normalization import softmax
from tilewright.ops.operator import Shape

_MOST_STEPS = 8
# A task keeps a block of queries and of results in its first levels of cache.
_WIDEST_HEAD = 1024


def recognise_attention(graph: Graph) -> Graph:
    uses = graph.use_counts()
    new: dict[Node, Node] = {}

    def rule(call: Call, args: list[Node]) -> Node:
        found = None
        if call.op is matmul:
            found = _attention(call, uses, lambda node: new.get(node, node))
        elif call.op is movement.transpose and uses[call.args[0]] == 1:
            found = _reordered(call.args[0], call.attrs["order"], uses, new)
        new[call] = found or build.recall(call, args)
        return new[call]

    return graph.rebuild(rule)


def _reordered(
    source: Node, order: tuple[int, ...], uses: Counter[Node], new: dict[Node, Node]
) -> Node | None:
    """An attention that writes its axes in `order`, past one step such as zeroing masked rows."""

    def moved(old: Node) -> Node | None:
        result = new.get(old)
        if not isinstance(result, Call) or result.op is not attention or uses[old] != 1:
            return None
        return build.recall(
            result, result.args, order=tuple(result.attrs["order"][k] for k in order)
        )

    if found := moved(source):
        return found
    if not isinstance(source, Call) or source.op not in POINTWISE:
        return None
    mixed = [moved(x) if x.shape == source.shape else None for x in source.args]
    if not any(mixed):
        return None
    args = [
        own or build.transpose(build.with_rank(new.get(x, x), source.rank), order)
        for own, x in zip(mixed, source.args, strict=True)
    ]
    return build.recall(source, args)


def _attention(mix: Call, uses: Counter[Node], new: Callable[[Node], Node]) -> Node | None:
    weights, zeroes_nan = mix.args[0], False
    if uses[weights] == 1 and is_call(weights, where):
        test, zero, weights = weights.args
        zeroes_nan = is_call(test, is_nan) and test.args[0] is weights and uses[test] == 1
        if not (zeroes_nan and isinstance(zero, Constant) and not zero.array.any()):
            return None
    if not isinstance(weights, Call) or weights.op is not softmax:
        return None
    is_by_rows = weights.attrs["axes"] == (weights.rank - 1,)
    if not is_by_rows or uses[weights] != 1 + zeroes_nan or weights.shape[:-1] != mix.shape[:-1]:
        return None
    chain = _chain(weights.args[0], uses, _MOST_STEPS)
    if chain is None or any(call.dtype != "float32" for call in (mix, *chain)):
        return None
    product, *calls = chain
    widths = product.args[0].shape[-1], mix.shape[-1]
    if product.shape != weights.shape or not all(
        isinstance(width, int) and 0 < width <= _WIDEST_HEAD for width in widths
    ):
        return None
    operands: list[Node] = []
    steps = []
    for scores, call in zip(chain, calls, strict=False):
        if call.op is not movement.reshape:
            others = list(dict.fromkeys(arg for arg in call.args if arg is not scores))
            positions = {arg: k for k, arg in enumerate(others, len(operands) + 1)}
            steps.append(
                Step(call.op, call.attributes, tuple(positions.get(x, 0) for x in call.args))
            )
            operands += [_by_keys(new(x), call.shape, product.shape) for x in others]
    key, value = new(product.args[1]), new(mix.args[1])
    return build.call(
        attention,
        new(product.args[0]),
        key if product.attrs.get("transposed") else _swapped(key),
        _swapped(value) if mix.attrs.get("transposed") else value,
        *operands,
        steps=tuple(steps),
        zeroes_nan=zeroes_nan,
        order=tuple(range(mix.rank)),
    )


def _chain(scores: Node, uses: Counter[Node], most_steps: int) -> list[Call] | None:
    """The calls from a product to `scores`, each of which only the next one uses."""
    if not isinstance(scores, Call) or uses[scores] != 1 or most_steps < 0:
        return None
    if scores.op is matmul:
        return [scores]
    if scores.op is movement.reshape:
        sources = [x for x in scores.args if x.shape[-2:] == scores.shape[-2:]]
    else:
        sources = [x for x in scores.args if x.shape == scores.shape and scores.op in POINTWISE]
    chains = (_chain(source, uses, most_steps - 1) for source in sources)
    return next(([*chain, scores] for chain in chains if chain), None)


def _swapped(x: Node) -> Node:
    return build.transpose(x, swapped_order(x.rank))


def _by_keys(operand: Node, step_shape: Shape, shape: Shape) -> Node:
    """An operand of a step on scores of `step_shape`, for transposed scores of `shape`."""
    operand = _swapped(build.with_rank(operand, len(step_shape)))
    matrix = operand.shape[-2:]
    if operand.type.size == matrix[0] * matrix[1]:
        return build.reshape(operand, matrix)
    if step_shape == shape:
        return operand
    spread = build.call(movement.broadcast_to, operand, shape=(*step_shape[:-2], *matrix))
    return build.reshape(spread, (*shape[:-2], *matrix))
