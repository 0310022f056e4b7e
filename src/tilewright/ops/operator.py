"""What an operator is, and how its type rule and fusion kind follow from its definition."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tilewright import arith
from tilewright.arith import Index
from tilewright.errors import Error
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.rewrite import loads, walk
from tilewright.loop.tensor import Tensor, compute, stages
from tilewright.traversal import post_order

Shape = tuple[Index, ...]
# Products of sizes must stay far from overflowing. NumPy has no more axes.
MOST_ELEMENTS, MOST_AXES = 1 << 50, 64
Attributes = tuple[tuple[str, Any], ...]
Requirement = tuple[Expr, str]

_requirements: ContextVar[list[Requirement] | None] = ContextVar("requirements", default=None)


class Kind(IntEnum):
    """How an operator fuses. The lower the kind, the more freely."""

    ELEMENTWISE = 0
    BROADCAST = 1
    INJECTIVE = 2
    REDUCTION = 3
    ANCHOR = 4
    TUPLE = 7
    OPAQUE = 8
    SEALED = 9


class Size(int):
    """A known size. Like every integer of the graph's interface, it also has a `value`."""

    @property
    def value(self) -> int:
        return int(self)


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str = "float32"

    def __post_init__(self) -> None:
        sizes = (n if isinstance(n, arith.IntExpr) else Size(n) for n in self.shape)
        object.__setattr__(self, "shape", tuple(sizes))
        if len(self.shape) > MOST_AXES:
            raise Error(f"a tensor has at most {MOST_AXES} axes, not {len(self.shape)}")
        if math.prod(n for n in self.shape if isinstance(n, int) and n > 0) >= MOST_ELEMENTS:
            raise Error(f"{self} is too large: a tensor has fewer than 2^50 elements")

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        sizes = tuple(int(size) for size in self.shape if isinstance(size, int))
        require(len(sizes) == len(self.shape), f"{self} has symbolic sizes")
        return sizes

    @property
    def size(self) -> Index:
        return arith.product(self.shape)

    @property
    def nbytes(self) -> Index:
        return self.size * primitives.itemsize(self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Operator:
    """`define` maps input buffers and keyword attributes to the tensor that it computes."""

    name: str
    define: Callable[..., Tensor]
    kind: Kind | None = None

    def __call__(self, *inputs: Buffer, **attributes: Any) -> Tensor:
        """Arithmetic on narrow types is done in their wide ones, and rounded once at the end."""
        result = self.define(*inputs, **attributes)
        wide = {primitives.WIDE[x.dtype] for x in inputs if x.dtype in primitives.WIDE}
        if not wide or not _calculates(result, inputs, wide):
            return result
        widened = {x: _converted(x, primitives.WIDE.get(x.dtype, x.dtype)) for x in inputs}
        exact = _converted(self.define(*[widened[x] for x in inputs], **attributes), result.dtype)
        assert isinstance(exact, Tensor)
        return exact

    def attributes(self, given: Mapping[str, Any]) -> Attributes:
        return tuple(sorted(given.items()))

    def signature(self, types: tuple[Any, ...], attributes: Attributes) -> "Signature":
        return infer(self, types, attributes)


def _converted(x: Buffer, dtype: str) -> Buffer:
    return x if x.dtype == dtype else compute("cast", x.shape, lambda *i: ex.cast(x[i], dtype))


def _calculates(result: Tensor, inputs: Sequence[Buffer], wide: set[str]) -> bool:
    """Whether a definition does more with narrow values than move them or read their bits."""

    def own_inputs(tensor: Tensor) -> list[Tensor]:
        return [x for x in tensor.inputs if isinstance(x, Tensor) and x not in inputs]

    tensors = [] if result in inputs else post_order([result], own_inputs)
    steps = [e for e in walk(*[x.value for x in tensors]) if isinstance(e, ex.Apply)]
    if any(e.op == "bitcast" and e.operands[0].dtype in primitives.WIDE for e in steps):
        return False
    return any(x.reduction for x in tensors) or any(
        e.op not in primitives.MOVES and e.operands[0].dtype in wide for e in steps
    )


@dataclass(frozen=True)
class Signature:
    type: Any
    kind: Kind
    requirements: tuple[Requirement, ...]


def operator(kind: Kind | None = None) -> Callable[[Callable[..., Tensor]], Operator]:
    """Makes a definition an operator. Only anchors and opaque operators need to state a kind."""
    return lambda define: Operator(define.__name__.rstrip("_"), define, kind)


def require(condition: Expr | bool, message: str) -> None:
    """Rejects bad operands now, or when the model is called if that depends on symbolic sizes."""
    if condition is False or condition is ex.FALSE:
        raise Error(message)
    pending = _requirements.get()
    if isinstance(condition, Expr) and condition is not ex.TRUE and pending is not None:
        pending.append((condition, message))


def require_float(*inputs: Buffer) -> None:
    for buffer in inputs:
        require(primitives.is_float(buffer.dtype), f"needs floating-point data, not {buffer.dtype}")


def require_same_dtype(*inputs: Buffer) -> None:
    dtypes = list(dict.fromkeys(buffer.dtype for buffer in inputs))
    require(len(dtypes) == 1, f"operands have different types: {' and '.join(dtypes)}")


def product_dtype(data: Buffer, weights: Buffer) -> str:
    """Unsigned bytes times signed ones are summed in int32. Otherwise the types must be equal."""
    if (data.dtype, weights.dtype) == ("uint8", "int8"):
        return "int32"
    require_same_dtype(data, weights)
    return data.dtype


def placeholders(types: Sequence[TensorType]) -> list[Buffer]:
    return [Buffer(f"x{position}", t.shape, t.dtype) for position, t in enumerate(types)]


@functools.lru_cache(maxsize=4096)
def infer(op: Operator, types: tuple[TensorType, ...], attributes: Attributes) -> Signature:
    pending: list[Requirement] = []
    token = _requirements.set(pending)
    try:
        result = op(*placeholders(types), **dict(attributes))
    finally:
        _requirements.reset(token)
    kind = max(map(_stage_kind, stages(result))) if op.kind is None else op.kind
    return Signature(TensorType(result.shape, result.dtype), kind, tuple(pending))


def _stage_kind(tensor: Tensor) -> Kind:
    if tensor.reduction:
        return Kind.REDUCTION
    if any(isinstance(e, ex.NonNegative | ex.IndexValue) for e in walk(tensor.value)):
        return Kind.INJECTIVE
    own = tuple(axis.index for axis in tensor.axes)
    kind = Kind.ELEMENTWISE
    for read in loads(tensor.value):
        if read.indices == own and read.buffer.shape == tensor.shape:
            continue
        if len(read.indices) > len(own) or read.indices != broadcast_indices(own, read.buffer):
            return Kind.INJECTIVE
        if any(
            n not in (1, m)
            for n, m in zip(read.buffer.shape[::-1], tensor.shape[::-1], strict=False)
        ):
            return Kind.INJECTIVE
        kind = Kind.BROADCAST
    return kind


def broadcast_shape(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbolic size is never taken to be 1: it must equal the one it meets."""
    rank = max(map(len, shapes))
    result: list[Index] = []
    for sizes in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        real = sorted((size for size in sizes if size != 1), key=lambda s: not isinstance(s, int))
        for size in real[1:]:
            if size != real[0]:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                require(ex.same(size, real[0]), f"shapes {listed} do not broadcast")
        result.append(real[0] if real else 1)
    return tuple(result)


def broadcast_indices(indices: Sequence[Index], source: Buffer) -> tuple[Index, ...]:
    """Where the element at `indices` of a broadcast result lies in `source`."""
    trailing = indices[len(indices) - len(source.shape) :]
    return tuple(0 if size == 1 else i for i, size in zip(trailing, source.shape, strict=True))


def with_item(items: Sequence[Index], position: int, item: Index) -> tuple[Index, ...]:
    return (*items[:position], item, *items[position + 1 :])
