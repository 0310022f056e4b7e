"""The process that serves one connection. It holds that client's files, arrays and modules."""

import itertools
import os
import shutil
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.remote import wire
from tilewright.remote.process import PipeLink
from tilewright.runtime import ndarray, system
from tilewright.runtime.devices import Device
from tilewright.runtime.model import Model, load
from tilewright.runtime.ndarray import NDArray

_MOST_NAME_BYTES = 200


class _Folder:
    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path, self._most_bytes = path, most_bytes

    def path(self, name: object) -> Path:
        is_plain = isinstance(name, str) and name.isprintable() and name not in ("", ".", "..")
        if not is_plain or "/" in str(name) or len(str(name).encode()) > _MOST_NAME_BYTES:
            raise Error(f"{name!r} is not a plain file name")
        return self._path / str(name)

    def existing(self, name: object) -> Path:
        if not (path := self.path(name)).is_file():
            raise Error(f"{name!r} has not been uploaded")
        return path

    def need_room(self, name: str, nbytes: int) -> None:
        others = sum(x.stat().st_size for x in self._path.iterdir() if x != self.path(name))
        if not 0 <= nbytes <= self._most_bytes - others:
            limit = f"the server's limit of {self._most_bytes >> 20:,} MB for a connection"
            raise Error(f"{name} is {nbytes >> 20:,} MB, which would pass {limit}")

    def receive(self, link: wire.Link, name: str, nbytes: int) -> None:
        """It takes every frame, even if the disk is full. A loaded file is never written into."""
        partial, left = self._path / "\n", nbytes
        try:
            with partial.open("wb") as file:
                while left > 0:
                    left -= len(frame := link.receive())
                    if left < 0:
                        raise EOFError
                    file.write(frame)
            partial.replace(self.path(name))
        except OSError as error:
            while left > 0:
                left -= len(link.receive())
            raise Error(f"the server cannot write {name}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)


class _Session:
    """A client may call the methods whose names start with `do_`."""

    def __init__(self, link: wire.Link, folder: Path, most_bytes: int) -> None:
        self._link, self._folder, self._most_bytes = link, _Folder(folder, most_bytes), most_bytes
        self._objects: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._measurer: Any = None

    def serve(self) -> None:
        while True:
            try:
                name, args, released = wire.read_message(self._link, self._unpack, self._most_bytes)
            except wire.TooLarge as error:
                return self._reply(False, str(error))
            for number in released:
                self._objects.pop(number, None)
            try:
                self._reply(True, getattr(self, f"do_{name}")(*args))
            except EOFError:
                raise
            except Exception as error:  # It is the client's to see, whatever it is.
                self._reply(False, str(error) if isinstance(error, Error) else repr(error))

    def _reply(self, is_done: bool, result: Any) -> None:
        for frame in wire.frames_of([is_done, result], self._pack):
            self._link.send(frame)

    def _unpack(self, tag: str, content: Any) -> Any:
        if tag == "handle":
            return self._objects[content]
        return Device(*content) if tag == "device" else content

    def _pack(self, value: Any) -> tuple[str, Any]:
        if hasattr(value, "results"):
            return "times", value.results
        self._objects[number := next(self._numbers)] = value
        if isinstance(value, NDArray):
            return "array handle", [number, value.shape, value.dtype, astuple(value.device)]
        if isinstance(value, Model):
            return "model", [number, value.inputs, value.outputs]
        if not hasattr(value, "functions"):
            return "function", number
        about = {
            key: getattr(value, key)
            for key in ("name", "graph", "entry_name")
            if hasattr(value, key)
        }
        return "module", [number, list(value.functions()), about]

    def do_greet(self) -> int:
        return self._most_bytes

    def do_check_upload(self, name: str, nbytes: int) -> None:
        self._folder.need_room(name, nbytes)

    def do_upload(self, name: str, nbytes: int) -> None:
        self._folder.need_room(name, nbytes)
        self._folder.receive(self._link, name, nbytes)

    def do_download(self, name: str) -> bytes:
        return self._folder.existing(name).read_bytes()

    def do_remove(self, name: str) -> None:
        self._folder.existing(name).unlink()

    def do_load_module(self, name: str) -> Any:
        from tilewright.executor.kernels import load_module

        return load_module(self._folder.existing(name))

    def do_load(self, name: str, threads: int | None) -> Model:
        return load(self._folder.existing(name), threads)

    def do_require(self, device: Device) -> None:
        device.require()

    def do_empty(self, shape: list[int], dtype: str, device: Device) -> NDArray:
        return ndarray.empty(shape, dtype, device)

    def do_call(self, owner: Any, name: str, args: list[Any], named: dict[str, Any]) -> Any:
        """A module's function, or else a public method."""
        function: Callable[..., Any]
        if hasattr(owner, "functions") and name in owner.functions():
            function = owner[name]
        elif name.startswith("_") and name not in ("__call__", "__setitem__"):
            raise Error(f"{name} cannot be called")
        else:
            function = getattr(owner, name)
        return function(*args, **named)

    def do_target(self, text: str, threads: int | None, precision: str) -> Any:
        from tilewright.target import parse_target

        target = parse_target(text, threads, precision)
        return system.machine_name(), asdict(target) if target.runs_here else None

    def do_measure(self, method: str, setting: list[Any], files: list[str], args: list[Any]) -> Any:
        from tilewright.bench.measurer import Measurer

        if self._measurer is None or self._measurer.setting != setting:
            self._measurer = Measurer(setting)
        return self._measurer.run(method, [self._folder.existing(name) for name in files], args)


def _end_with_parent(folder: str) -> None:
    """Its input closes when the server dies, even in the middle of a kernel."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main(descriptor: str, most_bytes: str, folder: str) -> None:
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    try:
        _Session(PipeLink(int(descriptor)), Path(folder), int(most_bytes)).serve()
    except EOFError:
        pass
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
