"""How a function over nodes becomes a named operator, with its builder, type rule and kind."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.graph import ir
from tilewright.graph.devices import VirtualDevice
from tilewright.graph.ir import Call, Constant, Node, Var
from tilewright.graph.types import Type, tensor_types
from tilewright.graph.walk import all_nodes
from tilewright.ops.operator import Attributes, Kind, Shape, Signature, Size, TensorType
from tilewright.runtime.devices import Device

# From the first operand's type and the attributes to the shapes of the operands after it.
ShapeRule = Callable[[TensorType, ir.Attrs], Sequence[Shape] | None]

OPERATORS: dict[str, "NamedOperator"] = {}
_PER_AXIS = ("strides", "dilation", "kernel_size", "pool_size", "output_padding", "output_size")


@dataclass(frozen=True)
class TupleWrapper:
    """What the builder of an operator with several results returns."""

    tuple_value: Node
    size: int

    def astuple(self) -> Node:
        return self.tuple_value

    def __getitem__(self, index: int) -> Node:
        return ir.TupleGetItem(self.tuple_value, range(self.size)[index])

    def __iter__(self) -> Iterator[Node]:
        return map(self.__getitem__, range(self.size))

    def __len__(self) -> int:
        return self.size


@dataclass(eq=False)
class NamedOperator:
    """Parameters of `compose` that are annotated as nodes are operands; the rest are attributes.

    Calling it builds a call. With `spatial`, one number stands for every spatial axis.
    """

    name: str
    compose: Callable[..., Node]
    kind: Kind | None = None
    spatial: int = 0
    operand_shapes: ShapeRule | None = None
    result: Callable[[Call], Any] = lambda call: call

    def __post_init__(self) -> None:
        self.__signature__ = inspect.signature(self.compose)
        parameters = self.__signature__.parameters.values()
        self.operands = [p.name for p in parameters if p.annotation in (Node, ir.Tuple)]
        self.defaults = {p.name: p.default for p in parameters if p.name not in self.operands}
        self._infer = functools.lru_cache(maxsize=1024)(self._signature)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        try:
            bound = self.__signature__.bind(*args, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        given = [bound.arguments.pop(name) for name in self.operands]
        like = next((x.known_type for x in given if isinstance(x, Node) and x.known_type), None)
        dtype = like.dtype if isinstance(like, TensorType) else None
        return self.result(Call(self, [_as_node(x, dtype) for x in given], bound.arguments))

    def attributes(self, given: Mapping[str, Any]) -> Attributes:
        """Complete and hashable, so that equal calls have equal attributes."""
        if unknown := given.keys() - self.defaults.keys():
            raise ArgumentError(f"{self.name} has no attribute {min(unknown)!r}")
        values = {
            name: _frozen(given.get(name, default)) for name, default in self.defaults.items()
        }
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise ArgumentError(f"{self.name} needs the attribute {missing[0]!r}")
        for name in values.keys() & {*_PER_AXIS, "padding"} if self.spatial else ():
            if values[name] is not None:
                sizes = values[name] if isinstance(values[name], tuple) else (values[name],)
                sizes = sizes * self.spatial if len(sizes) == 1 else sizes
                values[name] = (
                    sizes * 2 if name == "padding" and len(sizes) == self.spatial else sizes
                )
        return tuple(values.items())

    def usual_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults, in the form that calls hold them."""
        needed = {k: given[k] for k, v in self.defaults.items() if v is inspect.Parameter.empty}
        return {name: value for name, value in self.attributes(needed) if name not in needed}

    def expand(self, args: Sequence[Node], attributes: Attributes) -> Node:
        """The same computation in core operators. Tuples among `args` are written out."""
        if len(args) != len(self.operands):
            raise Error(f"{self.name} takes {len(self.operands)} operands, not {len(args)}")
        try:
            return self.compose(**dict(zip(self.operands, args, strict=True)), **dict(attributes))
        except (Error, AttributeError, TypeError, ValueError, IndexError, ArithmeticError) as error:
            types = ", ".join(str(arg.known_type) for arg in args)
            cause = (
                error if isinstance(error, Error) else f"{dict(attributes)} do not fit ({error})"
            )
            raise Error(f"{self.name}({types}): {cause}") from error

    def signature(self, types: tuple[Any, ...], attributes: Attributes) -> Signature:
        return self._infer(types, attributes)

    def _signature(self, types: tuple[Type, ...], attributes: Attributes) -> Signature:
        result = self.expand([placeholder(type) for type in types], attributes)
        kinds = [node.kind for node in all_nodes(result) if isinstance(node, Call)]
        kind = max(kinds, default=Kind.ELEMENTWISE) if self.kind is None else self.kind
        return Signature(result.checked_type, kind, ())

    @staticmethod
    def get(op_name: str) -> "NamedOperator":
        return get(op_name)

    def same_as(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"Op({self.name})"


class ArgumentError(Error, TypeError):
    pass


def placeholder(type: Type) -> Node:
    return ir.from_leaves(type, (Var("x", leaf) for leaf in tensor_types(type)))


def _as_node(value: Any, dtype: str | None) -> Node:
    if isinstance(value, Node | TupleWrapper):
        return value if isinstance(value, Node) else value.astuple()
    if isinstance(value, list | tuple) and any(isinstance(x, Node) for x in value):
        return ir.Tuple(value)
    is_exact = isinstance(value, int | float) and dtype not in (None, "bool")
    is_exact = is_exact and (isinstance(value, int) or "float" in str(dtype))
    return ir.const(value, dtype if is_exact else None)


def _frozen(value: Any) -> Any:
    if isinstance(value, Constant | np.ndarray | np.generic):
        value = (value.array if isinstance(value, Constant) else value).tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(_frozen, value))
    if isinstance(value, Node):
        raise ArgumentError("sizes, axes and other attributes must be constants, not expressions")
    if isinstance(value, Device):
        return VirtualDevice(value)
    if isinstance(value, np.dtype):
        return value.name
    return Size(value) if type(value) is int else value


def named(name: str, kind: Kind | None = None, **options: Any) -> Callable[[Any], NamedOperator]:
    def register(compose: Callable[..., Node]) -> NamedOperator:
        OPERATORS[name] = NamedOperator(name, compose, kind, **options)
        return OPERATORS[name]

    return register


def get(name: str) -> NamedOperator:
    if name not in OPERATORS:
        raise Error(f"Tilewright has no operator {name!r}; docs/tvm.md lists those that it has")
    return OPERATORS[name]


def to_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """One axis or several, counted from the front."""
    listed = axis if isinstance(axis, tuple) else (axis,)
    if not all(-rank <= number < rank for number in listed):
        raise Error(f"axis {axis} is out of range for {rank} axes")
    axes = tuple(number % rank for number in listed)
    if len(set(axes)) < len(axes):
        raise Error(f"the axes {axis} repeat")
    return axes


def one_of(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise Error(f"{name} is one of {list(choices)}, not {value!r}")
