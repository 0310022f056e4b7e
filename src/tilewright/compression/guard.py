"""Returns the most sensitive layers to a higher precision, until the error is small enough."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.bench.timing import pooled_error
from tilewright.compression import measuring
from tilewright.compression.grids import widened
from tilewright.compression.layers import against_weights, array_of, with_weights_by_name
from tilewright.compression.quantizing import Quantizer, by_tokens, input_site
from tilewright.compression.settings import FLOAT, HIGHER, TOKENS, Setting, Settings
from tilewright.errors import Error
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, Var
from tilewright.graph.layers import weight_axes
from tilewright.loop.evaluate import Array
from tilewright.ops import elementwise as ew
from tilewright.ops.indexing import take
from tilewright.ops.operator import TensorType
from tilewright.target import Target

_PROBED_SAMPLES = 3


def hold(
    graph: Graph,
    settings: Settings,
    error_of: Callable[[Settings], float],
    limit: float,
    judge: measuring.Judge,
    target: Target,
) -> Settings:
    """Errors add in squares, so each round raises about as many layers as should be needed."""
    first = error = error_of(settings)
    if error <= limit:
        return settings
    floor = error_of({}) if settings else first
    if floor > limit:
        both = f" with no layer quantised, and {first:.3g} with all" if settings else ""
        raise Error(
            f"after pruning the error is {floor:.3g}{both}, over max_error={limit:g};"
            " prune less, distil, or allow more"
        )
    squares, least = sensitivities(graph, settings, judge, target), 1
    while error > limit:
        ranked = sorted(squares, key=lambda name: -squares[name])
        shares = np.cumsum([squares[name] for name in ranked]) / (sum(squares.values()) or 1)
        wanted = 1 - (limit**2 - floor**2) / (error**2 - floor**2) if error < np.inf else 0
        count = max(int(np.searchsorted(shares, wanted)) + 1, least)
        if len(ranked) > 1:
            count = min(count, len(ranked) - 1)
        settings = dict(settings)
        for name in ranked[:count]:
            higher = HIGHER[settings[name].precision]
            settings[name] = Setting(
                higher, means=None if higher == FLOAT else settings[name].means
            )
            # Four more bits.
            squares[name] /= 256
        squares = {name: x for name, x in squares.items() if settings[name].precision != FLOAT}
        if not squares:
            raise Error(
                f"no quantised layer keeps the error within max_error={limit:g}: it is {first:.3g}"
                f" with all of them, and {error:.3g} with only the least sensitive"
            )
        error, least = error_of(settings), least * 2
    return settings


def sensitivities(
    graph: Graph, settings: Settings, judge: measuring.Judge, target: Target
) -> dict[str, float]:
    """The squared error that each layer causes alone.

    One model serves for all of them: its weights are inputs, and so is a switch for each layer.
    """
    active = {name: x for name, x in settings.items() if x.precision != FLOAT}
    calls, quantizer = with_weights_by_name(graph), Quantizer(graph)
    usual: dict[str, Array] = {}
    inputs: list[Var] = []

    def variable(name: str, value: Array) -> Var:
        usual[name] = np.array(value, order="C")
        inputs.append(Var(name, TensorType(value.shape, value.dtype.name)))
        return inputs[-1]

    def rule(call: Call, args: list[Node]) -> Node:
        setting = active.get(name := str(call.source))
        if setting is None or call is not calls[name]:
            return build.recall(call, args)
        at, order = int(call.op is not take), _stored_order(call)
        stored = variable(f"weights of {name}", array_of(call.args[at]).transpose(order))
        args[at] = build.transpose(stored, np.argsort(order).tolist())
        switch = variable(f"switch of {name}", np.array(False))
        if at and (rounded := _rounded_data(call, args[0], setting)):
            args[0] = build.call(ew.where, switch, rounded, args[0])
        result = build.recall(call, args)
        if correction := quantizer.weights(call, setting)[1]:
            result = build.call(ew.add, result, build.call(ew.where, switch, correction, 0))
        return result

    switched = graph.rebuild(rule)
    model = measuring.build(replace(switched, inputs=(*graph.inputs, *inputs)), target)
    feeds = [judge.samples[k] | usual for k in judge.samples.calibration[:_PROBED_SAMPLES]]
    expected, found = list(map(model.run, feeds)), {}
    for name, setting in active.items():
        call = calls[name]
        weights = array_of(widened(quantizer.weights(call, setting)[0]))
        if setting.gains:
            weights = weights * against_weights(np.array(setting.gains), call)
        own = {f"weights of {name}": np.array(weights.transpose(_stored_order(call)), order="C")}
        own[f"switch of {name}"] = np.array(True)
        actual = (model.run(feed | own) for feed in feeds)
        found[name] = min(pooled_error(zip(expected, actual, strict=True)), 1e3) ** 2
    return found


def _stored_order(call: Call) -> list[int]:
    """That in which kernels read weights, so that no call has to transpose them."""
    if call.op is take:
        return [0, 1]
    axes = weight_axes(call)
    return [*(k for k in range(call.args[1].rank) if k not in axes), *axes[::-1]]


def _rounded_data(layer: Call, data: Node, setting: Setting) -> Node | None:
    if setting.precision == TOKENS:
        return build.call(ew.divide, by_tokens(data, setting), Constant(setting.gains, "float32"))
    site = input_site(layer, setting)
    return site.values(site.levels(data)) if site else None
