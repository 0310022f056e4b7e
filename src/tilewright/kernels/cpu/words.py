"""How many terms of a product of bytes go into a word, for each instruction that sums them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Expr
from tilewright.schedule.tree import need
from tilewright.target import Target


@dataclass(frozen=True)
class Dot:
    """With no `primitive`, a word is one plain element."""

    primitive: str = ""
    terms: int = 1
    # What is taken from each left byte, for an instruction that wants them signed.
    offset: int = 0

    def word(self, element: Callable[[Index, Expr], Expr], k: Index, depth: Index) -> Expr:
        """Word `k` of `depth` elements. `element` takes a position and whether that exists."""
        if self.terms == 1:
            return element(k, ex.TRUE)
        places = [k * self.terms + part for part in range(self.terms)]
        is_even = depth % self.terms == 0
        parts = [element(at, ex.TRUE if is_even else ex.below(at, depth)) for at in places]
        return ex.apply("word", *parts, dtype="int32")

    def left_word(self, element: Callable[[Index, Expr], Expr], k: Index, depth: Index) -> Expr:
        word = self.word(element, k, depth)
        return ex.apply("xor", word, 0x80808080 - 2**32) if self.offset else word

    def positions(self, b: Builder, depth: Index, lanes: int) -> Iterator[Index]:
        """Yields the words of `depth` elements: whole ones in vector loops, and then any other."""
        for k, _ in b.vectors("k", depth // self.terms, lanes):
            yield k
        if depth % self.terms != 0:
            yield depth // self.terms

    def is_in_memory(self, depth: Index) -> bool:
        """Whether the left operand's words can be read as they lie."""
        return self.terms != 2 and not self.offset and depth % self.terms == 0


# x86's older instruction for bytes saturates, so without VNNI they are widened to int16.
_DOTS = {
    x.primitive: x for x in (Dot(), Dot("dot2", 2), Dot("dot4", 4), Dot("signed_dot4", 4, 128))
}


def dot_named(primitive: str) -> Dot:
    need(primitive in _DOTS, f"there is no dot product {primitive!r}; they are {list(_DOTS)}")
    return _DOTS[primitive]


def best_dot(target: Target) -> str:
    if not target.isa.dot_products:
        return "dot2"
    return "dot4" if target.isa.has_vnni else "signed_dot4"
