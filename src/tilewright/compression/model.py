"""Compresses a model in one call."""

import math
import numbers
import os
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tilewright import pipeline
from tilewright.compression.calibration import METHODS
from tilewright.compression.layers import is_layer
from tilewright.compression.measuring import Metric
from tilewright.compression.plans import Plan
from tilewright.compression.pruning import Pruning
from tilewright.compression.report import Report
from tilewright.compression.settings import SCHEMES, Quantizing
from tilewright.compression.stages import Compression
from tilewright.compression.tracking import Tracker
from tilewright.errors import Error
from tilewright.exporters.onnx import save_onnx
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call
from tilewright.importers.onnx.inputs import Pins
from tilewright.progress import Track, untracked
from tilewright.runtime.model import Model
from tilewright.runtime.program import Program
from tilewright.target import parse_target

MAX_ERROR, EPOCHS = 0.05, 10

File = str | os.PathLike[str]


class CompressedModel(Model):
    def __init__(self, program: Program, threads: int | None, report: Report, graph: Graph) -> None:
        super().__init__(program, threads)
        self.report, self._graph = report, graph

    def export_onnx(self, path: File) -> None:
        """Writes it for other engines, with QuantizeLinear and DequantizeLinear nodes."""
        save_onnx(self._graph, path)


def compress(
    model: Any,
    data: Any,
    *,
    quantize: str | None = "int8",
    prune: float = 0,
    latency: float | None = None,
    distill: bool | int = False,
    max_error: float | None = MAX_ERROR,
    metric: Metric | None = None,
    calibration: str = "mse",
    per_tensor: bool = False,
    plan: File | None = None,
    track: bool | str | Sequence[str] = False,
    track_folder: File | None = None,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Pins | None = None,
    precision: str = "float32",
    database: File | None = None,
    progress: Track = untracked,
) -> CompressedModel:
    """Prunes, distils and quantises a model, and compiles the result.

    Args:
        data: typical inputs: an iterable of arrays, tuples or dicts, or an .npz file's path.
        quantize: "int8", "int8-weights", "int4-weights" or None.
        prune: the share of channels to remove.
        latency: prunes as far as needed for a call to take this many seconds, in place of `prune`.
        distill: True or a number of epochs, to train the result against the original.
        max_error: layers return to a higher precision until it holds. None only reports.
        metric: `metric(expected, actual)` gives a sample's error, in place of the relative L2.
        calibration: how ranges are chosen: "mse", "minmax", "percentile" or "kl".
        per_tensor: gives each activation one fixed scale, which other engines run best.
        plan: a file of the decisions. It is used if it exists, and otherwise written.
        track: tensors to compare between stages: operators, patterns of names, or True for layers.
        track_folder: where to save those tensors.

    The other arguments are those of `tilewright.compile`.
    """
    start, machine = time.perf_counter(), parse_target(target, threads, precision)
    _check_choice("quantize", quantize, (*SCHEMES, None))
    _check_choice("calibration", calibration, tuple(METHODS))
    _check_number("prune", prune, 1, "a share from 0 up to 1")
    _check_number("latency", 0 if latency is None else latency, math.inf, "a number of seconds")
    _check_number(
        "max_error", 0 if max_error is None else max_error, math.inf, "0 or more, or None"
    )
    if not isinstance(distill, numbers.Integral) or distill < 0:
        raise Error(f"distill must be True, False or a number of epochs, not {distill!r}")
    if prune and latency is not None:
        raise Error("give prune or latency, not both")
    if not (quantize or prune or latency is not None):
        raise Error("there is nothing to do; give quantize, prune or latency")
    if metric is not None and not callable(metric):
        raise Error(f"metric must be a function of the expected and actual results, not {metric!r}")
    stored = Plan(None if plan is None else Path(plan).expanduser())
    limit = max_error if max_error is not None and metric is None else MAX_ERROR
    tracker = _tracker(track, track_folder, limit)
    graph, nesting = pipeline.read(model, (example_inputs, example_kwargs, dynamic_shapes), shapes)
    quantizing = (
        Quantizing(quantize, calibration, bool(per_tensor)).suiting(machine) if quantize else None
    )
    epochs = EPOCHS if distill is True else int(distill)
    with Compression(graph, machine, progress) as stages:
        stages.seconds["parse"] = time.perf_counter() - start
        stages.prepare(data)
        stages.baseline(metric, tracker)
        if is_pruned := prune or latency is not None:
            stages.prune(Pruning(float(prune), latency and float(latency)), stored, then=quantizing)
        if is_pruned and epochs:
            stages.distill(epochs, stored)
        if quantizing:
            stages.quantize(quantizing, stored)
        if epochs and not is_pruned:
            stages.distill(epochs, stored)
        stages.optimize(max_error)
        program = pipeline.with_nesting(stages.compile(machine, database).program, nesting)
        return CompressedModel(program, threads, stages.report(), stages.result)


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise Error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _check_number(name: str, value: Any, end: float, meaning: str) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) < end
    ):
        raise Error(f"{name} must be {meaning}, not {value!r}")


def _tracker(
    track: bool | str | Sequence[str], folder: File | None, limit: float
) -> Tracker | None:
    patterns = [track] if isinstance(track, str) else [] if isinstance(track, bool) else list(track)

    def is_chosen(call: Call) -> bool:
        names = call.op.name, str(call.source)
        is_match = any(x == y or fnmatchcase(x, y) for x in names for y in patterns)
        return is_match if patterns else is_layer(call)

    if not track and folder is None:
        return None
    return Tracker(is_chosen, limit, None if folder is None else Path(folder).expanduser())
