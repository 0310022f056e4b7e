"""The template for attention: a block takes some queries, and meets the keys a chunk at a time.

The softmax is online, so scores live only in shared memory.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.gpu.formats import as_type, format_named
from tilewright.kernels.gpu.multiplying import UNITS, Spread, Sums
from tilewright.kernels.gpu.staging import Loader, shared_tile, tile_words
from tilewright.kernels.gpu.threads import THREADS, Teams
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr, select
from tilewright.loop.rewrite import only_if, rewrite
from tilewright.ops.attention import Attention
from tilewright.ops.elementwise import quick_exp
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need


@dataclass(frozen=True)
class Chunks:
    queries: int
    keys: int
    tensor_cores: bool
    shuffles: bool

    @property
    def _grid(self) -> tuple[int, int]:
        """The rows and columns that a block's threads cover at once."""
        return (16, 32) if self.tensor_cores else (8, 16)

    def padded(self, tag: Attention) -> tuple[int, int]:
        """The depth of the keys, and the width of the values."""
        depth, width = (max(arith.estimate(x.shape[-1]), 1) for x in (tag.keys, tag.values))
        words = UNITS[True].words
        return -(-depth // words) * words, -(-width // self._grid[1]) * self._grid[1]

    def spread(self, columns: int) -> Spread:
        units = self.queries // self._grid[0], columns // self._grid[1]
        return Spread(self.queries, columns, *units, self.tensor_cores)

    def fits(self, tag: Attention, shared_bytes: float = math.inf) -> bool:
        depth, width = self.padded(tag)
        words = tile_words(self.queries, depth + self.keys) + tile_words(self.keys, depth)
        words += tile_words(width, self.keys) + self.queries + 2 * THREADS * (not self.shuffles)
        return (
            all(isinstance(x.shape[-1], int) for x in (tag.keys, tag.values))
            and tag.scores.dtype == "float32"
            and self.queries in (8, 16, 32)[self.tensor_cores :]
            and self.keys in (16, 32, 64)[self.tensor_cores :]
            and 4 * words <= shared_bytes
        )


@template
def gpu_attention(b: Builder, site: Site, **parameters: Any) -> None:
    """Takes the fields of `Chunks`."""
    tags = [block.tag for block in site.blocks if isinstance(block.tag, Attention)]
    need(len(tags) == 1, "it takes one attention")
    need(tags[0].inside <= {x.buffer for x in site.blocks}, "name every block of the attention")
    need((chunks := Chunks(**parameters)).fits(tags[0]), "the sizes do not fit this attention")
    _Writer(b, site, tags[0], chunks).write()


class _Writer:
    def __init__(self, b: Builder, site: Site, tag: Attention, chunks: Chunks) -> None:
        self.b, self.tag, self.chunks = b, tag, chunks
        self.blocks = {block.buffer: block for block in site.blocks}
        self.hooks = Hooks([block for block in site.blocks if block.buffer not in tag.inside])
        need(not self.hooks.producers, "inline the blocks before the attention first")
        *self.batch_shape, self.all_keys, self.all_queries = tag.scores.shape
        self.form = format_named(
            "tfloat32" if chunks.tensor_cores else "float32", chunks.tensor_cores
        )
        self.teams = Teams(THREADS, THREADS // chunks.queries, chunks.shuffles)

    def _operand(self, tensor: Buffer, row: Index, column: Index, guard: Expr) -> Expr:
        guard = guard & ex.below(row, tensor.shape[-2]) & ex.below(column, tensor.shape[-1])
        return self.blocks[tensor].value_at((*self.batch, row, column), guard)

    def write(self) -> None:
        b, c = self.b, self.chunks
        grid = [*self.batch_shape, arith.ceildiv(self.all_queries, c.queries)]
        with b.tasks(grid) as (*self.batch, block), b.threads(THREADS) as self.thread:
            self.first = block * c.queries
            self.query, self.member = self.teams.place(self.thread)
            self.powers = shared_tile(b, "powers", c.queries, c.keys)
            self.factors = b.allocate("factors", [c.queries], "float32", "shared")
            # The least finite peak makes a masked key's power 0, even in a chunk of only such keys.
            self.peak = b.variable(
                "peak", ex.const(primitives.finite_limits("float32")[0], "float32")
            )
            self.total = b.variable("total", ex.const(0, "float32"))
            self._finish(self._sweep())

    def _sweep(self) -> Sums:
        b, c, tag = self.b, self.chunks, self.tag
        depth, width = c.padded(tag)
        queries, keys = (
            shared_tile(b, "queries", c.queries, depth),
            shared_tile(b, "keys", c.keys, depth),
        )
        values = shared_tile(b, "values", width, c.keys)
        loader = partial(Loader, b, (self.thread, THREADS))

        def read_values(column: Index, key: Index, guard: Expr) -> Expr:
            return self._operand(tag.values, key, column, guard)

        def fetch(chunk: Index) -> None:
            key_loader.fetch(chunk * c.keys, 0)
            value_loader.fetch(0, chunk * c.keys)

        query_loader, key_loader = (
            loader((count, depth), self.form, partial(self._operand, tensor), True)
            for tensor, count in ((tag.queries, c.queries), (tag.keys, c.keys))
        )
        value_loader = loader((width, c.keys), self.form, read_values, False)
        query_loader.fetch(self.first, 0)
        fetch(0)
        query_loader.put(queries)
        mixed, count = (
            Sums(b, self.thread, c.spread(width), self.form),
            arith.ceildiv(self.all_keys, c.keys),
        )
        with b.loop("chunk", count) as chunk:
            key_loader.put(keys)
            value_loader.put(values)
            with b.when(ex.below(chunk + 1, count)):
                fetch(chunk + 1)
            b.barrier()
            scores = Sums(b, self.thread, c.spread(c.keys), self.form)
            scores.add_product(queries, keys, 0, depth)
            for row, column, score in scores.each():
                b.assign(self.powers.at(row, column), as_type(score, "int32"))
            b.barrier()
            self._softmax(chunk * c.keys)
            b.barrier()
            for row, _, total in mixed.each():
                b.assign(total, total * self.factors[row])
            mixed.add_product(self.powers, values, 0, c.keys)
            b.barrier()
        return mixed

    def _logit(self, key: Index, score: Expr) -> Expr:
        block, query = self.blocks[self.tag.logits], self.first + self.query
        at = dict(zip(block.axes, (*self.batch, key, query), strict=True))
        value = rewrite(block.value, at, lambda x: score if x.buffer is self.tag.scores else x)
        is_real = ex.below(key, self.all_keys) & ex.below(query, self.all_queries)
        return only_if(is_real, value, -math.inf)

    def _softmax(self, first: Index) -> None:
        """Turns a chunk's scores into powers, and says by how much the earlier ones shrink."""
        b, count = self.b, self.chunks.keys // self.teams.span
        logits, peak = b.register("logits", count, "float32"), b.variable("peak", self.peak)
        with b.unrolled("key", count) as k:
            key = self.member * count + k
            score = as_type(self.powers.at(self.query, key), "float32")
            b.store(logits, [k], self._logit(first + key, score))
            b.assign(peak, ex.apply("max", peak, logits[k]))
        (peak,) = self.teams.join(b, self.thread, "max", [peak])
        shrink = b.variable("shrink", quick_exp(self.peak - peak))
        b.assign(self.peak, peak)
        b.assign(self.total, self.total * shrink)
        with b.unrolled("key", count) as k:
            power = b.variable("power", self.form.rounded(quick_exp(logits[k] - peak)))
            b.assign(self.total, self.total + power)
            b.assign(self.powers.at(self.query, self.member * count + k), as_type(power, "int32"))
        with b.when(ex.below(self.member, 1)):
            b.store(self.factors, [self.query], shrink)

    def _finish(self, mixed: Sums) -> None:
        b, tag = self.b, self.tag
        (total,) = self.teams.join(b, self.thread, "add", [self.total])
        with b.when(ex.below(self.member, 1)):
            b.store(self.factors, [self.query], select(ex.below(0, self.all_keys), 1 / total, 0))
        b.barrier()
        for row, column, sum_ in mixed.each():
            place = (*self.batch, self.first + row, column)
            with b.when(
                ex.below(place[-2], self.all_queries) & ex.below(column, tag.values.shape[-1])
            ):
                result = b.variable("result", sum_ * self.factors[row])
                with b.when(~(self.factors[row] < math.inf) & tag.zeroes_nan):
                    # Weights of zero give zero, except with a value that is not finite.
                    b.assign(result, ex.const(0, "float32"))
                    with b.loop("key", self.all_keys) as key:
                        b.assign(
                            result, result + self._operand(tag.values, key, column, ex.TRUE) * 0
                        )
                self.hooks.store(b, [place[axis] for axis in tag.order], result)
