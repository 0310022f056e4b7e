"""Writes LLVM functions as text, with structured control flow.

A pure instruction is written once, outside every loop that does not change it. LLVM then needs
almost no optimisation passes, which is most of why compiling is quick.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class Value(NamedTuple):
    """`depth` is the scope that defines it. A scalar has one lane."""

    ref: str
    element: str
    lanes: int = 1
    depth: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


def type_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def integer(number: int, element: str = "i64") -> Value:
    return Value(str(number), element)


def vector(items: Sequence[object], element: str) -> Value:
    return Value("<" + ", ".join(f"{element} {item}" for item in items) + ">", element, len(items))


def suffix(value: Value) -> str:
    """How an intrinsic's name spells the type of `value`."""
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


class ModuleWriter:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.definitions: dict[str, str] = {}

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[str], returns: str = "void"
    ) -> Iterator["FunctionWriter"]:
        writer = FunctionWriter(self, parameters)
        yield writer
        signature = ", ".join(map(str, writer.parameters))
        ending = "ret void" if returns == "void" else f"ret {returns} zeroinitializer"
        body = "\n".join([*writer.entry, *writer.lines, ending])
        self.definitions[name] = f"define hidden {returns} @{name}({signature}) #0 {{\n{body}\n}}"

    def text(self, features: str = "") -> str:
        needed = [text for name, text in self.declarations.items() if name not in self.definitions]
        options = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        options += f' "target-features"="{features}"' * bool(features)
        return "\n".join([*needed, *self.definitions.values(), f"attributes #0 = {{ {options} }}"])


@dataclass
class _Scope:
    is_loop: bool = False
    lines: list[str] = field(default_factory=list)
    remembered: list[str] = field(default_factory=list)


class FunctionWriter:
    def __init__(self, module: ModuleWriter, parameters: Sequence[str]) -> None:
        self.module = module
        self.parameters = [Value(f"%p{k}", element) for k, element in enumerate(parameters)]
        self.entry: list[str] = []
        self._scopes = [_Scope()]
        self._known: dict[str, Value] = {}
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    def pure(self, text: str, element: str, lanes: int, *operands: Value) -> Value:
        """An instruction that cannot fail and touches no memory."""
        if text in self._known:
            return self._known[text]
        depth = max([operand.depth for operand in operands], default=0)
        while depth + 1 < len(self._scopes) and not self._scopes[depth + 1].is_loop:
            depth += 1
        return self._remember(text, self._define(text, element, lanes, depth))

    def in_place(self, text: str, element: str, lanes: int = 1, reusable: bool = False) -> Value:
        """An instruction that stays where it is. A `reusable` one is not repeated."""
        if reusable and text in self._known:
            return self._known[text]
        value = self._define(text, element, lanes, len(self._scopes) - 1)
        return self._remember(text, value) if reusable else value

    def _define(self, text: str, element: str, lanes: int, depth: int) -> Value:
        value = Value(f"%v{next(self._numbers)}", element, lanes, depth)
        self._scopes[depth].lines.append(f"{value.ref} = {text}")
        return value

    def _remember(self, text: str, value: Value) -> Value:
        self._known[text] = value
        self._scopes[value.depth].remembered.append(text)
        return value

    def effect(self, text: str) -> None:
        self.lines.append(text)

    def call_text(self, name: str, returns: str, *args: Value) -> str:
        types = ", ".join(arg.type for arg in args)
        self.module.declarations[name] = f"declare {returns} @{name}({types})"
        return f"call {returns} @{name}({', '.join(map(str, args))})"

    def call(self, name: str, *args: Value) -> None:
        self.effect(self.call_text(name, "void", *args))

    def intrinsic(self, name: str, *args: Value) -> Value:
        """A pure intrinsic whose result has the type of its first argument."""
        first = args[0]
        text = self.call_text(f"llvm.{name}.{suffix(first)}", first.type, *args)
        return self.pure(text, first.element, first.lanes, *args)

    def stack(self, element: str, count: int = 1) -> Value:
        slot = Value(f"%v{next(self._numbers)}", "ptr")
        self.entry.append(f"{slot.ref} = alloca [{count} x {element}], align 64")
        return slot

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.ref.startswith("%"):
            return Value(f"splat ({value})", value.element, lanes)
        wide = type_of(value.element, lanes)
        one = self.pure(f"insertelement {wide} poison, {value}, i32 0", value.element, lanes, value)
        text = f"shufflevector {one}, {wide} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(text, value.element, lanes, one)

    def shuffle(self, low: Value, high: Value, picks: Sequence[object]) -> Value:
        text = f"shufflevector {low}, {high}, {vector(picks, 'i32')}"
        return self.pure(text, low.element, len(picks), low, high)

    def matched(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def binary(self, op: str, left: Value, right: Value | int) -> Value:
        """Arithmetic, or a comparison such as "icmp slt"."""
        other = integer(right, left.element) if isinstance(right, int) else right
        left, other = self.matched(left, other)
        element = "i1" if "cmp" in op else left.element
        return self.pure(f"{op} {left}, {other.ref}", element, left.lanes, left, other)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        _, if_true, if_false = self.matched(condition, if_true, if_false)
        text = f"select {condition}, {if_true}, {if_false}"
        return self.pure(text, if_true.element, if_true.lanes, condition, if_true, if_false)

    def convert(self, op: str, value: Value, element: str) -> Value:
        return self.pure(
            f"{op} {value} to {type_of(element, value.lanes)}", element, value.lanes, value
        )

    def regrouped(self, value: Value, element: str, lanes: int) -> Value:
        """The same bits, as other elements."""
        return self.pure(f"bitcast {value} to {type_of(element, lanes)}", element, lanes, value)

    def advance(self, pointer: Value, element: str, count: Value | int) -> Value:
        if count == 0:
            return pointer
        step = integer(count) if isinstance(count, int) else count
        return self.pure(
            f"getelementptr {element}, {pointer}, {step}", "ptr", step.lanes, pointer, step
        )

    def any_lane(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.pure(
            self.call_text(f"llvm.vector.reduce.or.{suffix(mask)}", "i1", mask), "i1", 1, mask
        )

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextmanager
    def _scope(self, is_loop: bool) -> Iterator[list[str]]:
        scope = _Scope(is_loop)
        self._scopes.append(scope)
        yield scope.lines
        self._scopes.pop()
        for text in scope.remembered:
            del self._known[text]

    @contextmanager
    def loop(self, begin: Value, end: Value) -> Iterator[Value]:
        is_entered = self.binary("icmp slt", begin, end)
        before, head, latch, after = (self.label() for _ in range(4))
        with self._scope(is_loop=True) as body:
            step = self.in_place(
                f"phi i64 [{begin.ref}, %{before}], [%{latch}.next, %{latch}]", "i64"
            )
            yield step
        self.lines.extend(
            [
                f"br label %{before}\n{before}:\nbr {is_entered}, label %{head}, label %{after}",
                f"{head}:",
                *body,
                f"br label %{latch}\n{latch}:\n%{latch}.next = add nsw {step}, 1",
                f"%{latch}.more = icmp ne i64 %{latch}.next, {end.ref}",
                f"br i1 %{latch}.more, label %{head}, label %{after}\n{after}:",
            ]
        )

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Yields the label that `leave` jumps to."""
        head, after = self.label(), self.label()
        with self._scope(is_loop=True) as body:
            yield after
        self.lines.extend([f"br label %{head}\n{head}:", *body, f"br label %{head}\n{after}:"])

    def leave(self, label: str, condition: Value) -> None:
        stay = self.label()
        self.effect(f"br {condition}, label %{label}, label %{stay}\n{stay}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        taken, after = self.label(), self.label()
        with self._scope(is_loop=False) as body:
            yield
        branch = f"br {condition}, label %{taken}, label %{after}\n{taken}:"
        self.lines.extend([branch, *body, f"br label %{after}\n{after}:"])

    def either(
        self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        first, second, after = self.label(), self.label(), self.label()
        lines = [f"br {condition}, label %{first}, label %{second}"]
        for label, write in ((first, if_true), (second, if_false)):
            with self._scope(is_loop=False) as body:
                write()
            lines += [f"{label}:", *body, f"br label %{after}"]
        self.lines.extend([*lines, f"{after}:"])
