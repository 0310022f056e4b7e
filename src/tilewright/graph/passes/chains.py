"""The last stage of fusion: groups that are better as one kernel, though each has its own sums.

A large tensor between two light layers can stay in cache if they take turns line by line. The
passes of a norm that a model spells out can share each row.
"""

from collections import defaultdict
from collections.abc import Iterable

from tilewright import arith
from tilewright.graph.ir import Call, Constant, Node
from tilewright.graph.passes.fusion import MOST_CALLS, Group
from tilewright.ops import reduction, window
from tilewright.ops.elementwise import POINTWISE
from tilewright.ops.matmul import matmul
from tilewright.ops.operator import Kind

_LEAST_HANDED_BYTES, _MOST_WEIGHT_BYTES = 1 << 19, 1 << 19
_MOST_STEM_CHANNELS = 4
_CHAINED_TYPES = ("float32", "int32", "uint8")
_POOLS = (window.max_pool, window.sum_pool, window.average_pool)


def join_chains(groups: list[Group], outputs: Iterable[Node]) -> list[Group]:
    """Goes backwards, so that each group meets its users as they will finally be."""
    users: dict[Node, list[int]] = defaultdict(list, {node: [-1] for node in outputs})
    for number, group in enumerate(groups):
        for argument in group.arguments:
            users[argument].append(number)
    joined, home = dict(enumerate(groups)), {-1: -1}
    for number, group in reversed(list(enumerate(groups))):
        home[number] = number
        sinks = {home[user] for user in users[group.output]}
        if len(sinks) != 1 or group.sealed or (at := sinks.pop()) not in joined:
            continue
        sink = joined[at]
        is_small = len(group.calls) + len(sink.calls) <= MOST_CALLS
        if is_small and (_shares_rows(group, sink) or _shares_lines(group, sink)):
            joined[at], home[number] = Group((*joined.pop(number).calls, *sink.calls)), at
    return list(joined.values())


def _shares_rows(group: Group, sink: Group) -> bool:
    shape = sink.output.shape
    if len(shape) < 2 or shape[-1] == 1:
        return False
    calls = (*group.calls, *sink.calls)
    sums = [call for call in calls if call.op in (reduction.reduce, reduction.mean)]
    return (
        bool(sums)
        and all(x.attrs["axes"] == (len(shape) - 1,) and x.args[0].shape == shape for x in sums)
        and all(call in sums or call.op in POINTWISE for call in calls)
        and all(call.shape[:-1] == shape[:-1] for call in calls)
    )


def _layers(group: Group) -> list[Call] | None:
    """Its heavy calls, if a chain can hold them all."""
    layers = [call for call in group.calls if call.kind >= Kind.REDUCTION]
    for call in layers:
        has_weights = call.op in (window.conv, matmul) and isinstance(call.args[1], Constant)
        is_flat = call.args[1].rank == 2 if call.op is matmul else call.rank == 4
        if (
            not (has_weights or call.op in _POOLS)
            or not is_flat
            or call.dtype not in _CHAINED_TYPES
        ):
            return None
    return layers


def _has_window(layer: Call) -> bool:
    return layer.op is not matmul and not window.is_pointwise(layer.attrs["window"])


def _is_light_window(layer: Call) -> bool:
    """Such a layer reads its input in place, and has little arithmetic to hide that behind."""
    return layer.op in _POOLS or layer.attrs["groups"] > 1


def _is_heavy_window(layer: Call) -> bool:
    """Its own arithmetic dwarfs what a chain could save, unless it is a stem."""
    is_dense = _has_window(layer) and not _is_light_window(layer)
    return is_dense and arith.estimate(layer.args[0].shape[-1]) > _MOST_STEM_CHANNELS


def _shares_lines(group: Group, sink: Group) -> bool:
    # Products of bytes are four times as quick, so a smaller tensor holds them up as much.
    has_bytes = any(x.dtype == "int32" for x in (*group.calls, *sink.calls) if x.op is window.conv)
    if arith.estimate(group.output.type.nbytes) * (4 if has_bytes else 1) < _LEAST_HANDED_BYTES:
        return False
    own, later = _layers(group), _layers(sink)
    if not own or not later or sum(group.output in call.args for call in sink.calls) != 1:
        return False
    windows = [layer for layer in later if _has_window(layer)]
    weights = sum(arith.estimate(x.type.nbytes) for y in own + later for x in y.args[1:])
    handed, *sides = (arith.estimate(x.type.size) for x in (group.output, own[0].args[0], later[0]))
    return (
        later[0].args[0] is group.output
        and len(windows) <= 1
        and all(map(_is_light_window, windows))
        and not any(map(_is_heavy_window, own))
        and weights <= _MOST_WEIGHT_BYTES
        and handed >= min(sides)  # a bottleneck is the cheapest place to end a chain
    )
