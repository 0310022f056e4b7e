"""The number formats of products. Operands travel in 32-bit words, four words at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.expr import Expr
from tilewright.loop.tensor import combine
from tilewright.schedule.tree import need

QUAD = 4


@dataclass(frozen=True)
class Format:
    """The types of the operands and of their sums."""

    name: str
    left: str
    right: str
    total: str
    on_tensor_cores: bool = False
    on_threads: bool = False

    @property
    def terms(self) -> int:
        """In a word."""
        return 4 // primitives.itemsize(self.left)

    def rounded(self, value: Expr) -> Expr:
        """Tensor cores would cut the low bits off."""
        return ex.apply("to_tfloat32", value) if self.name == "tfloat32" else value

    def word(self, parts: Sequence[Expr]) -> Expr:
        if len(parts) == 1:
            return as_type(parts[0], "int32")
        codes = [ex.bitcast(x, "uint16") for x in parts] if len(parts) == 2 else parts
        return ex.apply("word", *codes, dtype="int32")

    def added(self, total: Expr, left: Expr, right: Expr) -> Expr:
        """`total` and the products of two words, in one thread."""
        if self.terms == 4:
            return ex.apply("dot4" if self.left == "uint8" else "signed_dot4", left, right, total)
        return combine("add", total, as_type(left, self.total) * as_type(right, self.total))


FORMATS = {
    each.name: each
    for each in (
        Format("float32", "float32", "float32", "float32", on_threads=True),
        Format("int32", "int32", "int32", "int32", on_threads=True),
        Format("tfloat32", "float32", "float32", "float32", on_tensor_cores=True),
        Format("float16", "float16", "float16", "float32", on_tensor_cores=True),
        Format("bfloat16", "bfloat16", "bfloat16", "float32", on_tensor_cores=True),
        Format("uint8", "uint8", "int8", "int32", on_tensor_cores=True, on_threads=True),
        Format("int8", "int8", "int8", "int32", on_tensor_cores=True, on_threads=True),
    )
}


def format_named(name: str, tensor_cores: bool) -> Format:
    fitting = [x.name for x in FORMATS.values() if (x.on_threads, x.on_tensor_cores)[tensor_cores]]
    need(name in fitting, f"the format {name!r} is not one of {fitting}")
    return FORMATS[name]


def as_type(value: Expr, dtype: str) -> Expr:
    """The same bits."""
    return value if value.dtype == dtype else ex.bitcast(value, dtype)
