"""The template for attention, with an online softmax and no stored matrix of scores.

    for each task: a head, and a block of queries
        copy the queries, transposed
        for each chunk of keys
            copy the keys and values
            score them in register tiles, with a lane for each query
            raise each query's peak, and shrink its sums to match
            add the values, weighted by the powers of the scores
        divide by the sums of the powers

With a lane for each query, the softmax never reduces across a vector.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright import arith
from tilewright.arith import Index, Opaque
from tilewright.kernels.access import is_contiguous
from tilewright.kernels.cpu.tile import LINE_BYTES, RegisterTile, piece, row_tiles
from tilewright.kernels.cpu.transposing import copy_matrix, is_real
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr, select
from tilewright.loop.rewrite import loads, rewrite
from tilewright.loop.tensor import combine
from tilewright.ops.attention import Attention
from tilewright.ops.elementwise import quick_exp
from tilewright.schedule.template import Hooks, Site, template
from tilewright.schedule.tree import need
from tilewright.target import Target

_CHUNK_ELEMENTS, _MOST_KEYS, _MOST_QUERIES = 8192, 128, 128
# Copying the keys and values again for another task costs as much as this many queries.
_TASK_QUERIES = 6


@dataclass(frozen=True)
class Blocks:
    lanes: int
    queries: int  # vectors of them in a task
    keys: int  # in a chunk
    score_rows: int  # of a register tile: keys, by vectors of queries
    score_vectors: int
    mix_rows: int  # of a register tile: queries, by vectors of results
    mix_vectors: int


def choose_blocks(tag: Attention, target: Target) -> Blocks:
    """Only the chunk of keys changes the rounding, so it does not depend on the threads."""
    lanes, registers = target.lanes(), target.isa.registers
    *batch, keys, queries = tag.scores.shape
    depth, width = (arith.estimate(x.shape[-1]) for x in (tag.keys, tag.values))
    heads, vectors = arith.estimate(arith.product(batch)), -(-arith.estimate(queries) // lanes)

    def time(size: int) -> float:
        tasks = max(heads * -(-vectors // size), 1)
        return (heads * vectors * lanes / tasks + _TASK_QUERIES) * -(-tasks // target.threads)

    def tile(rows: Index, across: int) -> tuple[int, int]:
        count = _even_piece(across, registers // 8)
        most = (registers - 2) // count - 1
        return _even_piece(rows, min(most, 12 if isinstance(rows, int) else 8)), count

    block = _MOST_QUERIES // lanes // 2
    if isinstance(queries, int):
        block = min(range(min(max(vectors, 1), 2 * block), 0, -1), key=time)
    chunk = _even_piece(keys, min(max(_CHUNK_ELEMENTS // max(depth, width), 16), _MOST_KEYS))
    scoring = tile(arith.minimum(chunk, keys), block)
    mixing = tile(arith.minimum(block * lanes, queries), -(-width // lanes))
    return Blocks(lanes, block, chunk, *scoring, *mixing)


def _even_piece(total: Index, most: int) -> int:
    """The size that cuts `total` into the fewest pieces of at most `most`, about evenly."""
    return -(-total // -(-total // most)) if isinstance(total, int) and total > 0 else most


@template
def attention(b: Builder, site: Site, **parameters: int) -> None:
    """Takes the fields of `Blocks`."""
    tags = [block.tag for block in site.blocks if isinstance(block.tag, Attention)]
    need(len(tags) == 1, "it takes one attention")
    need(tags[0].inside <= {x.buffer for x in site.blocks}, "name every block of the attention")
    need(min(parameters.values(), default=0) >= 1, "sizes must be positive")
    need(parameters.get("lanes", 0).bit_count() == 1, "the lanes must be a power of two")
    _Writer(b, site, tags[0], Blocks(**parameters)).write()


class _Writer:
    def __init__(self, b: Builder, site: Site, tag: Attention, sizes: Blocks) -> None:
        self.b, self.tag, self.sizes, self.lanes = b, tag, sizes, sizes.lanes
        self.blocks = {block.buffer: block for block in site.blocks}
        self.hooks = Hooks([block for block in site.blocks if block.buffer not in tag.inside])
        need(not self.hooks.producers, "inline the blocks before the attention first")
        *self.batch_shape, self.all_keys, self.all_queries = tag.scores.shape
        self.depth, self.width = tag.keys.shape[-1], tag.values.shape[-1]

    def _private(self, name: str, *shape: Index) -> Buffer:
        """Padded to whole vectors. An odd number of them in a row spreads it over the cache."""
        *rows, vectors = (arith.ceildiv(size, self.lanes) for size in shape)
        padded = [count * self.lanes for count in (*rows, vectors // 2 * 2 + 1)]
        return self.b.allocate(name, padded, self.tag.scores.dtype, "thread")

    def _operand(
        self, tensor: Buffer, first: Index, row: Index, column: Index, guard: Expr
    ) -> Expr:
        return self.blocks[tensor].value_at((*self.batch, first + row, column), guard)

    def write(self) -> None:
        b, tag, lanes, chunk = self.b, self.tag, self.lanes, self.sizes.keys
        size = self.sizes.queries * lanes
        self.grid = [*self.batch_shape, arith.ceildiv(self.all_queries, size)]
        # With no keys there is still one turn, which stores zeros.
        self.chunks = arith.maximum(arith.ceildiv(self.all_keys, chunk), 1)
        with b.tasks([arith.product(self.grid)]) as (self.task,):
            *self.batch, block = arith.unravel(self.task, self.grid)
            self.first, self.count = block * size, piece(self.all_queries, size, block)
            self.queries = self._private("queries", self.depth, size)
            self.keys = self._private("keys", chunk, self.depth)
            self.values = self._private("values", chunk, self.width)
            self.powers = self._private("powers", chunk, size)
            self.sums = self._private("sums", size, self.width)
            self.peaks, self.totals, self.shrinks = (
                self._private(name, size) for name in ("peaks", "totals", "shrinks")
            )

            def query(k: Index, row: Index, guard: Expr) -> Expr:
                return self._operand(tag.queries, self.first, row, k, guard)

            copy_matrix(b, self.queries, self.depth, self.count, query, lanes)
            self._reset()
            with b.loop("chunk", self.chunks) as number:
                keys = piece(self.all_keys, chunk, number)
                for copy, tensor in ((self.keys, tag.keys), (self.values, tag.values)):
                    element = partial(self._operand, tensor, number * chunk)
                    copy_matrix(b, copy, keys, tensor.shape[-1], element, lanes)
                self._score(keys, number)
                self._exponentiate(keys)
                self._mix(keys, number)
            self._finish()

    def _prefetch(self, tensor: Buffer, batch: Sequence[Index], first: Index, rows: int) -> None:
        """Heads lie interleaved in memory, where the processor does not foresee them."""
        block = self.blocks[tensor]
        if not is_contiguous(block.value, block.axes[-1]):
            return
        with self.b.loop("ahead", rows) as row:
            for column in range(0, arith.estimate(tensor.shape[-1]), LINE_BYTES // 4):
                for read in loads(block.value_at((*batch, first + row, column))):
                    if read.buffer.size == tensor.size or len(block.reads) == 1:
                        if not any(isinstance(leaf, Opaque) for leaf in read.leaves):
                            self.b.prefetch(read.buffer, read.offset)

    def _reset(self) -> None:
        b, dtype = self.b, self.peaks.dtype
        # A finite start keeps keys that are masked by minus infinity from giving NaN too early.
        lowest = ex.const(primitives.finite_limits(dtype)[0], dtype)
        for at, _ in b.vectors("query", self.sizes.queries * self.lanes, self.lanes):
            b.store(self.peaks, [at], lowest)
            b.store(self.totals, [at], ex.const(0, dtype))

    def _score(self, keys: Index, chunk: Index) -> None:
        b, s, lanes = self.b, self.sizes, self.lanes
        following = self.task * self.chunks + chunk + 1
        *next_batch, _, next_chunk = arith.unravel(following, [*self.grid, self.chunks])
        for vector, across in _tiles(b, arith.ceildiv(self.count, lanes), s.score_vectors):
            left = vector * lanes
            for top, height in _tiles(b, keys, s.score_rows):
                with b.when(ex.same(vector, 0)):
                    self._prefetch(self.tag.keys, next_batch, next_chunk * s.keys + top, height)
                tile = RegisterTile(b, top, height, across, lanes, self.powers.dtype)
                tile.fill()
                with b.loop("k", self.depth) as k:
                    tile.add_product(
                        lambda row: self.keys[row, k], partial(_along, self.queries, k, left)
                    )
                for row, column, total in tile.results():
                    logit = self._logit(chunk * s.keys + row, self.first + left + column, total)
                    b.store(self.powers, (row, left + column), logit)
                with b.when(ex.same(vector, 0)):
                    self._prefetch(self.tag.values, next_batch, next_chunk * s.keys + top, height)

    def _logit(self, key: Index, query: Index, score: Expr) -> Expr:
        block = self.blocks[self.tag.logits]
        at = dict(zip(block.axes, (*self.batch, key, query), strict=True))
        guard = is_real(query, self.all_queries, self.lanes)
        return rewrite(
            block.value, at, lambda x: score if x.buffer is self.tag.scores else x, guard
        )

    def _exponentiate(self, keys: Index) -> None:
        b, lanes, dtype = self.b, self.lanes, self.powers.dtype
        for first, count in _tiles(b, arith.ceildiv(self.count, lanes), self.sizes.score_vectors):
            peak, total, power = (
                b.register(x, count * lanes, dtype) for x in ("max", "sum", "exp")
            )
            with b.lanes(lanes) as lane:
                places = [(n * lanes + lane, (first + n) * lanes + lane) for n in range(count)]
                for own, query in places:
                    b.store(peak, [own], self.peaks[query])
                    b.store(total, [own], ex.const(0, dtype))
                with b.loop("key", keys) as key:
                    for own, query in places:
                        # NaN is passed over here, and reaches the total through its power.
                        logit = self.powers[key, query]
                        b.store(peak, [own], select(logit > peak[own], logit, peak[own]))
                with b.loop("key", keys) as key:
                    for own, query in places:
                        b.store(power, [own], quick_exp(self.powers[key, query] - peak[own]))
                        b.store(self.powers, (key, query), power[own])
                        b.store(total, [own], total[own] + power[own])
                for own, query in places:
                    b.store(self.shrinks, [query], quick_exp(self.peaks[query] - peak[own]))
                    b.store(self.peaks, [query], peak[own])
                    earlier = self.totals[query] * self.shrinks[query]
                    b.store(self.totals, [query], combine("add", total[own], earlier))

    def _mix(self, keys: Index, chunk: Index) -> None:
        b, s, lanes = self.b, self.sizes, self.lanes
        *next_batch, next_block = arith.unravel(self.task + 1, self.grid)
        for vector, across in _tiles(b, arith.ceildiv(self.width, lanes), s.mix_vectors):
            left = vector * lanes
            for top, height in _tiles(b, self.count, s.mix_rows):
                with b.when(ex.same(vector + chunk, 0)):
                    next_query = next_block * s.queries * lanes + top
                    self._prefetch(self.tag.queries, next_batch, next_query, height)
                tile = RegisterTile(b, top, height, across, lanes, self.sums.dtype)
                tile.fill()
                with b.loop("key", keys) as k:
                    tile.add_product(
                        lambda row: self.powers[k, row], partial(_along, self.values, k, left)
                    )
                with b.when(ex.below(0, chunk)):
                    tile.update(partial(self._with_earlier, left))
                for row, column, total in tile.results():
                    b.store(self.sums, (row, left + column), total)

    def _with_earlier(self, left: Index, row: Index, column: Index, total: Expr) -> Expr:
        return combine("add", total, self.sums[row, left + column] * self.shrinks[row])

    def _finish(self) -> None:
        b, tag = self.b, self.tag
        for at, _ in b.vectors("query", self.count, self.lanes):
            b.store(self.shrinks, [at], select(ex.below(0, self.all_keys), 1 / self.totals[at], 0))
        with b.loop("query", self.count) as row:
            with b.when(~(self.totals[row] > 0) & tag.zeroes_nan):
                self._weigh_by_zero(row)
            factor = b.variable("factor", self.shrinks[row])
            for column, _ in b.vectors("column", self.width, self.lanes):
                place = (*self.batch, self.first + row, column)
                self.hooks.store(
                    b, [place[axis] for axis in tag.order], self.sums[row, column] * factor
                )

    def _weigh_by_zero(self, row: Index) -> None:
        """The result is zero, except in columns that have a value that is not finite."""
        b, dtype = self.b, self.sums.dtype
        b.store(self.shrinks, [row], ex.const(1, dtype))
        for column, _ in b.vectors("column", self.width, self.lanes):
            b.store(self.sums, (row, column), ex.const(0, dtype))
            with b.loop("key", self.all_keys) as key:
                value = self._operand(self.tag.values, 0, key, column, ex.TRUE)
                b.store(self.sums, (row, column), self.sums[row, column] + value * 0)


def _tiles(b: Builder, count: Index, size: int) -> Iterator[tuple[Index, int]]:
    return ((first, height) for _, first, height in row_tiles(b, count, size, count))


def _along(matrix: Buffer, row: Index, first: Index, column: Index) -> Expr:
    return matrix[row, first + column]
