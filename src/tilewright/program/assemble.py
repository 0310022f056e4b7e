"""Writes a graph's steps, links their kernels, and describes the result."""

from dataclasses import replace

import numpy as np

from tilewright import arith, observing
from tilewright.codegen.llvm import runner
from tilewright.codegen.llvm.linker import Linker
from tilewright.codegen.llvm.objects import ObjectCompiler
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Node
from tilewright.graph.passes.half_operands import keep_operands_narrow
from tilewright.graph.passes.memory import largest
from tilewright.graph.passes.partition import input_symbols
from tilewright.program.device_code import DeviceSources
from tilewright.program.interface import interface_of
from tilewright.program.kernels import Chooser, KernelMaker
from tilewright.program.listing import Assembled
from tilewright.program.steps import StepWriter
from tilewright.program.table import Place, Table, encode
from tilewright.progress import Track
from tilewright.runtime.abi import Control, Frame
from tilewright.runtime.program import DeviceCode, Program
from tilewright.target import Target
from tilewright.target.cpu import plainest


def assemble(graph: Graph, target: Target, track: Track, choose: Chooser | None) -> Program:
    if not target.gpu:
        with ObjectCompiler(target.isa) as compiler:
            return _assemble(graph, target, compiler, None, track, choose)
    # Its host only computes sizes, which should not tie the model to one kind of processor.
    target = replace(target, isa=plainest(target.isa))
    assert target.gpu is not None
    with ObjectCompiler(target.isa) as compiler, DeviceSources(target.gpu) as sources:
        return _assemble(keep_operands_narrow(graph), target, compiler, sources, track, choose)


def _assemble(
    graph: Graph,
    target: Target,
    compiler: ObjectCompiler,
    sources: DeviceSources | None,
    track: Track,
    choose: Chooser | None,
) -> Program:
    isa, results, symbols = target.isa, list(graph.results.values()), input_symbols(graph)
    table = Table(len(graph.inputs) + len(results), symbols)
    inputs: dict[Node, Place] = {x: Place(k) for k, x in enumerate(graph.inputs, Frame.TENSORS)}
    outputs = {x: Place(k) for k, x in enumerate(results, Frame.TENSORS + len(inputs))}
    # The caller cannot allocate these beforehand, so it is told afterwards where they are.
    late = [x for x in results if not all(table.is_early(arith.leaves(size)) for size in x.shape)]
    maker = KernelMaker(target, sources or compiler, choose)
    writer = StepWriter(table, maker)
    given = inputs | {node: place for node, place in outputs.items() if node not in late}
    for node, place in zip(results, writer.write(graph, given, True, track), strict=True):
        if node in late:
            table.set(outputs[node].base, place)
        elif place != outputs[node]:
            table.control(Control.COPY, outputs[node], place, node.type.nbytes)
    output_sizes = [[table.size(size) for size in node.shape] for node in results]
    arena_bytes, scratch_bytes = map(
        table.size, (writer.arena_bytes, largest(list(writer.scratch_bytes)))
    )
    early = {test: text for test, text in graph.requirements.items() if table.is_early(test.leaves)}
    requirements = [(table.word_of(test), message) for test, message in early.items()]
    rows, first_step = table.finish(compiler, isa)
    runner_code = None if sources else compiler.submit(runner.write_runner(isa.machine))

    weights = writer.weights.filled(track)
    linker, runner_linker = Linker(isa.machine), Linker(isa.machine)
    distinct = list(dict.fromkeys(row.entry[0] for row in rows if isinstance(row.entry, tuple)))
    linked = sources.link([x for x in distinct if x in sources], track) if sources else None
    entries = dict(linked.entries) if linked else {}
    native = [code for code in distinct if code not in entries]
    for code in native if linked else track(native, "Generating code"):
        entries[code] = linker.add(compiler.result(code))
    runner_entries = runner_linker.add(compiler.result(runner_code)) if runner_code else {}
    gpu, has_native_code = target.gpu, bool(native or runner_code)
    device = (
        DeviceCode(gpu.kind, gpu.capability, linked.kernels, table.images)
        if gpu and linked
        else None
    )

    manifest = replace(
        interface_of(graph, writer.steps),
        machine=isa.machine if has_native_code else "",
        features=maker.features if has_native_code else [],
        device=device,
        output_sizes=output_sizes,
        late_outputs=[position for position, node in enumerate(results) if node in late],
        requirements=requirements,
        failures=table.failures,
        arena_bytes=arena_bytes,
        scratch_bytes=scratch_bytes,
        heaps=table.heaps,
        frame_words=table.frame_words,
        most_operands=max(len(row.operands) for row in rows) + 3,
        first_step=first_step,
        run_entry=runner_entries.get(runner.RUN, 0),
        work_entry=runner_entries.get(runner.WORK, 0),
    )
    words = np.array(encode(rows, entries), np.int64)
    program = Program(
        manifest,
        linker.image(),
        runner_linker.image(),
        words,
        weights,
        linked.files if linked else {},
        notes=writer.taker.notes,
    )
    observing.finished("generate and link", Assembled(program, writer.taker.functions, target))
    return program
