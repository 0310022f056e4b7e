"""Chooses a product's template and sizes: the candidates, and the fastest by the cost model."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from tilewright import arith
from tilewright.kernels.cpu import cycles
from tilewright.kernels.cpu.blocked import Blocking, suits_blocking
from tilewright.kernels.cpu.contraction import Tiling, has_constant_right
from tilewright.kernels.cpu.cycles import MOST_ROWS, MOST_SYMBOLIC_ROWS, Problem
from tilewright.kernels.cpu.product import Product
from tilewright.kernels.cpu.winograd import SIDES, Patching, patch_axes, suits_winograd
from tilewright.ops.window import Convolution
from tilewright.schedule.template import Site
from tilewright.target import Target

Plan: TypeAlias = Tiling | Blocking | Patching
TEMPLATES = {Tiling: "contraction", Blocking: "blocked", Patching: "winograd"}

_MOST_VECTORS = 8
_MOST_CHUNK = {"paired": 768, "int16": 384}
# Transformed weights take several times the memory, which a small gain does not repay.
_GAIN_PER_GROWTH = 0.1
_MOST_WEIGHT_GROWTH, _SMALL_WEIGHT_BYTES = 4, 1 << 23
_LEAST_SCALED_GAIN = 1.04
_USUAL_THREADS, _TILES_PER_THREAD, _FEW_TILES = 2, 8, 5


def choose_plan(site: Site, product: Product, target: Target) -> Plan:
    """The algorithm changes the rounding, so it is chosen for a fixed thread count."""
    options = algorithms(site, product, target)

    def handicapped(option: tuple[Problem, int]) -> float:
        time, _ = best_plan(*option, replace(target, threads=_USUAL_THREADS))
        time *= _LEAST_SCALED_GAIN if option[0].method != "plain" else 1
        growth = min(_growth(option[0], options[0][0]), _MOST_WEIGHT_GROWTH)
        return time * (1 + _GAIN_PER_GROWTH * growth if option[1] else 1)

    return best_plan(*(min(options, key=handicapped) if options[1:] else options[0]), target)[1]


def algorithms(site: Site, product: Product, target: Target) -> list[tuple[Problem, int]]:
    """Each way to compute a product, with its side if it is Winograd's. The plain one is first."""
    direct = cycles.describe(product, has_constant_right(site, product))
    methods = ["plain"]
    if suits_blocking(site, product) and product.right_buffer in site.function.dense:
        wanted = ["paired", "int16"] if target.precision == "fast" else ["paired"]
        methods += [method for method in wanted if cycles.gain(method, target) > 1]
    options = [(replace(direct, method=method), 0) for method in methods]
    for side in SIDES if direct.has_fixed_depth and not direct.dot else ():
        if suits_winograd(site, product.hooks.anchor.tag, side):
            patches = _patches(product, direct, side)
            nbytes = patches.points * patches.depth * patches.columns * patches.itemsize
            if _growth(patches, direct) <= _MOST_WEIGHT_GROWTH or nbytes <= _SMALL_WEIGHT_BYTES:
                # The larger transform would magnify int16's rounding too much.
                usable = [method for method in methods if method != "int16" or side == 2]
                options += [(replace(patches, method=method), side) for method in usable]
    return options


def _growth(p: Problem, direct: Problem) -> float:
    return p.points * p.taps * p.depth / (direct.taps * direct.depth)


def plan_for_lines(
    site: Site, product: Product, usual: dict[str, Any], line: int, target: Target
) -> tuple[dict[str, Any], float, float]:
    """The `usual` plan for tasks of one line whose weights stay in cache, with the same rounding.

    Also gives the cycles that a line takes in this plan, and in the usual one.
    """
    whole = replace(cycles.describe(product, True), method=usual.get("method", "plain"))
    p = replace(whole, rows=line, has_fixed_rows=True, most_rows=MOST_ROWS)
    lanes, ((rows, vectors), *_) = _good_tiles(p, _crowded(target))
    plan = usual | {"lanes": lanes, "rows": rows, "vectors": vectors, "line": line}
    plan |= {"panels": -(-p.columns // (lanes * vectors)), "rows_outer": True, "prefetch": False}
    if "unroll" in plan:
        plan["unroll"] = unrolling(p, plan["chunk"], rows * vectors)
    shape = usual["lanes"], usual["rows"], usual["vectors"]
    before = cycles.arithmetic(whole, whole.rows, p.columns, *shape, target) * line / whole.rows
    after = cycles.arithmetic(p, line, p.columns, lanes, rows, vectors, target)
    weights = p.batches * p.taps * p.depth * p.columns * p.weight_bytes
    if weights > target.l2_bytes // 2 or not has_constant_right(site, product):
        after = math.inf
    return plan, after * p.batches, before * p.batches


def _patches(product: Product, direct: Problem, side: int) -> Problem:
    anchor = product.hooks.anchor
    assert isinstance(anchor.tag, Convolution)
    (images, *space, _), axes = anchor.buffer.shape, patch_axes(anchor.tag.window, side)
    sides = [axis.side for axis in axes[-len(space) :]]
    patches = arith.product([images, *map(arith.ceildiv, space, sides)])
    points, layers = (math.prod(getattr(x, name) for x in axes) for name in ("span", "phases"))
    most_rows = MOST_ROWS if isinstance(patches, int) else MOST_SYMBOLIC_ROWS
    rows = max(arith.estimate(patches), 1 if isinstance(patches, int) else most_rows)
    depth = direct.depth * layers
    return replace(
        direct, rows=rows, depth=depth, taps=1, most_rows=most_rows, layers=layers, points=points
    )


@functools.lru_cache(maxsize=1024)
def best_plan(p: Problem, side: int, target: Target) -> tuple[float, Plan]:
    """With a `side`, by Winograd's method."""
    timed: Iterator[tuple[float, Plan]]
    if side:
        timed = ((cycles.patching_cycles(p, x, target), x) for x in _patchings(p, side, target))
    else:
        plans = _tilings(p, target) if p.method == "plain" else _blockings(p, target)
        timed = ((cycles.tiling_cycles(p, x, target), x) for x in plans)
    return min(timed, key=lambda pair: pair[0])


def _crowded(target: Target) -> Target:
    """LLVM holds the constants of nearby loops in registers, and spills a tile that needs them."""
    return replace(target, isa=replace(target.isa, registers=target.isa.registers * 15 // 16))


def tile_shapes(p: Problem, target: Target) -> tuple[int, list[tuple[int, int]]]:
    """The lanes of a vector, and the rows and vectors of every register tile, best first."""
    lanes, isa, pairing = target.lanes(p.itemsize), target.isa, target.core.pairing
    while lanes * p.itemsize > 16 and lanes // 2 >= p.columns:
        lanes //= 2
    # Registers besides the sums: some for each vector across the tile, and some more.
    each, spare, most = 1, 1 if isa.has_fma else 2, _MOST_VECTORS
    if p.method == "paired" and pairing:
        each, spare, most = 2, 4, pairing.most_vectors
    elif p.dot == "dot2" or (p.method == "int16" and not isa.has_vnni):
        spare = 2
    elif isa.machine == "aarch64":
        spare = 4  # No operand comes from memory, so several loads are under way at once.
    if p.rows == 1 and p.depth * p.columns * p.weight_bytes > 2 * target.l2_bytes:
        most = 2  # Memory feeds a lone row best in small, even steps.
    shapes = [
        (rows, vectors)
        for vectors in range(1, min(most, -(-p.columns // lanes)) + 1)
        for rows in range(1, min(MOST_ROWS, p.rows) + 1)
        if rows <= p.most_rows or p.keeps_to_lines(rows)
        if (rows + each) * vectors + spare <= isa.registers
    ]
    shapes.sort(key=lambda shape: cycles.arithmetic(p, p.rows, p.columns, lanes, *shape, target))
    return lanes, shapes


def _good_tiles(p: Problem, target: Target) -> tuple[int, list[tuple[int, int]]]:
    lanes, shapes = tile_shapes(p, target)
    best = shapes[: 6 if p.method == "plain" else 4]
    # Smaller tiles are slower, but may be the only way to give every thread some.
    tiles = p.batches * p.rows * p.columns // (lanes * math.prod(best[0]))
    if tiles < _TILES_PER_THREAD * target.threads and target.threads > _USUAL_THREADS:
        best += [next(x for x in shapes if math.prod(x) <= most) for most in (16, 13, 11, 8)]
    return lanes, list(dict.fromkeys(best))


def _cuts(p: Problem, target: Target) -> Iterator[tuple[int, int, int, int, int]]:
    """Lanes, the rows and vectors of a tile, and the tiles and panels of a task."""
    lanes, shapes = _good_tiles(p, target)
    for rows, vectors in shapes:
        count = -(-p.columns // (lanes * vectors))
        most = -(-count * p.batches // target.threads) if p.may_be_short else count
        for tiles in _shares(-(-p.rows // rows), target.threads):
            for panels in _shares(count, target.threads):
                if panels <= most:
                    yield lanes, rows, vectors, tiles, panels


def _orders(p: Problem, rows: int, target: Target) -> list[tuple[bool, bool]]:
    """For tasks of so many rows: whether threads divide the rows, and whether to prefetch."""
    # Symbolic rows may turn out far too many to pass over once for each panel.
    orders = [False] if not p.is_right_constant else [True, False] if p.has_fixed_rows else [True]
    return [(x, not x or p.rows <= (8 * target.threads - 1) * rows) for x in orders]


def _tilings(p: Problem, target: Target) -> Iterator[Tiling]:
    for cut in _cuts(p, target):
        lanes, rows, vectors, tiles, _ = cut
        all_tiles = -(-p.rows // rows)
        chunk = plain_chunk(p, lanes * vectors, all_tiles, target)
        unroll = unrolling(p, chunk, rows * vectors)
        copy_right = not p.is_right_contiguous or all_tiles > 3
        for order in _orders(p, rows * tiles, target):
            yield Tiling(*cut, chunk, unroll, *order, copy_right, dot=p.dot)


def _blockings(p: Problem, target: Target) -> Iterator[Blocking]:
    chunk = _scaled_chunk(p)
    p = replace(p, most_rows=MOST_ROWS if p.has_fixed_rows else MOST_SYMBOLIC_ROWS)
    for cut in _cuts(p, target):
        for order in _orders(p, cut[1] * cut[3], target):
            yield Blocking(p.method, *cut, chunk, *order)


def _patchings(p: Problem, side: int, target: Target) -> Iterator[Patching]:
    return (Patching(side, *cut, p.method) for cut in _cuts(p, _crowded(target)))


def _shares(total: int, threads: int) -> list[int]:
    """Sizes of piece that cut `total` about evenly."""
    counts = {1, 2, 3, 4, 6, total} | {threads * n for n in (1, 2, 3, 4, 6, 8, 16, 32, 64, 256)}
    # Many threads must share both the rows and the columns.
    counts |= {-(-threads // n) for n in (2, 3, 4, 6, 8, 12, 16)}
    return sorted({-(-total // count) for count in counts}, reverse=True)


def _scaled_chunk(p: Problem) -> int:
    """An even cut of the depth, if there is a good one."""
    most = _MOST_CHUNK[p.method]
    if p.depth <= most:
        return p.depth * max(n for n in range(1, most // p.depth + 1) if p.taps % n == 0)
    fewest = -(-p.depth // most)
    even = (count for count in range(fewest, 2 * fewest + 1) if p.depth % count == 0)
    return -(-p.depth // next(even, fewest if p.taps == 1 else 1))


def plain_chunk(p: Problem, width: int, tiles: int, target: Target) -> int:
    """As deep as leaves room in the second-level cache for the next chunk and the left operand."""
    if p.taps > 1:
        # The chunk then sets the order of the terms, which must not follow the thread count.
        width, tiles = min(p.columns, 4 * target.lanes(p.itemsize)), -(-p.rows // 8)
    # The first chunk comes cold, and a few tiles cannot repay the wait for a long one.
    budget = target.l2_bytes // 6 if tiles > _FEW_TILES else 24576
    most = max(budget // (p.taps * width * p.itemsize), 16)
    if not p.has_fixed_depth:
        return min(most, 256)
    fewest = -(-p.depth // most)
    even = (count for count in range(fewest, 2 * fewest + 1) if p.depth % (4 * count) == 0)
    return -(-p.depth // next(even, fewest)) if fewest > 1 else p.depth


def unrolling(p: Problem, chunk: int, totals: int) -> int:
    # LLVM would reorder the separate additions of unrolled pairs, and then spill.
    if not p.has_fixed_depth or p.dot == "dot2":
        return 1
    if chunk == p.depth <= 4:
        return chunk
    # Two weights of four bits share a load.
    wanted = 1 if totals >= 20 and p.narrow_bytes >= 1 else 2 if totals > 12 else 4
    return math.gcd(wanted, chunk, p.depth)
