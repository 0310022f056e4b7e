"""Builds a model in parts: on several devices, or with another engine running what it can."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tilewright.errors import Error
from tilewright.exporters.onnx import onnx_bytes
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call
from tilewright.graph.passes import partition as cutting
from tilewright.graph.passes.outputs import with_own_outputs
from tilewright.graph.passes.signed_bytes import with_signed_bytes
from tilewright.ops.operator import Kind
from tilewright.program.interface import interface_of
from tilewright.runtime.engines import engine_named
from tilewright.runtime.engines.engine import Engine
from tilewright.runtime.program import ONNX_FILE, Program, StepInfo
from tilewright.target import Target

# Compiles a graph as it was read, with our own kernels.
Build = Callable[[Graph, Target], Program]


def build_in_parts(
    graph: Graph, target: Target, places: Mapping[Call, Target], build: Build
) -> Program:
    """Calls that `places` lacks go to `target`."""
    own = replace(target, engine="")
    if target.engine:
        engine = engine_named(target.engine)
        if not engine.takes_symbolic_sizes and (symbols := cutting.input_symbols(graph)):
            raise Error(f"{target.engine} needs fixed sizes; pin {symbols} with `shapes`")
        if engine.takes_only_signed_bytes and not places:
            graph = with_signed_bytes(graph)
        graph = with_own_outputs(graph)
        kept = {call: place for call, place in places.items() if place != target}
        places = dict.fromkeys(_offered(graph, engine, set(kept)), target) | kept
    parts, results = cutting.partition(graph, lambda call: places.get(call, own), own)
    programs = [(_for_engine if x.place.engine else build)(x.graph, x.place) for x in parts]
    steps = [step for program in programs for step in program.manifest.steps]
    late = {
        part.link.outputs[position]
        for part, program in zip(parts, programs, strict=True)
        for position in program.manifest.late_outputs
    }
    manifest = replace(
        interface_of(graph, steps),
        late_outputs=[position for position, value in enumerate(results) if value in late],
        links=[part.link for part in parts],
        results=results,
    )
    return Program(manifest, parts=tuple(programs))


def _offered(graph: Graph, engine: type[Engine], kept: set[Call]) -> list[Call]:
    """The calls that the engine says it can run, in runs that are worth a trip."""
    calls, kept = cutting.placed_calls(graph), kept | set(cutting.late_calls(graph))
    placed = set(calls)

    def takes(some: Sequence[Call]) -> bool:
        used = {arg for call in some for arg in call.args}
        part = cutting.subgraph(some, [call for call in some if call not in used], placed)[0]
        try:
            model = onnx_bytes(cutting.with_sizes(part, graph))
        except Error:
            return False
        return engine.refusal(model) is None

    def taken(some: Sequence[Call]) -> list[Call]:
        """By halves, since most calls pass."""
        if not some or takes(some):
            return list(some)
        return taken(some[: len(some) // 2]) + taken(some[len(some) // 2 :]) if some[1:] else []

    found = set(taken([call for call in calls if call not in kept]))
    runs = [run for is_offered, run in cutting.runs(calls, found.__contains__) if is_offered]
    if len(found) == len(calls):
        return calls
    heavy = (run for run in runs if any(call.kind == Kind.ANCHOR for call in run))
    # What it takes in one model it may refuse at the edge of another, such as bytes as an input.
    return [call for run in heavy if takes(run) for call in run]


def _for_engine(graph: Graph, target: Target) -> Program:
    model, capability = onnx_bytes(graph), target.gpu.capability if target.gpu else 0
    options = {"name": target.engine, "precision": target.precision, "capability": capability}
    layers = list(dict.fromkeys(call.source for call in graph.calls() if call.source))
    manifest = replace(interface_of(graph, [StepInfo(target.engine, layers, 0)]), engine=options)
    return Program(
        manifest, files={ONNX_FILE: model} | engine_named(target.engine).build(model, options)
    )
