"""Writes a graph's steps, links their kernels, and describes the result."""

from collections import Counter

import numpy as np

from tilewright import arith
from tilewright.arith import Index
from tilewright.codegen.llvm import runner
from tilewright.codegen.llvm.linker import Linker
from tilewright.codegen.llvm.objects import ObjectCompiler
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Node
from tilewright.graph.passes.memory import largest
from tilewright.program.kernels import Chooser, KernelMaker
from tilewright.program.steps import StepWriter
from tilewright.program.table import Place, Table, encode
from tilewright.progress import Track
from tilewright.runtime.abi import Control, Frame
from tilewright.runtime.program import Manifest, Program, TensorSpec
from tilewright.target import Target


def assemble(
    graph: Graph, target: Target, compiler: ObjectCompiler, track: Track, choose: Chooser | None
) -> Program:
    isa, results = target.isa, list(graph.results.values())
    symbols = arith.symbols(leaf for x in graph.inputs for n in x.shape for leaf in arith.leaves(n))
    table = Table(len(graph.inputs) + len(results), symbols)
    inputs: dict[Node, Place] = {x: Place(k) for k, x in enumerate(graph.inputs, Frame.TENSORS)}
    outputs = {x: Place(k) for k, x in enumerate(results, Frame.TENSORS + len(inputs))}
    # The caller cannot allocate these beforehand, so it is told afterwards where they are.
    late = [x for x in results if not all(table.is_early(arith.leaves(size)) for size in x.shape)]
    maker = KernelMaker(target, compiler, choose)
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
    runner_code = compiler.submit(runner.write_runner(isa.machine))

    weights = writer.weights.filled(track)
    linker, runner_linker = Linker(isa.machine), Linker(isa.machine)
    distinct = list(dict.fromkeys(row.entry[0] for row in rows if isinstance(row.entry, tuple)))
    entries = {
        code: linker.add(compiler.result(code)) for code in track(distinct, "Generating code")
    }
    runner_entries = runner_linker.add(compiler.result(runner_code))

    counts = Counter(symbol.name for symbol in symbols)
    names: dict[Index, str] = {
        s: s.name + str(k) * (counts[s.name] > 1) for k, s in enumerate(symbols)
    }

    def spec(name: str, node: Node) -> TensorSpec:
        shape = [int(n) if isinstance(n, int) else names.get(n, str(n)) for n in node.shape]
        return TensorSpec(name, node.dtype, tuple(shape))

    manifest = Manifest(
        machine=isa.machine,
        features=maker.features,
        inputs=[spec(node.name, node) for node in graph.inputs],
        outputs=[spec(name, node) for name, node in graph.results.items()],
        symbols=list(names.values()),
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
        steps=writer.steps,
        run_entry=runner_entries[runner.RUN],
        work_entry=runner_entries[runner.WORK],
    )
    words = np.array(encode(rows, entries), np.int64)
    return Program(manifest, linker.image(), runner_linker.image(), words, weights)
