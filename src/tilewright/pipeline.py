"""The whole compile, from a model to a runnable program."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx

from tilewright import importers, observing
from tilewright.database import Database
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Function
from tilewright.graph.module import IRModule, as_module
from tilewright.graph.passes.expand import expand
from tilewright.graph.passes.infer_types import infer_types
from tilewright.graph.passes.optimize import optimize
from tilewright.importers.onnx import import_onnx
from tilewright.importers.onnx.inputs import Pins
from tilewright.offloading import build_in_parts
from tilewright.program.assemble import assemble
from tilewright.program.kernels import Chooser
from tilewright.program.records import StoredRecords, model_key
from tilewright.progress import Track, untracked
from tilewright.runtime.model import Model
from tilewright.runtime.nesting import Nesting
from tilewright.runtime.program import Program
from tilewright.target import Target, parse_variants

_OBJECTS_PER_COLLECTION = 50_000


@observing.dumped_if_asked()
def compile(
    model: Any,
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | Sequence[str] = "cpu",
    threads: int | None = None,
    shapes: Pins | None = None,
    precision: str = "float32",
    database: str | os.PathLike[str] | None = None,
    progress: Track = untracked,
) -> Model:
    """Compiles an ONNX or PyTorch model to native code.

    Args:
        model: the path of an ONNX or .pt2 file, an `onnx.ModelProto`, a `torch.nn.Module`, a
            `torch.export.ExportedProgram`, or a graph whose weights are constants.
        example_inputs: the positional arguments with which a torch module is traced.
        example_kwargs: its keyword arguments.
        dynamic_shapes: which of their sizes may vary, as `torch.export.export` takes them.
        target: "cpu" for this machine, an instruction set ("avx512", "avx2", "sse4", "neon"),
            "cuda", "opencl", "tensorrt", or a string such as "llvm -mcpu=haswell". With a list of
            CPUs, the model holds code for each, and uses the best that a machine can run.
        threads: how many threads a call uses. By default, the cores that this process may use.
        shapes: pins symbolic sizes, by name (`{"batch": 1}`) or by input (`{"x": (1, 3, 8, 8)}`).
        precision: "float32", or "fast" to let products round their operands to about 11 bits.
        database: a file that `tilewright.tune` wrote, whose schedules are used.
        progress: shows progress. It has the signature of `rich.progress.track`.
    """
    machines = parse_variants(target, threads, precision)
    graph, nesting = read(model, (example_inputs, example_kwargs, dynamic_shapes), shapes)
    observing.finished("read", graph)
    first, *others = (
        with_nesting(build_tuned(graph, x, database, progress), nesting) for x in machines
    )
    return Model(replace(first, variants=tuple(others)), threads)


def build_tuned(
    graph: Graph, target: Target, database: str | os.PathLike[str] | None, track: Track = untracked
) -> Program:
    """From a graph as it was read."""
    if database is None:
        return build_source(graph, target, track)
    with Database(database, must_exist=True) as opened:
        records = StoredRecords(opened, model_key(graph), target)
        program = build_source(graph, target, track, records)
        records.report()
    return program


def read(model: Any, examples: Sequence[Any], shapes: Pins | None) -> tuple[Graph, Nesting | None]:
    """`examples` are the inputs, keyword inputs and dynamic shapes of a torch module."""
    if importers.is_from_torch(model):
        from tilewright.importers.pytorch.model import import_torch

        inputs, keywords, dynamic_shapes = examples
        return import_torch(model, inputs, keywords, dynamic_shapes, shapes)
    if isinstance(model, IRModule | Function):
        if shapes or any(option is not None for option in examples):
            raise Error("a graph has its own types, so it takes no examples or shapes")
        return expand(infer_types(as_module(model))), None
    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise Error(
            f"cannot compile a {type(model).__name__}; give an ONNX file's path or ModelProto,"
            " a torch module or ExportedProgram, a .pt2 file's path, or an IRModule"
        )
    if any(option is not None for option in examples):
        raise Error("examples and dynamic_shapes are for torch modules; ONNX takes `shapes`")
    return import_onnx(model, shapes), None


def with_nesting(program: Program, nesting: Nesting | None) -> Program:
    return replace(program, manifest=replace(program.manifest, nesting=nesting))


@observing.dumped_if_asked()
def build_source(
    graph: Graph,
    target: Target,
    track: Track = untracked,
    choose: Chooser | None = None,
    places: Mapping[Call, Target] | None = None,
) -> Program:
    """From a graph as it was read. `places` has the calls that are for other targets."""

    def build_part(part: Graph, place: Target) -> Program:
        return build(optimize(part), place, track, choose if place.gpu == target.gpu else None)

    if target.engine or places:
        return build_in_parts(graph, target, places or {}, build_part)
    return build_part(graph, target)


def build(
    graph: Graph, target: Target, track: Track = untracked, choose: Chooser | None = None
) -> Program:
    """From an optimised graph, with our own kernels on one device."""
    with _rare_collections():
        return assemble(graph, target, track, choose)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Kernels are many small objects that live on, which take a fifth of the time to scan."""
    youngest, *older = gc.get_threshold()
    if not 0 < youngest < _OBJECTS_PER_COLLECTION:
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION, *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)
