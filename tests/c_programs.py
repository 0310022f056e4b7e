"""Builds and runs C programs, such as the manual's, with exported libraries."""

import re
import shutil
import subprocess
from pathlib import Path

from tilewright.deploy.toolchain import toolchain_for
from tilewright.runtime import system

MANUAL = Path(__file__).parent.parent / "docs" / "deployment.md"
EXAMPLE = re.search(r"```c\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
HAS_CC, HAS_VALGRIND = (bool(shutil.which(name)) for name in ("cc", "valgrind"))
VALGRIND = "valgrind -q --error-exitcode=9 --leak-check=full --errors-for-leak-kinds=all".split()
VALGRIND.append("--fair-sched=yes")


def build(*libraries, source=EXAMPLE, machine=None):
    folder = libraries[0].parent
    (folder / "main.c").write_text(source)
    tools = toolchain_for(machine or system.machine(), None)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-lm", "-lpthread"]
    tools.run(tools.cc, ["main.c", *map(str, libraries), *flags, "-o", "main"], folder)
    return folder / "main"


def run(program, feed=None, sizes=(), runs=1, under=()):
    data = b"".join(x.tobytes() for x in (feed or {}).values())
    command = [*under, program, *map(str, [runs, *sizes])]
    return subprocess.run(command, input=data, capture_output=True, timeout=280)


def answer(*args, **options):
    done = run(*args, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def bytes_of(model, feed):
    return b"".join(x.tobytes() for x in model.run(feed).values())
