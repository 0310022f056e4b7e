"""The schedule that a GPU kernel gets when nobody has chosen one."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.access import is_contiguous, mergeable_run, moving
from tilewright.kernels.gpu import reductions as reductions  # registers its templates
from tilewright.kernels.gpu.attention import Chunks
from tilewright.kernels.gpu.cycles import Problem
from tilewright.kernels.gpu.formats import QUAD
from tilewright.kernels.gpu.operands import Operands
from tilewright.kernels.gpu.thin import MOST_ROWS
from tilewright.kernels.gpu.threads import THREADS
from tilewright.kernels.gpu.tiling import best_tiling
from tilewright.kernels.gpu.windows import tile_axes
from tilewright.kernels.inlining import MOST_FLOAT32_TERMS, inline_producers, is_tiled
from tilewright.kernels.layers import (
    Layer,
    cut_reduction,
    handed_on,
    row_passes,
    runs_along_lanes,
    sums_of,
)
from tilewright.loop.stmt import WARP, Block, Function
from tilewright.ops.attention import Attention
from tilewright.ops.window import Convolution, Pooling
from tilewright.schedule import Schedule
from tilewright.schedule.template import Site
from tilewright.target import Gpu, Target

# Not a template: the primitives make it.
ELEMENTWISE = "gpu_elementwise"

_MOST_THREADS = 256
# So many threads keep a processor busy.
_THREADS_PER_PROCESSOR = 512
_MOST_STEPS, _STEPS_AFTER_CUT, _MOST_SHORT_TERMS = 96, 8, 16


def default_schedule(function: Function, target: Target) -> Schedule:
    return finish(*draft(function, target), target)


def draft(function: Function, target: Target) -> tuple[Schedule, list[Layer]]:
    """The schedule up to its templates, and the layer that each other block would get."""
    schedule, gpu = Schedule(function), target.gpu
    assert gpu is not None
    tags = [block.tag for block in schedule.blocks if isinstance(block.tag, Attention)]
    fused = {tag: chunks for tag in tags if (chunks := _chunks(tag, gpu, target.precision))}
    in_attention = [x for tag in fused for x in tag.inside]
    inline_producers(schedule, in_attention + handed_on(schedule))
    layers, taken = [], set[str]()
    if (passes := row_passes(schedule)) and not fused:
        layers.append(_rows(*passes, gpu))
        taken.update(layers[0].blocks)
    for block, names in sums_of(schedule, in_attention):
        if block.name in taken:
            continue
        if isinstance(block.tag, Attention) and block.tag in fused:
            layers.append(Layer("gpu_attention", names, asdict(fused[block.tag])))
        elif is_tiled(block) and (layer := _product(schedule, names, gpu, target.precision)):
            layers.append(layer)
        else:
            layers += _reduction(schedule, block, names, gpu)
    taken = {name for layer in layers for name in layer.blocks}
    others = [block for block in schedule.blocks if block.name not in taken]
    return schedule, layers + list(map(_elementwise, others))


def finish(schedule: Schedule, layers: Sequence[Layer], target: Target) -> Schedule:
    for layer in layers:
        if layer.template != ELEMENTWISE:
            schedule.apply_template(layer.template, layer.blocks, **layer.parameters)
        elif loops := schedule.get_loops(layer.blocks[0]):
            sizes = [None, layer.parameters["threads"], layer.parameters["lanes"]]
            block, thread, lane = schedule.split(schedule.fuse(*loops), sizes)
            schedule.bind(block, "blockIdx.x")
            schedule.bind(thread, "threadIdx.x")
            schedule.vectorize(lane)
    return schedule


def _power_of_two(value: float, least: int, most: int) -> int:
    """The first that is not below `value`, within limits."""
    return max(min(1 << math.ceil(math.log2(max(value, 1))), most), least)


def _lanes(length: Index) -> int:
    return QUAD if length % QUAD == 0 else 1


def _wanted_threads(gpu: Gpu) -> int:
    return gpu.processors * _THREADS_PER_PROCESSOR


def _elementwise(block: Block) -> Layer:
    axes = moving(block.axes)
    merged = mergeable_run(axes, [block.value], [block.buffer.offset(block.indices)])
    lanes = _lanes(arith.product(axis.extent for axis in axes[len(axes) - merged :]))
    return Layer(ELEMENTWISE, [block.name], {"threads": THREADS, "lanes": lanes})


def _chunks(tag: Attention, gpu: Gpu, precision: str) -> Chunks | None:
    *heads, keys, queries = (arith.estimate(size) for size in tag.scores.shape)
    for tensor_cores in [True] * (precision == "fast" and gpu.has_tensor_cores) + [False]:
        # The most queries that still leave each processor two blocks.
        most = _power_of_two(
            math.prod(heads) * queries / (2 * gpu.processors), 16 if tensor_cores else 8, 32
        )
        for count in (64, 32, 16):
            for share in (32, 16, 8):
                chunks = Chunks(share, count, tensor_cores, gpu.has_warps)
                if (
                    share <= most
                    and count < 2 * max(keys, 32)
                    and chunks.fits(tag, gpu.most_shared_bytes)
                ):
                    return chunks
    return None


def _product(schedule: Schedule, names: list[str], gpu: Gpu, precision: str) -> Layer | None:
    operands = Operands(Site(schedule.function, list(map(schedule.block, names))))
    if (form := operands.format(False, False)) is None:
        return None
    p, pack = Problem.of(operands), operands.is_right_constant
    is_thin = operands.geometry.rows in range(1, MOST_ROWS + 1)
    if is_thin and (pack or operands.is_right_deep):
        quads = -(-p.depth // (QUAD * form.terms))
        span = _power_of_two(max(_wanted_threads(gpu) / (p.batches * p.columns), WARP), 1, THREADS)
        span = min(span, _power_of_two(quads, 1, THREADS))
        sizes = {"threads": THREADS, "span": span, "shuffles": gpu.has_warps, "pack": pack}
        return Layer("gpu_thin_product", names, {"format": form.name, **sizes})
    quick = operands.format(True, precision == "fast") if gpu.has_tensor_cores else None
    tiling = best_tiling(p, gpu, (quick or form).name, quick is not None)
    return Layer("gpu_product", names, asdict(replace(tiling, pack=pack)))


def _team_along(block: Block, gpu: Gpu) -> dict[str, int]:
    """For results whose terms are neighbours."""
    assert block.reduction is not None
    axes = moving(block.reduction.axes)
    merged = mergeable_run(axes, [block.value, block.reduction.where], [])
    lanes = _lanes(arith.product(axis.extent for axis in axes[len(axes) - merged :]))
    vectors = arith.estimate(arith.product(axis.extent for axis in axes)) / lanes
    results = max(arith.estimate(block.buffer.size), 1)
    # Larger teams than a warp need barriers, which pay only if there are few results or many terms.
    wanted = max(_wanted_threads(gpu) / results / 4, vectors / _STEPS_AFTER_CUT, WARP)
    span = _power_of_two(min(wanted, vectors), 1, _MOST_THREADS)
    return {"threads": max(span, THREADS), "span": span, "lanes": lanes, "shuffles": gpu.has_warps}


def _rows(blocks: list[Block], depth: int, gpu: Gpu) -> Layer:
    team = _team_along(next(block for block in blocks if block.reduction), gpu)
    return Layer("gpu_rows", [block.name for block in blocks], {"depth": depth, **team})


def _terms(block: Block) -> Index:
    assert block.reduction is not None
    return arith.product(axis.extent for axis in block.reduction.axes)


def _reduction(schedule: Schedule, block: Block, names: list[str], gpu: Gpu) -> list[Layer]:
    layer = _plain_reduction(block, names, gpu)
    width = layer.parameters.get("span", 0) * layer.parameters["lanes"]
    is_idle = arith.estimate(block.buffer.size) * width < _wanted_threads(gpu)
    steps = arith.estimate(_terms(block)) // (width or 1)
    if not (width and is_idle and steps > _MOST_STEPS and names[0] == block.name):
        return [layer]
    partial = cut_reduction(schedule, block, min(steps // _STEPS_AFTER_CUT, 4 * gpu.processors))
    return [_plain_reduction(schedule.block(part[0]), part, gpu) for part in ([partial], names)]


def _plain_reduction(block: Block, names: list[str], gpu: Gpu) -> Layer:
    results, terms = max(arith.estimate(block.buffer.size), 1), _terms(block)
    if runs_along_lanes(block):
        return Layer("gpu_reduce", names, {**_team_along(block, gpu), "interleaved": False})
    is_window = isinstance(block.tag, Convolution | Pooling) and results >= 64 * gpu.processors
    if names[0] == block.name and arith.bounds(terms)[1] <= (
        MOST_FLOAT32_TERMS if is_window else _MOST_SHORT_TERMS
    ):
        _, row, column = tile_axes(block)
        lanes = _lanes(column.extent) if is_contiguous(block.value, column) else 1
        room = results // (lanes * _wanted_threads(gpu)) if is_window else 1
        rows = next((n for n in (4, 2) if n <= room and row.extent % n == 0), 1)
        return Layer("gpu_windows", names, {"threads": THREADS, "rows": rows, "lanes": lanes})
    span = _power_of_two(min(_wanted_threads(gpu) / results, arith.estimate(terms) / 4), 1, WARP)
    sizes = {"threads": _MOST_THREADS, "span": span, "lanes": 1, "shuffles": gpu.has_warps}
    return Layer("gpu_reduce", names, {**sizes, "interleaved": True})
