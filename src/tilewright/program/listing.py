"""The generated code of kernels, as text."""

from dataclasses import dataclass

from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.kernel import write_source
from tilewright.codegen.gpu.nvrtc import compile_cuda
from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.loop.stmt import Function
from tilewright.runtime.program import Program
from tilewright.target import Target


def listing(function: Function, target: Target, is_assembly: bool) -> str:
    """Of a scheduled function: LLVM text, CUDA or OpenCL, or else assembly or PTX."""
    # A compile that the cache serves never loads LLVM.
    from tilewright.codegen.llvm.machine import assembly

    if gpu := target.gpu:
        text = DIALECTS[gpu.kind].prelude + write_source(function, gpu).text
        is_ptx = is_assembly and gpu.capability
        return compile_cuda(text, gpu.capability).ptx.decode().rstrip("\0") if is_ptx else text
    text = write_kernel(function, target.isa)[0]
    return assembly(text, target.isa.triple, target.isa.llvm_cpu) if is_assembly else text


@dataclass(frozen=True)
class Assembled:
    """A program, and the function behind each of its notes."""

    program: Program
    functions: list[Function]
    target: Target

    def __str__(self) -> str:
        return "\n\n".join(listing(x, self.target, False) for x in dict.fromkeys(self.functions))
