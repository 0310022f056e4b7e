"""Decides how each layer is quantised, from what the data makes of its tensors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright import arith
from tilewright.compression import statistics
from tilewright.compression.calibration import choose_range
from tilewright.compression.grids import grid_of
from tilewright.compression.layers import (
    groups_of,
    is_layer,
    is_table,
    weights_of,
    with_weights_by_name,
)
from tilewright.compression.rounding import Moments
from tilewright.compression.samples import Feed
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, is_call
from tilewright.graph.layers import channel_axis
from tilewright.graph.passes.integer_products import suits_bytes
from tilewright.loop.evaluate import Array
from tilewright.ops.elementwise import add
from tilewright.ops.matmul import matmul
from tilewright.ops.window import conv
from tilewright.runtime.engines import engine_named
from tilewright.target import Target

FLOAT, STATIC, TOKENS = "float32", "int8", "int8-tokens"
WEIGHTS8, WEIGHTS4 = "int8-weights", "int4-weights"
SCHEMES = (STATIC, WEIGHTS8, WEIGHTS4)
# What the guard raises each precision to.
HIGHER = {STATIC: FLOAT, TOKENS: FLOAT, WEIGHTS8: FLOAT, WEIGHTS4: WEIGHTS8}

_TOKEN_ZEROS = (128, 48, 16)
_SMOOTHING, _EVENING, _MOST_GAIN = 0.5, 0.65, 100


@dataclass(frozen=True)
class Setting:
    """`gains` multiply each input channel before it is rounded. `means` correct the bias.

    `nudges` are how far each weight is from its nearest level.
    """

    precision: str
    input_range: tuple[float, float] | None = None
    output_range: tuple[float, float] | None = None
    gains: list[float] | None = None
    output_gains: list[float] | None = None
    means: list[float] | None = None
    token_zero: int = 128
    nudges: Array | None = None


Settings = dict[str, Setting]


@dataclass(frozen=True)
class Quantizing:
    scheme: str = STATIC
    calibration: str = "mse"
    per_tensor: bool = False
    symmetric: bool = False

    @property
    def in_plan(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value or name != "symmetric"}

    def suiting(self, target: Target) -> "Quantizing":
        """TensorRT takes only one scale for each tensor, and a range that is centred on zero."""
        is_strict = target.engine and engine_named(target.engine).takes_only_signed_bytes
        return replace(self, per_tensor=True, symmetric=True) if is_strict else self


def _precision(call: Call, options: Quantizing) -> str:
    if is_table(call):
        return WEIGHTS8
    if options.scheme != STATIC:
        return options.scheme
    # Depthwise layers are both faster and more exact on floats.
    if groups_of(call) > 1 and not suits_bytes(call) and not options.per_tensor:
        return WEIGHTS8
    return TOKENS if call.op is matmul and not options.per_tensor else STATIC


def shortcuts(graph: Graph) -> dict[Call, Node]:
    """Where two layers' results are added, the lighter layer's waits in memory."""
    uses, found = graph.use_counts(), {}

    def layer_of(x: Node) -> Call | None:
        while is_call(x, add) and uses[x] == 1 and isinstance(x.args[1], Constant):
            x = x.args[0]
        return x if isinstance(x, Call) and x.op is not add and uses[x] == 1 else None

    for call in graph.calls():
        sides = {layer_of(x): x for x in call.args} if call.op is add else {}
        layers = [x for x in sides if x and x.op is conv and x.shape == call.shape]
        if len(layers) == 2:
            lighter = min(layers[::-1], key=lambda x: arith.estimate(x.args[1].type.size))
            found[lighter] = sides[lighter]
    return found


def calibrate(
    graph: Graph,
    feeds: Iterable[Feed],
    target: Target,
    options: Quantizing,
    is_chosen: Callable[[Call], bool],
) -> Settings:
    calls = [x for x in graph.calls() if (is_layer(x) or is_table(x)) and is_chosen(x)]
    # A convolution has no kernel that keeps only its weights narrow.
    calls = [x for x in calls if x.op is not conv or options.scheme == STATIC]
    if not calls:
        raise Error(f"the model has no layer that {options.scheme} applies to")
    precisions = {call: _precision(call, options) for call in calls}
    waiting = shortcuts(graph)
    tensors = {x.args[0]: channel_axis(x) for x in calls if is_layer(x)}
    for call, precision in precisions.items():
        if precision == STATIC and (result := waiting.get(call)):
            tensors[result] = channel_axis(call)
    moments = {
        x: Moments(x) for x in calls if is_layer(x) and tensors[x.args[0]] == channel_axis(x)
    }
    watchers = [(layer.args[0], each.add) for layer, each in moments.items()]
    found = statistics.gather(graph, tensors, feeds, target, watchers) if tensors else {}
    ranges = {x: choose_range(each, options.calibration) for x, each in found.items()}
    if options.symmetric:
        ranges = {x: (-max(-low, high), max(-low, high)) for x, (low, high) in ranges.items()}
    evened = {x: _evening(found[x], ranges[x]) for x in found if not options.per_tensor}
    settings = {}
    for call, precision in precisions.items():
        name, data = str(call.source), call.args[0]
        if call not in moments:
            settings[name] = Setting(WEIGHTS8)
            continue
        result, is_static = waiting.get(call), precision == STATIC
        gains = _smoothing(found[data], call) if precision == TOKENS else None
        gains = evened.get(data) if is_static else gains
        settings[name] = Setting(
            precision,
            input_range=ranges[data] if is_static else None,
            output_range=ranges[result] if is_static and result else None,
            gains=gains,
            output_gains=evened.get(result) if is_static and result else None,
            token_zero=_token_zero(found[data], gains) if precision == TOKENS else 128,
            means=found[data].means.tolist(),
            nudges=grid_of(call, precision == WEIGHTS4, gains).nudges(
                call, moments.pop(call), gains
            ),
        )
    return settings


def parse_settings(content: Any, nudges: Mapping[str, Array], graph: Graph) -> Settings:
    """From a plan, which a user may have edited."""
    calls, settings = with_weights_by_name(graph), {}
    for name, fields in content.items():
        ranges = {k: tuple(map(float, x)) for k, x in fields.items() if x and k.endswith("_range")}
        own, call = Setting(**fields | ranges, nudges=nudges.get(name)), calls[name]
        is_sound = own.precision in (FLOAT, WEIGHTS8) or (
            is_layer(call) and own.precision in HIGHER
        )
        is_sound &= own.precision not in (TOKENS, WEIGHTS4) or call.op is matmul
        is_sound &= (own.precision, None) not in ((STATIC, own.input_range), (TOKENS, own.gains))
        is_sound &= all(-1e30 < low <= 0 <= high < 1e30 for low, high in ranges.values())
        is_sound &= own.token_zero in range(1, 129)
        is_sound &= own.nudges is None or own.nudges.shape == call.args[1].shape
        is_sound &= own.gains is None or own.precision in (STATIC, TOKENS)
        for values, x in (
            (own.gains, call.args[0]),
            (own.means, call.args[0]),
            (own.output_gains, call),
        ):
            if values is not None:
                is_sound &= len(values) == x.shape[channel_axis(call)]
                is_sound &= bool(np.isfinite(values).all()) and (
                    values is own.means or min(values) > 0
                )
        if not is_sound or not (is_layer(call) or is_table(call)):
            raise Error(f"the setting of {name} does not fit it")
        settings[name] = own
    return settings


def _evening(found: statistics.Statistics, limits: tuple[float, float]) -> list[float]:
    """Stretches quiet channels part of the way to the whole range, which leaves them some room."""
    low, high = limits
    shares = np.maximum(found.least / (low or -1), found.most / (high or 1)).astype(np.float64)
    # A few samples say little about which channels are quiet.
    power = _EVENING * found.samples / (found.samples + 4)
    floor = max(float(np.median(shares)) / 2, 1 / _MOST_GAIN)
    return list((1 / np.minimum(np.maximum(shares, floor) ** power, max(shares.max(), 1))).tolist())


def _token_zero(found: statistics.Statistics, gains: list[float] | None) -> int:
    """Rows that are mostly positive, as after GELU, get finer steps from a low zero point."""
    rows = np.reshape(found.examples, (len(found.examples), len(found.peaks))) * np.array(gains)
    least, most = rows.min(1, initial=0), rows.max(1, initial=0)
    return min(
        _TOKEN_ZEROS, key=lambda x: np.square(np.maximum(most / (255 - x), least / -x)).sum()
    )


def _smoothing(found: statistics.Statistics, layer: Call) -> list[float]:
    """Moves part of the outlying channels' size from the data to the weights."""
    data, weights = found.peaks, np.abs(weights_of(layer)).max((0, 1, 3))
    data, weights = (np.maximum(x / (x.mean() or 1), 1 / _MOST_GAIN) for x in (data, weights))
    # A channel that happened to be quiet must not be able to drown the others later.
    data = np.maximum(data, np.median(data) / 2)
    return list((weights ** (1 - _SMOOTHING) / data**_SMOOTHING).tolist())
