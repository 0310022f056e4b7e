"""Estimates the cycles that a product takes, from a model of registers, caches and bandwidth."""

import functools
import math
from dataclasses import dataclass

from tilewright import arith
from tilewright.kernels.access import is_contiguous, stride
from tilewright.kernels.cpu.blocked import Blocking
from tilewright.kernels.cpu.contraction import Tiling
from tilewright.kernels.cpu.product import MOST_SKIPPING_TAPS, Product
from tilewright.kernels.cpu.tile import LINE_BYTES
from tilewright.kernels.cpu.winograd import Patching
from tilewright.loop import expr as ex
from tilewright.loop import primitives
from tilewright.target import Target

_LOADS_PER_CYCLE = 2
_FMA_LATENCY = 4
# Bytes a cycle that one core gets from each level.
_L2_RATE, _L3_RATE, _MEMORY_RATE = 24, 16, 5
# The share of a prefetched stream's time that still delays the arithmetic.
_EXPOSED = 0.15
_TILE_CYCLES, _TASK_CYCLES = 20, 150
# Rows that are not evenly spaced each need a general register for their address.
MOST_ROWS, _MOST_ADDRESSED_ROWS, MOST_SYMBOLIC_ROWS = 14, 8, 8
_SHORT_ROWS = 32
_WIDENING = 0.5  # cycles for a vector of narrow weights
# For each point of a patch and each vector of channels.
_TRANSFORM_CYCLES = 3.5
# Scaling costs this many instructions for a row, a vector of its depth, and a vector of results.
_ROW_SCALING, _DEPTH_SCALING, _RESULT_SCALING = 30, 6, 5


@dataclass(frozen=True)
class Problem:
    batches: int
    rows: int
    columns: int
    depth: int
    taps: int
    itemsize: int
    most_rows: int
    has_fixed_rows: bool
    may_be_short: bool  # whether symbolic rows can turn out too few to share among threads
    has_fixed_depth: bool
    copies_left: bool
    is_left_contiguous: bool
    is_right_constant: bool
    is_right_contiguous: bool
    halo_rows: int
    layers: int  # of the copy that a convolution makes, for taps of depth or phases of a stride
    points: int = 1  # of a transformed patch
    method: str = "plain"
    dot: str = ""
    narrow_bytes: float = 0  # of a word of weights, if that is not `itemsize`
    padded_line: int = 0
    real_shares: tuple[float, float] = (1, 1)

    def keeps_to_lines(self, height: int) -> bool:
        is_direct = self.method == "plain" and self.points == 1
        return is_direct and self.padded_line > 0 and self.padded_line % height == 0

    def real_share(self, height: int) -> float:
        """Of the taps, those that tiles of this height do not pass over."""
        down, across = self.real_shares
        is_whole = height == self.padded_line and self.taps <= MOST_SKIPPING_TAPS**2
        return down * (across if is_whole else 1) if self.keeps_to_lines(height) else 1

    @property
    def weight_bytes(self) -> float:
        return 2 if self.method == "int16" else self.narrow_bytes or self.itemsize


def describe(product: Product, is_right_constant: bool) -> Problem:
    left, row, step = product.left_sample()
    taps = math.prod(product.taps)
    is_even = taps == 1 and (
        product.copies_left
        or (isinstance(left, ex.Load) and isinstance(stride(left.offset, row), int))
    )
    most_rows = MOST_ROWS if is_even else _MOST_ADDRESSED_ROWS
    has_fixed_rows = isinstance(product.rows, int)
    column, k = arith.Var("column", product.columns), arith.Var("k", product.depth)
    right = product.right(0, [0] * len(product.taps), k.index, column.index, ex.TRUE)
    sizes = (product.batches, product.rows, product.columns, product.depth)
    batches, rows, columns, depth = (max(arith.estimate(size), 1) for size in sizes)
    line = arith.estimate(product.hooks.anchor.buffer.shape[-2]) if len(product.taps) > 1 else 1
    spacing = getattr(product.hooks.anchor.tag, "spacing", None)
    bits = spacing.bits if spacing else primitives.bits(product.right_buffer.dtype)
    return Problem(
        batches,
        rows if has_fixed_rows else max(rows, 2 * MOST_SYMBOLIC_ROWS),
        columns,
        depth,
        taps,
        primitives.itemsize(product.dtype),
        most_rows if has_fixed_rows else MOST_SYMBOLIC_ROWS,
        has_fixed_rows,
        not has_fixed_rows and arith.evaluate(product.rows, lambda _: 1) < _SHORT_ROWS,
        isinstance(product.depth, int) and product.depth > 0,
        product.copies_left,
        is_contiguous(left, step),
        is_right_constant,
        isinstance(right, ex.Load) and is_contiguous(right, column),
        line * product.taps[-2:][0] if taps > 1 else 0,
        math.prod(product.taps[:-2]),
        dot=product.dot.primitive,
        narrow_bytes=product.dot.terms * bits / 8,
        padded_line=product.padded_line,
        real_shares=product.real_shares() if product.padded_line else (1, 1),
    )


def gain(method: str, target: Target) -> float:
    """How many times as fast as the plain method's its inner loop is."""
    isa, pairing = target.isa, target.core.pairing
    if method == "paired":
        return pairing.gain if pairing else 1
    if method == "plain" or isa.machine != "x86_64":
        return 1
    if isa.has_vnni or not isa.has_fma:
        return 2
    # A separate addition needs a spare unit, which Intel's cores lack at 512 bits.
    return 1.5 if pairing or isa.vector_bytes < 64 else 1


@functools.lru_cache(maxsize=16384)
def arithmetic(
    p: Problem, rows: int, columns: int, lanes: int, height: int, vectors: int, target: Target
) -> float:
    """Cycles for `rows` by `columns` results when all operands are in the second-level cache."""
    rate = target.core.fmas_per_cycle
    # Loads and dependent multiplies, for each step of depth.
    loads, chained = {"plain": (1, 1), "paired": (1, 2 / 3), "int16": (0.5, 0.5)}[p.method]
    ending = 2 + _RESULT_SCALING / rate * (p.method != "plain")

    def tile(h: int, w: int) -> float:
        is_streamed = p.depth * p.taps * w * lanes > 4096
        stream = w * lanes * p.weight_bytes / _L2_RATE * is_streamed
        multiplies = h * w / rate / gain(p.method, target)
        if p.dot == "dot2":
            multiplies += (w + h / 2) * _WIDENING / 2
        elif p.narrow_bytes < p.itemsize and rows <= height:
            multiplies += w * _WIDENING
        step = max(multiplies, loads * (h + w) / _LOADS_PER_CYCLE, chained * _FMA_LATENCY, stream)
        work = p.depth * p.taps * p.real_share(height) * (step + 0.06 * loads * (h + w))
        return work + ending * h * w + _TILE_CYCLES if h * w else 0

    def cut(total: int, size: int) -> list[tuple[int, int]]:
        return [(size, total // size), (total % size, 1)]

    across = cut(-(-columns // lanes), vectors)
    return sum(tile(h, w) * m * n for h, m in cut(rows, height) for w, n in across)


def _scaling(p: Problem, depth: int, lanes: int, target: Target) -> float:
    """Cycles to bring one row to the method's form."""
    steps = _ROW_SCALING + _DEPTH_SCALING * -(-depth // lanes)
    return steps / math.sqrt(target.core.fmas_per_cycle) * (p.method != "plain")


def tiling_cycles(p: Problem, t: Tiling | Blocking, target: Target) -> float:
    rows, columns = min(t.tiles * t.rows, p.rows), min(t.panels * t.width, p.columns)
    blocks, runs = -(-p.rows // rows), -(-p.columns // columns)
    tasks = p.batches * blocks * runs
    whole = arithmetic(p, p.rows, p.columns, t.lanes, t.rows, t.vectors, target) * p.batches
    one = arithmetic(p, rows, columns, t.lanes, t.rows, t.vectors, target)
    left_block = held = (rows + p.halo_rows) * p.layers * p.depth * p.itemsize
    right_run = columns * p.depth * p.taps * p.weight_bytes
    if isinstance(t, Blocking):
        chunks = -(-p.depth * p.taps // t.chunk)
        held = rows * (t.chunk + columns * (chunks > 1)) * p.itemsize
        gathering = p.taps * (4 + p.depth * (2 / t.lanes if p.is_left_contiguous else 2))
        per_row = chunks * _scaling(p, t.chunk, t.lanes, target) + gathering * p.copies_left
        per_row += (chunks - 1) * columns / t.lanes * (2 + _RESULT_SCALING)
        whole, one, copied = whole + per_row * p.rows * runs * p.batches, one + per_row * rows, 0.0
        # Nothing has prefetched a thread's first block of weights, and its chunk is long.
        whole += target.threads * t.chunk * t.width * p.weight_bytes / _L3_RATE
    else:
        copied = left_block * p.copies_left + right_run * (not p.is_right_constant and t.copy_right)
    # The busiest thread's share of the arithmetic. A long task also makes a delay hard to absorb.
    turns = -(-tasks // target.threads)
    busiest = max(whole / target.threads, min(turns * one, (whole + one) / target.threads))
    busiest += 0.05 * one * (target.threads > 1) * (1 if isinstance(t, Tiling) else 0.3)
    room = target.l2_bytes / 2
    if t.rows_outer:
        right_once = right_run * min(runs * p.batches, turns)
        right_again = right_run * turns - right_once if right_once > room else 0
        left_fetched = left_block * -(-turns // runs) * (0.5 if blocks >= target.threads else 1)
    else:
        right_once = right_run * -(-turns // blocks)
        right_again = right_run * turns - right_once if right_run > room else 0
        is_kept = left_block * blocks <= room
        left_fetched = left_block * (
            min(blocks, turns) * -(-turns // (blocks * runs)) if is_kept else turns
        )
    if held > room:
        left_fetched += left_block * p.taps * (t.panels - 1) * turns * _EXPOSED
    streamed = right_once / _MEMORY_RATE + right_again / _L3_RATE
    # A block that outgrows the first-level cache is fetched again for each panel.
    refetched = max(held - 16384, 0) * (t.panels - 1) / _L2_RATE * _EXPOSED * 0.2
    extra = turns * (_TASK_CYCLES + copied / _L2_RATE + refetched) + left_fetched / _L3_RATE * 0.5
    # Filling an output too large for the cache in stripes fetches its lines several times over.
    output = p.batches * p.rows * p.columns * p.itemsize / target.threads
    stripe = rows * p.columns * p.itemsize if t.rows_outer or runs == 1 else output
    if t.width < p.columns and output > room:
        extra += (
            output
            / _L3_RATE
            * min(stripe / room, 1)
            * min(4 * LINE_BYTES / (t.width * p.itemsize), 1)
        )
    # Only the tasks that meet new weights can hide the wait for them.
    hiding = busiest * min((right_once + right_again) / (right_run * turns), 1)
    return busiest + max(streamed - hiding, 0) + _EXPOSED * min(hiding, streamed) + extra


def patching_cycles(p: Problem, w: Patching, target: Target) -> float:
    points, width = p.points, w.lanes * w.vectors
    rows, panels = min(w.tiles * w.rows, p.rows), -(-p.columns // width)
    blocks, runs = -(-p.rows // rows), -(-panels // w.panels)
    columns, turns = w.panels * width, -(-blocks * runs // target.threads)
    inputs: float = p.layers * -(-p.depth // (p.layers * w.lanes))
    if not p.is_left_contiguous:
        inputs = -(-p.depth // w.lanes) + p.depth / math.sqrt(p.layers) / _TRANSFORM_CYCLES
    transforms = _TRANSFORM_CYCLES * rows * (inputs + columns / w.lanes)
    # Unlike a direct product's rows, transformed ones have left the first-level cache by then.
    transforms += 2 * rows * _scaling(p, p.depth, w.lanes, target)
    products = arithmetic(p, rows, columns, w.lanes, w.rows, w.vectors, target)
    one = points * (products + transforms) + _TASK_CYCLES
    held = points * rows * (p.depth + width) * p.itemsize
    weights = points * p.depth * columns * p.weight_bytes
    once = weights * min(runs, turns)
    again = 0 if held + once < 0.8 * target.l2_bytes else weights * turns - once
    streamed = once / _MEMORY_RATE + again / _L3_RATE
    spilled = max(held - target.l2_bytes / 2, 0) * (w.panels + 1) * turns / _L3_RATE
    busiest = (turns + 0.05) * one
    return max(busiest, streamed) + _EXPOSED * min(busiest, streamed) + spilled
