"""Decides which layers of a kernel run as a chain, and cuts each of those into lines."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright import arith
from tilewright.kernels.cpu.chain import downward
from tilewright.kernels.cpu.product import product_for
from tilewright.kernels.cpu.tiling import plan_for_lines
from tilewright.kernels.layers import Layer, data_of, has_bytes
from tilewright.schedule import Schedule
from tilewright.schedule.template import Hooks, Site
from tilewright.target import Target

_SHORTEST_LINE, _LONGEST_FREE_LINE = 12, 128
# Bytes a cycle at which a tensor that has left a core's own cache is written and read back.
_HANDING_RATE = 24
# Products of bytes are too quick to hide any of that, above all between distant cores.
_BYTE_HANDING_RATE = 1.5


def with_chains(
    schedule: Schedule, layers: Sequence[Layer], target: Target, bands: int | None = None
) -> list[Layer]:
    """Chains the longest run that pays, from each layer on.

    With `bands`, it chains every run that it can into that many, or with 0 none.
    """
    chosen: list[Layer] = []
    while layers:
        ends = range(len(layers) * (bands != 0), 1, -1)
        runs = (_chained(schedule, layers[:end], target, bands) for end in ends)
        chosen.append(next(filter(None, runs), layers[0]))
        layers = [layer for layer in layers if layer.blocks[0] not in chosen[-1].blocks]
    return chosen


def _chained(
    schedule: Schedule, layers: Sequence[Layer], target: Target, bands: int | None
) -> Layer | None:
    if any(x.template not in ("contraction", "blocked", "reduce_tiles") for x in layers):
        return None
    sites = [Site(schedule.function, list(map(schedule.block, x.blocks))) for x in layers]
    anchors, results = [Hooks(x.blocks).anchor for x in sites], [x.blocks[-1].buffer for x in sites]
    names = [name for layer in layers for name in layer.blocks]
    if None in map(data_of, anchors) or list(map(data_of, anchors[1:])) != results[:-1]:
        return None
    handed = sum(x.buffer in results[:-1] for block in schedule.blocks for x in set(block.reads))
    order = [block.name for block in schedule.blocks if block.name in names]
    slides = [(k, slide) for k, anchor in enumerate(anchors) if (slide := downward(anchor))]
    later = [(k, slide) for k, slide in slides if k]
    if handed != len(layers) - 1 or order != names or len(later) > 1:
        return None
    if {*results[:-1]} & {*schedule.function.outputs}:
        return None
    if any(layers[k].template != "reduce_tiles" for k, _ in later):
        return None
    rows = [arith.product(x.shape[:-1]) for x in results]
    if slides or any(layer.template == "reduce_tiles" for layer in layers):
        lengths = [x.shape[-2] if min(map(arith.estimate, x.shape[1:])) > 1 else 0 for x in results]
    else:
        divisors = (n for n in range(_LONGEST_FREE_LINE, 0, -1) if rows[0] % n == 0)
        lengths = [next(divisors)] * len(layers)
    if not all(isinstance(length, int) and length >= _SHORTEST_LINE for length in lengths):
        return None
    parts, each_line, apart = [], [], 0.0
    for layer, site, length, total in zip(
        layers, sites, map(arith.estimate, lengths), rows, strict=True
    ):
        parameters, line, usual = _for_lines(layer, site, length, target)
        parts.append([layer.template, len(layer.blocks), length, parameters])
        each_line.append(line)
        apart += usual * arith.estimate(total // length) / target.threads
    rate = _BYTE_HANDING_RATE if any(map(has_bytes, anchors)) else _HANDING_RATE
    for result in results[:-1]:
        share = arith.estimate(result.nbytes) / target.threads
        apart += share / rate * min(share / target.l2_bytes * 2, 1)
    images, height = results[-1].shape[:2] if later else (1, rows[-1] // lengths[-1])
    line, start = sum(each_line), 0.0
    for turn, slide in later:
        line += sum(each_line[:turn]) * (min(slide.stride, slide.span) - 1)
        start = sum(each_line[:turn]) * max(slide.span - slide.stride, 0)
    images, height = arith.estimate(images), arith.estimate(height)

    def time(bands: int) -> float:
        one = -(-height // bands) * line + start
        turns = -(-images * bands // target.threads)
        # A long task makes a delay hard to absorb.
        busiest = max(turns * (height / bands * line + start), one)
        return busiest + 0.03 * one * (target.threads > 1)

    best = bands or min(range(1, min(height, 8 * target.threads) + 1), key=time)
    pays = time(best) < (math.inf if bands else apart)
    return Layer("chain", names, {"layers": parts, "bands": best}) if pays else None


def _for_lines(
    layer: Layer, site: Site, length: int, target: Target
) -> tuple[dict[str, Any], float, float]:
    """A layer's parameters in a chain, and a line's cycles both in the chain and apart."""
    hooks = Hooks(site.blocks)
    if layer.template == "reduce_tiles":
        terms = arith.estimate(arith.product(axis.extent for axis in hooks.anchor.all_axes))
        pixels = arith.estimate(arith.product(hooks.anchor.buffer.shape[:-1]))
        time = terms / pixels * length / target.lanes()
        return {**layer.parameters, "column_blocks": 1}, time, time
    return plan_for_lines(site, product_for(hooks, target), layer.parameters, length, target)
