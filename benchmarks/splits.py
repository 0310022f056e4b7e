"""Shows how evenly a model's work would divide among more threads than this machine may have."""

import argparse

from models import HEADLINE, model_path

from tilewright import arith
from tilewright.codegen.llvm.objects import ObjectCompiler
from tilewright.graph.passes.chains import join_chains
from tilewright.graph.passes.fusion import fuse
from tilewright.graph.passes.joins import views_of
from tilewright.graph.passes.optimize import optimize
from tilewright.importers.onnx import import_onnx
from tilewright.program.kernels import KernelMaker
from tilewright.target import parse_target


def busy_share(name: str, threads: int) -> float:
    """The share of the threads' turns that hold a task, weighted by each kernel's multiplies."""
    graph, target = optimize(import_onnx(model_path(name), None)), parse_target("cpu", threads)
    views, work, turns = views_of(graph.calls()), 0, 0
    with ObjectCompiler(target.isa) as compiler:
        maker = KernelMaker(target, compiler)
        for group in join_chains(fuse(graph), graph.outputs.values()):
            if group.has_kernel:
                kernel = maker.kernel_for(group, views)
                tasks = [arith.estimate(stage.tasks) for stage in kernel.stages]
                work += kernel.multiply_adds
                turns += kernel.multiply_adds * max(-(-n // threads) * threads / n for n in tasks)
    return work / turns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HEADLINE))
    for name in parser.parse_args().names:
        print(f"{name:<18}", *(f"{n} threads {busy_share(name, n):4.0%}" for n in (16, 64)))
