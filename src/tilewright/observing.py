"""Lets a dump or a report see each stage of a compile."""

import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tilewright.errors import Error

DUMP = "TILEWRIGHT_DUMP"
# It takes a stage's name and its result, whose `str` is the IR.
Observer = Callable[[str, Any], None]
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


def finished(stage: str, result: Any) -> None:
    for observer in _observers.get():
        observer(stage, result)


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


class _Dump:
    def __init__(self, parent: Path) -> None:
        self._parent, self._folder = parent, ""
        self._numbers, self._since = itertools.count(), time.perf_counter()

    def __call__(self, stage: str, result: Any) -> None:
        seconds = time.perf_counter() - self._since
        name = f"{next(self._numbers):04}-" + re.sub(r"[^A-Za-z0-9]+", "_", stage)[:80]
        try:
            if not self._folder:
                self._parent.mkdir(parents=True, exist_ok=True)
                self._folder = tempfile.mkdtemp("", time.strftime("%Y%m%d-%H%M%S-"), self._parent)
            Path(self._folder, f"{name}.txt").write_text(f"{result}\n", "utf-8", "replace")
            with Path(self._folder, "times.txt").open("a") as times:
                print(f"{seconds * 1e3:10.1f} ms  {name}", file=times)
        except OSError as error:
            raise Error(f"{DUMP}: cannot write in {self._parent}: {error.strerror}") from None
        self._since = time.perf_counter()


@contextmanager
def dumped_if_asked() -> Iterator[None]:
    """Each outermost use gets a folder of its own."""
    parent = os.environ.get(DUMP)
    if not parent or any(isinstance(x, _Dump) for x in _observers.get()):
        yield
        return
    with observed_by(_Dump(Path(parent).expanduser())):
        yield
