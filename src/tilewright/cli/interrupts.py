"""Makes Ctrl-C end a command even inside native code, where Python's handler cannot run."""

import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

_PATIENCE_SECONDS, _PAUSE_SECONDS, _STATUS = 1, 0.01, 128 + signal.SIGINT


def exit_if_unanswered() -> None:
    """Files are replaced whole, so ending at any moment loses none."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    answered, (heard, said) = threading.Event(), os.pipe()

    def answer(number: int, frame: FrameType | None) -> None:
        answered.set()
        raise KeyboardInterrupt

    def watch() -> None:
        while numbers := os.read(heard, 64):
            # A program that a command runs may have put in a handler of its own.
            if signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is answer:
                if not answered.wait(_PATIENCE_SECONDS):
                    os._exit(_STATUS)

    def repeat(lost: Any) -> None:
        """Python drops an exception that is raised in a finalizer."""
        if lost.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(lost)
            return
        answered.clear()
        threading.Timer(_PAUSE_SECONDS, os.kill, (os.getpid(), signal.SIGINT)).start()

    sys.unraisablehook = repeat
    os.set_blocking(said, False)
    signal.signal(signal.SIGINT, answer)
    signal.set_wakeup_fd(said, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=watch, name="interrupts", daemon=True).start()
