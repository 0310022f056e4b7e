"""Converters for sequences and optionals, and for the control flow that carries them."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tilewright import arith
from tilewright.arith import Index
from tilewright.errors import Error
from tilewright.graph import compose
from tilewright.graph.build import call, reshape, slice_axis
from tilewright.graph.ir import Constant, Node
from tilewright.importers.onnx import control, settings  # noqa: F401  (control registers first)
from tilewright.importers.onnx.limits import MOST_ITEMS
from tilewright.importers.onnx.node import CONVERTERS, OnnxNode, converts, to_axis, to_int
from tilewright.importers.onnx.structures import Absent, Structure, TensorSequence
from tilewright.loop import expr as ex
from tilewright.ops import movement

MOST_UNROLLED_TRIPS = 4096

_traced_if, _traced_loop = CONVERTERS["If"], CONVERTERS["Loop"]


def _sequence(items: Sequence[Node]) -> Node:
    if len(dtypes := {item.dtype for item in items}) > 1:
        raise Error(f"a sequence cannot mix the types {sorted(dtypes)}")
    return TensorSequence(items)


def _items(value: Node) -> list[Node]:
    if not isinstance(value, TensorSequence):
        raise Error(f"a sequence is needed, not {value.type}")
    return list(value.args)


def _position(n: OnnxNode, operand: int, count: int, last: int) -> int:
    """It is `last` if the operand is omitted."""
    given = n.numbers(operand)
    if given is not None and len(given) != 1:
        raise Error(f"it takes one position, not {given}")
    position = last if given is None else given[0]
    if not -count <= position <= last:
        raise Error(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


def _is_present(value: Node | None) -> bool:
    return value is not None and not isinstance(value, Absent)


CONVERTERS.update(
    SequenceEmpty=lambda n: _sequence([]),
    SequenceConstruct=lambda n: _sequence(n.operands),
    SequenceLength=lambda n: Constant(len(_items(n[0])), "int64"),
    Optional=lambda n: Absent() if n.optional(0) is None else n[0],
    OptionalHasElement=lambda n: Constant(_is_present(n.optional(0))),
)


@converts("OptionalGetElement")
def _element(n: OnnxNode) -> Node:
    if not _is_present(n[0]):
        raise Error("the optional is empty")
    return n[0]


@converts("SequenceAt", "SequenceErase")
def _take_item(n: OnnxNode) -> Node:
    items = _items(n[0])
    item = items.pop(_position(n, 1, len(items), len(items) - 1))
    return item if n.op_type == "SequenceAt" else _sequence(items)


@converts("SequenceInsert")
def _insert(n: OnnxNode) -> Node:
    items = _items(n[0])
    items.insert(_position(n, 2, len(items), len(items)), n[1])
    return _sequence(items)


def _joined(items: Sequence[Node], axis: int, is_new_axis: bool) -> Node:
    if not items:
        raise Error("there are no tensors to join")
    axis = to_axis(axis, items[0].rank + is_new_axis)
    if is_new_axis:
        items = [reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items]
    return call(movement.concatenate, *items, axis=axis)


@converts("ConcatFromSequence")
def _concat(n: OnnxNode) -> Node:
    return _joined(_items(n[0]), n.attrs["axis"], bool(n.attrs["new_axis"]))


@converts("SplitToSequence")
def _split(n: OnnxNode) -> Node:
    x, axis, is_given = n[0], n.axis(), n.optional(1) is not None
    total = x.shape[axis]
    sizes: list[Index]
    if is_given and n[1].rank > 0:
        sizes = n.required_sizes(1)
        if ex.same(sum(sizes), total) is ex.FALSE:
            raise Error(f"the parts {sizes} do not add up to {total}")
    else:
        (each,) = n.numbers(1) or [1]
        if each < 1:
            raise Error(f"the parts cannot have a size of {each}")
        starts = range(0, to_int(total, "the length of a sequence"), each)
        if len(starts) > MOST_ITEMS:
            raise Error(f"a sequence holds at most {MOST_ITEMS:,} tensors, not {len(starts):,}")
        sizes = [arith.minimum(each, total - start) for start in starts]
    edges = itertools.accumulate([0, *sizes])
    parts = [slice_axis(x, axis, start, size) for start, size in zip(edges, sizes, strict=False)]
    if not is_given and not n.attrs["keepdims"]:
        parts = [compose.drop_axes(part, [axis]) for part in parts]
    return _sequence(parts)


@converts("SequenceMap")
def _map(n: OnnxNode) -> list[Node]:
    count = len(_items(n[0]))
    columns = [_items(x) if isinstance(x, Structure) else [x] * count for x in n.operands]
    if any(len(column) != count for column in columns):
        raise Error(f"the sequences differ in length: {list(map(len, columns))}")
    rows = [n.attrs["body"](*row) for row in zip(*columns, strict=True)]
    if any(len(row) != n.output_count for row in rows):
        raise Error(f"its body gives {len(rows[0])} outputs, not {n.output_count}")
    return [_sequence([row[k] for row in rows]) for k in range(n.output_count)]


def _only_tensors(n: OnnxNode, *names: str) -> OnnxNode:
    """`n` with graphs that refuse to give what a traced region cannot hold."""

    def checked(name: str, *args: Node) -> list[Node]:
        results: list[Node] = n.attrs[name](*args)
        if any(isinstance(x, Structure) for x in results):
            raise Error("a condition that comes from data cannot pick a sequence or an optional")
        return results

    return replace(n, attrs=n.attrs | {name: partial(checked, name) for name in names})


@converts("If")
def _if(n: OnnxNode) -> Node | Sequence[Node]:
    """Branches that cannot both be traced are no obstacle if the condition is known."""
    condition = n[0]
    if not isinstance(condition, Constant):
        try:
            return _traced_if(_only_tensors(n, "then_branch", "else_branch"))
        except Error:
            condition = settings.resolved(condition)
            if not isinstance(condition, Constant):
                raise
    results: list[Node] = n.attrs["then_branch" if condition.array.all() else "else_branch"]()
    return results


@converts("Loop")
def _loop(n: OnnxNode) -> Node | Sequence[Node]:
    """A body that cannot be traced, say as its axes change, may still work for each known trip."""
    if any(isinstance(x, Structure) for x in n.inputs):
        return _unrolled(n)
    try:
        return _traced_loop(_only_tensors(n, "body"))
    except Error:
        with suppress(Error):
            return _unrolled(n)
        raise


def _unrolled(n: OnnxNode) -> list[Node]:
    reason = "of a loop that carries a sequence or an optional"
    values, condition, stacks = [n[k] for k in range(2, len(n.inputs))], n.optional(1), []
    trips = None
    if n.optional(0) is not None:
        trips = settings.constant(reshape(n[0], ()), f"the trip count {reason}").item()
    for trip in itertools.count() if trips is None else range(trips):
        if (
            condition is not None
            and not settings.constant(condition, f"the condition {reason}").all()
        ):
            break
        if trip == MOST_UNROLLED_TRIPS:
            raise Error(f"the trips {reason} may not pass {MOST_UNROLLED_TRIPS}")
        goes_on, *results = n.attrs["body"](Constant(trip, "int64"), Constant(True), *values)
        if len(results) < len(values):
            raise Error(f"its body gives fewer than the {len(values)} values that it carries")
        condition = None if condition is None else goes_on
        values = results[: len(values)]
        stacks.append(results[len(values) :])
    if not stacks and n.output_count > len(values):
        raise Error(f"the stacked outputs {reason} need at least one trip")
    return values + [_joined(column, 0, True) for column in zip(*stacks, strict=True)]
