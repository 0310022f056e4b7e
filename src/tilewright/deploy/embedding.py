"""The assembly text that puts a model's code and its saved file into a library."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewright.codegen.llvm.linker import STUB_BYTES
from tilewright.deploy.features import X86_HELPERS
from tilewright.runtime import saved, system
from tilewright.runtime.program import Image, Program

ARCHIVE = "model.tw"
_JUMPS = {"x86_64": "jmp {}@PLT", "aarch64": "b {}"}


def _code(label: str, image: Image, machine: str, folder: Path) -> Iterator[str]:
    """The system's linker supplies what the image imports, in place of its stubs."""
    (folder / label).write_bytes(image.code)
    yield from (".balign 4096", f"{label}:")
    done = 0
    for name, slot in sorted(image.imports.items(), key=lambda item: item[1]):
        start = slot + 8 - STUB_BYTES
        yield from [f'.incbin "{label}", {done}, {start - done}'] * (start > done)
        done = start + STUB_BYTES
        yield from (_JUMPS[machine].format(name), f".org {label} + {done}")
    yield from [f'.incbin "{label}", {done}'] * (len(image.code) > done)


def write_assembly(
    name: str, variants: Sequence[Program], weights: Sequence[int], folder: Path
) -> str:
    """`weights` are where each variant's are in the archive, which is in `folder` already."""
    machine, lines, parts = variants[0].manifest.machine, [".text"], []
    for helper, body in X86_HELPERS.items() if machine == "x86_64" else ():
        lines += [
            f".globl {name}__{helper}",
            f".hidden {name}__{helper}",
            f"{name}__{helper}:",
            *body,
        ]
    for number, program in enumerate(variants):
        lines += [".text", *_code(f"kernels{number}", program.kernels, machine, folder)]
        lines += _code(f"runner{number}", program.runner, machine, folder)
        (folder / f"steps{number}").write_bytes(program.steps.tobytes())
        lines += [".section .rodata", ".balign 8", f"steps{number}:", f'.incbin "steps{number}"']
        parts += [f"{x}{number}" for x in ("kernels", "runner", "steps")] + [
            f"archive + {weights[number]}"
        ]
    is_large = (folder / ARCHIVE).stat().st_size >= 4 * system.HUGE_PAGE
    lines += [f'.section {saved.SECTION}, "a"', f".balign {system.HUGE_PAGE if is_large else 4096}"]
    lines += ["archive:", f'.incbin "{ARCHIVE}"', '.section .data.rel.ro, "aw"', ".balign 8"]
    lines += [f".globl {name}__parts", f".hidden {name}__parts", f"{name}__parts:"]
    lines += [*(f".quad {part}" for part in parts), '.section .note.GNU-stack, "", %progbits']
    return "\n".join(lines) + "\n"
