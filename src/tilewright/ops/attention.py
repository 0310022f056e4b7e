"""Attention as one operator, so that its scores need never be stored."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.loop.expr import Buffer, const
from tilewright.loop.tensor import Tensor, compute, stages
from tilewright.ops import elementwise, movement
from tilewright.ops.matmul import matmul
from tilewright.ops.normalization import softmax
from tilewright.ops.operator import Attributes, Kind, Operator, broadcast_shape, operator


class Step(NamedTuple):
    """A pointwise call on the scores. In `arguments` they are 0, and operands count from 1."""

    op: Operator
    attributes: Attributes
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    """Tags attention for templates. `inside` is every tensor between its operands and it."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    scores: Buffer
    logits: Buffer
    inside: frozenset[Buffer]
    order: tuple[int, ...]
    zeroes_nan: bool


def swapped_order(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


@operator(Kind.ANCHOR)
def attention(
    query: Buffer,
    key: Buffer,
    value: Buffer,
    *operands: Buffer,
    steps: tuple[Step, ...],
    zeroes_nan: bool,
    order: tuple[int, ...],
) -> Tensor:
    """`softmax(steps(query @ key.T)) @ value`, with its axes then put in `order`.

    The scores, and so the `operands` of their steps, have a row for each key. With `zeroes_nan`,
    weights that are NaN count as 0.
    """
    batch = broadcast_shape(*(x.shape[:-2] for x in (query, key, value)))
    queries, keys, values = (
        movement.broadcast_to(x, shape=(*batch, *x.shape[-2:])) for x in (query, key, value)
    )
    scores = changed = matmul(keys, queries, transposed=True)
    for op, attributes, arguments in steps:
        changed = op(*[(changed, *operands)[k] for k in arguments], **dict(attributes))
    logits = elementwise.copy(changed)
    weights = softmax(logits, axes=(len(batch),))
    if zeroes_nan:
        zero = compute("zero", (), lambda: const(0, logits.dtype))
        weights = elementwise.where(elementwise.is_nan(weights), zero, weights)
    mixed = matmul(movement.transpose(weights, order=swapped_order(len(order))), values)
    assert mixed.reduction is not None
    inside = {*stages(mixed)} - {*stages(logits), *stages(values), mixed}
    inside |= {queries, keys, values, scores, logits}
    tag = Attention(queries, keys, values, scores, logits, frozenset(inside), order, zeroes_nan)
    return Tensor("attention", [mixed.axes[axis] for axis in order], mixed.reduction, tag)
