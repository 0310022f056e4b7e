"""Lowers a scheduled function to plain loops and stores, which code generators read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright import arith
from tilewright.arith import Index, Var
from tilewright.loop import expr as ex
from tilewright.loop.compact import Window, windows
from tilewright.loop.expr import Buffer, Expr, Load, NonNegative
from tilewright.loop.layout import apply_layouts
from tilewright.loop.nest import rebound, wrapped
from tilewright.loop.rewrite import rewrite
from tilewright.loop.stmt import Allocate, Block, Body, For, Function, If, Prefetch, Stmt, Store
from tilewright.loop.tensor import combine, identity

Values = Mapping[Var, Index]


def lower(function: Function, for_gpu: bool = False) -> Function:
    """Expands blocks, shrinks buffers, unrolls loops, and keeps masks off whole vectors.

    A GPU's own compiler does the last two.
    """
    function = apply_layouts(function)
    function = replace(function, body=tuple(map(_parallel_outermost, function.body)))
    lowering = _Lowering(windows(function), for_gpu)
    stages = [lowering.body((stmt,), {}) for stmt in function.body]
    # A statement that became several stays one stage.
    body = [stage[0] if len(stage) == 1 else If(ex.TRUE, stage) for stage in stages if stage]
    return replace(function, body=tuple(body))


def _parallel_outermost(stage: Stmt) -> Stmt:
    """Makes one outer loop of the parallel ones. A CPU shares GPU blocks among its threads too."""
    chain, inner = list[For](), (stage,)
    while len(inner) == 1 and isinstance(inner[0], For):
        chain.append(inner[0])
        inner = inner[0].body  # type: ignore[assignment]
    shared = [loop for loop in chain if loop.kind == "parallel" or loop.thread.startswith("block")]
    if not shared or (shared == chain[:1] and chain[0].kind == "parallel"):
        return stage
    extents = [loop.var.extent for loop in shared]
    task = Var("task", arith.product(extents))
    values = dict(
        zip([loop.var for loop in shared], arith.unravel(task.index, extents), strict=True)
    )
    rest = wrapped([loop for loop in chain if loop not in shared], rebound(inner, values))
    return For(task, rest, "parallel")


def _when(condition: Expr, body: Body, otherwise: Body = ()) -> Body:
    if condition is ex.TRUE or condition is ex.FALSE:
        return body if condition is ex.TRUE else otherwise
    return (If(condition, body, otherwise),)


class _Lowering:
    def __init__(self, shrunk: Mapping[Buffer, Window], for_gpu: bool) -> None:
        self._windows, self._for_gpu = shrunk, for_gpu

    def body(self, body: Body, values: Values) -> Body:
        lowered: list[Stmt] = []
        for stmt in body:
            match stmt:
                case For():
                    lowered += self._loop(stmt, values)
                case If():
                    condition = rewrite(stmt.condition, values) if values else stmt.condition
                    lowered += _when(
                        condition, self.body(stmt.body, values), self.body(stmt.otherwise, values)
                    )
                case Block():
                    lowered += self._block(stmt, values)
                case Store() if values:
                    indices = tuple(arith.substitute(index, values) for index in stmt.indices)
                    lowered.append(Store(stmt.buffer, indices, rewrite(stmt.value, values)))
                case Prefetch():
                    lowered.append(Prefetch(stmt.buffer, arith.substitute(stmt.offset, values)))
                case _:
                    lowered.append(stmt)
        return tuple(lowered)

    def _loop(self, loop: For, values: Values) -> Body:
        var, extent = loop.var, arith.substitute(loop.var.extent, values)
        body = (*(Allocate(w.private) for w in self._windows.values() if w.loop is var), *loop.body)
        unrolls = loop.kind == "unrolled" and not self._for_gpu
        if isinstance(extent, int) and (unrolls or extent <= 1):
            return tuple(s for at in range(extent) for s in self.body(body, {**values, var: at}))
        if extent != var.extent:
            var = Var(var.name, extent)
            values = {**values, loop.var: var}
        loop = For(var, self.body(body, values), loop.kind, loop.thread)
        is_masked = loop.kind == "vectorized" and not self._for_gpu
        return _separate_whole_vectors(loop) if is_masked else (loop,)

    def _element(
        self, buffer: Buffer, indices: Sequence[Index], values: Values
    ) -> tuple[Buffer, tuple[Index, ...]]:
        if (window := self._windows.get(buffer)) is None:
            return buffer, tuple(indices)
        starts = [arith.substitute(start, values) for start in window.starts]
        return window.private, tuple(i - start for i, start in zip(indices, starts, strict=True))

    def _block(self, block: Block, values: Values) -> Body:
        def on_load(read: Load) -> Expr:
            return ex.load(*self._element(read.buffer, read.indices, values), read.guard)

        bindings = [arith.substitute(binding, values) for binding in block.bindings]
        bound = dict(zip(block.all_axes, bindings, strict=True))
        buffer, indices = self._element(
            block.buffer, [arith.substitute(i, bound) for i in block.indices], values
        )
        value = rewrite(block.value, bound, on_load)
        body: Body = (Store(buffer, indices, value),)
        if reduction := block.reduction:
            is_first = ex.all_of(ex.at_most(bound[axis], 0) for axis in reduction.axes)
            start = Store(buffer, indices, identity(reduction.combiner, value.dtype))
            step = Store(buffer, indices, combine(reduction.combiner, buffer[indices], value))
            is_real = ex.all_of(ex.below(0, axis.extent) for axis in reduction.axes)
            is_counted = is_real & rewrite(reduction.where, bound, on_load)
            body = _when(is_first & block.starts_itself, (start,)) + _when(is_counted, (step,))
        return _when(rewrite(block.guard, values), body)


def _separate_whole_vectors(loop: For) -> Body:
    """A vector loop that is one `if` on its lane gets an unmasked copy for when all lanes pass."""
    only = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(only, If) or only.otherwise:
        return (loop,)
    for part in ex.conjuncts(only.condition):
        if not isinstance(part, NonNegative) or arith.coefficient(part.index, loop.var) is None:
            return (loop,)
    ends = (0, loop.var.extent - 1)
    is_whole = ex.all_of(rewrite(only.condition, {loop.var: end}) for end in ends)
    return _when(is_whole, (For(loop.var, only.body, "vectorized"),), (loop,))
