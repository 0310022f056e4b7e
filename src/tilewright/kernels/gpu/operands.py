"""How a GPU template reads a product's operands. A convolution's taps are just more depth."""

from collections.abc import Callable

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.kernels.access import is_contiguous
from tilewright.kernels.geometry import geometry_of
from tilewright.kernels.gpu.formats import FORMATS, QUAD, Format
from tilewright.loop import expr as ex
from tilewright.loop.expr import Apply, Expr
from tilewright.loop.rewrite import loads, only_if
from tilewright.loop.tensor import compute
from tilewright.schedule.template import Hooks, Site
from tilewright.schedule.tree import need

# Gives an operand at a batch, a row or column, and a depth: zero where that or the guard is false.
Reader = Callable[[Index, Index, Index, Expr], Expr]

_WIDENINGS = {
    *((narrow, "float32") for narrow in ("float16", "bfloat16")),
    *((narrow, "int32") for narrow in ("uint8", "int8")),
}


def _stored(value: Expr) -> Expr:
    """Without a last cast that only widens it."""
    is_cast = isinstance(value, Apply) and value.op == "cast"
    is_wider = is_cast and (value.operands[0].dtype, value.dtype) in _WIDENINGS
    return value.operands[0] if is_wider else value


class Operands:
    def __init__(self, site: Site) -> None:
        self.site, self.hooks = site, Hooks(site.blocks)
        g = self.geometry = geometry_of(self.hooks.anchor)
        self.depth = arith.product(g.taps) * g.elements
        self.spacing = getattr(self.hooks.anchor.tag, "spacing", None)
        batch, row, column, k = (
            Var(name, size)
            for name, size in (("b", g.batches), ("i", g.rows), ("j", g.columns), ("k", g.elements))
        )
        at = g.left_at(batch.index, row.index, None, k.index)[0]
        left = _stored(self.hooks.load(g.left_buffer, at))
        at = g.right_at(batch.index, [0] * len(g.taps), k.index, column.index)
        right = _stored(self.hooks.load(g.right_buffer, at))
        self.dtypes = left.dtype, right.dtype
        self.is_left_deep, self.is_right_deep = is_contiguous(left, k), is_contiguous(right, k)
        sizes = (g.batches, g.columns, self.depth)
        self.is_right_constant = (
            {read.buffer for read in loads(right)} <= site.function.constants
            and all(isinstance(size, int) for size in sizes)
            and not arith.symbols(right.leaves)
            and g.is_right_distinct
        )

    def format(self, tensor_cores: bool, rounds: bool) -> Format | None:
        """The narrowest that holds the operands. With `rounds`, float32 may lose 13 bits."""
        total = self.hooks.anchor.buffer.dtype
        for each in reversed(FORMATS.values()):
            is_exact = (each.left, each.right) == self.dtypes and each.name != "tfloat32"
            is_wide = each.left == total and (rounds or each.name != "tfloat32")
            is_here = each.on_tensor_cores if tensor_cores else each.on_threads
            if each.total == total and is_here and ((is_exact and not self.spacing) or is_wide):
                return each
        return None

    def require(self, form: Format) -> None:
        fits = form.left == form.total or (form.left, form.right) == self.dtypes
        is_total = form.total == self.hooks.anchor.buffer.dtype
        need(fits and is_total, f"the format {form.name} does not fit operands of {self.dtypes}")

    def _taps(self, k: Index) -> tuple[list[Index], Index]:
        g = self.geometry
        *taps, element = arith.unravel(k, (*g.taps, g.elements))
        return taps, element

    def left(self, form: Format) -> Reader:
        g, fill = self.geometry, getattr(self.hooks.anchor.tag, "fill", 0)

        def read(batch: Index, row: Index, k: Index, guard: Expr) -> Expr:
            at, is_real = g.left_at(batch, row, *self._taps(k))
            guard = guard & ex.below(row, g.rows) & ex.below(k, self.depth) & is_real
            # Past the depth, the fill meets the right operand's zeros.
            value = only_if(guard, _stored(self.hooks.load(g.left_buffer, at)), fill)
            return ex.cast(value, form.left)

        return read

    def _stored_right(self, batch: Index, column: Index, k: Index, guard: Expr) -> Expr:
        g = self.geometry
        value = _stored(self.hooks.load(g.right_buffer, g.right_at(batch, *self._taps(k), column)))
        return only_if(guard & ex.below(column, g.columns) & ex.below(k, self.depth), value, 0)

    def right(self, form: Format, columns: int, depth: int, pack: bool) -> Reader:
        """It may be read up to the next multiples of `columns` and of `depth`."""
        stored = self._packed(form, columns, depth) if pack else self._stored_right

        def read(batch: Index, column: Index, k: Index, guard: Expr) -> Expr:
            value = ex.cast(stored(batch, column, k, guard), form.right)
            if spacing := self.spacing:
                at = k // spacing.block, column
                level = ex.apply(
                    "fma", value, *(self.hooks.load(x, at) for x in (spacing.steps, spacing.lows))
                )
                is_real = guard & ex.below(column, self.geometry.columns) & ex.below(k, self.depth)
                value = only_if(is_real, level, 0)
            return value

        return read

    def is_right_rounded(self, form: Format, pack: bool) -> bool:
        return pack and not self.spacing and self.dtypes[1] == form.right

    def _packed(self, form: Format, columns: int, depth: int) -> Reader:
        """In panels of `columns`, in which neighbouring threads read neighbouring quads."""
        need(self.is_right_constant, "only constants of fixed sizes can be packed")
        g, run = self.geometry, QUAD * form.terms
        quads = arith.ceildiv(self.depth, depth) * (depth // run)

        def element(batch: Index, panel: Index, quad: Index, column: Index, k: Index) -> Expr:
            value = self._stored_right(batch, panel * columns + column, quad * run + k, ex.TRUE)
            return form.rounded(value) if self.is_right_rounded(form, True) else value

        shape = (g.batches, arith.ceildiv(g.columns, columns), quads, columns, run)
        packed = self.site.pack(compute("packed", shape, element))
        return lambda batch, column, k, guard: ex.load(
            packed, (batch, column // columns, k // run, column % columns, k % run), guard
        )
