"""Starts a worker: a fresh interpreter, with a folder of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tilewright.remote.tokens import VARIABLE
from tilewright.remote.wire import MOST_FRAME_BYTES


def python_running(module: str, *arguments: object) -> list[str]:
    """It finds this package where this process did, and nothing in the current folder."""
    start = "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    start += f"runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-P", "-c", start, str(Path(__file__).parents[2]), *map(str, arguments)]


class PipeLink:
    def __init__(self, descriptor: int) -> None:
        self._pipe = Connection(descriptor)

    def send(self, frame: bytes) -> None:
        try:
            self._pipe.send_bytes(frame)
        except OSError:
            raise EOFError from None

    def receive(self) -> bytes:
        try:
            return self._pipe.recv_bytes(MOST_FRAME_BYTES)
        except OSError:
            raise EOFError from None

    def close(self) -> None:
        """The pipe itself closes when no thread can be using it."""


class Worker(PipeLink):
    """It ends, and its folder goes, when this is closed or this process dies."""

    def __init__(self, most_bytes: int) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours.detach())
        self.folder, self._closing = tempfile.mkdtemp(prefix="tilewright-"), threading.Lock()
        environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
        with theirs:
            try:
                self._process = subprocess.Popen(
                    python_running(
                        "tilewright.remote.worker", theirs.fileno(), most_bytes, self.folder
                    ),
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    start_new_session=True,
                )
            except OSError:
                os.rmdir(self.folder)
                raise

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired, ValueError):
            code = self._process.wait(1)
            return (
                f"was killed by {signal.Signals(-code).name}"
                if code < 0
                else f"ended with status {code}"
            )
        return "stopped answering"

    def close(self) -> None:
        with self._closing:
            if self._process.stdin and not self._process.stdin.closed:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.communicate()
                shutil.rmtree(self.folder, ignore_errors=True)
