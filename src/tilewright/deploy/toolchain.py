"""The system's `cc`, or else Zig's, which also links for other architectures."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime import system

# Libraries from Zig run on this release of the C library, and on later ones.
_OLDEST_GLIBC = "2.28"


class NoLinker(Error):
    pass


@dataclass(frozen=True)
class Toolchain:
    cc: Sequence[str]
    ar: Sequence[str]

    def run(self, tool: Sequence[str], arguments: Sequence[str], folder: Path) -> None:
        # Zig would otherwise keep a copy of every model's weights.
        environment = {**os.environ, "ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
        try:
            done = subprocess.run(
                [*tool, *arguments],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise Error(f"cannot run {tool[0]}: {error.strerror}") from None
        if done.returncode:
            raise Error(
                f"{shlex.join(tool)} failed: {(done.stderr or done.stdout)[-2000:].strip()}"
            )


def zig(machine: str) -> Toolchain:
    command = [sys.executable, "-m", "ziglang"]
    return Toolchain(
        [*command, "cc", "-target", f"{machine}-linux-gnu.{_OLDEST_GLIBC}"], [*command, "ar"]
    )


def toolchain_for(machine: str, cc: str | None) -> Toolchain:
    """`cc` is a command that the user chose."""
    has_zig = importlib.util.find_spec("ziglang") is not None
    ar = ["ar"] if shutil.which("ar") or not has_zig else zig(machine).ar
    if cc:
        first, *rest = shlex.split(cc) or [cc]
        return Toolchain([os.path.abspath(first) if os.sep in first else first, *rest], ar)
    if machine == system.machine() and shutil.which("cc"):
        return Toolchain(["cc"], ar)
    if has_zig:
        return zig(machine)
    if shutil.which(cross := f"{machine}-linux-gnu-gcc"):
        return Toolchain([cross], ar)
    raise NoLinker(f'nothing here links for {machine}; install the extra "tilewright[zig]"')
