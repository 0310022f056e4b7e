"""A connection to a worker, on which requests take turns."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Self

from tilewright.errors import Error
from tilewright.remote import stand_ins, tokens, wire
from tilewright.remote.channel import GrpcLink
from tilewright.remote.process import Worker
from tilewright.remote.server import MOST_UPLOAD_MEGABYTES, PORT
from tilewright.runtime import devices

_SECONDS_TO_CONNECT = 30


class Disconnected(Error):
    """The worker is gone, and all that it held."""


class Session:
    """Its files, arrays and modules last until it is closed. Use it in a `with`, or let it go."""

    def __init__(self, link: GrpcLink | Worker, name: str) -> None:
        self._link, self.name, self._turn = link, name, threading.Lock()
        self._failure: str | None = None
        self.released: deque[int] = deque()
        self._close_link = weakref.finalize(self, _close, link, os.getpid())
        self._most_bytes = self.request("greet", timeout=_SECONDS_TO_CONNECT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self, reason: str = "the connection has been closed") -> None:
        self._failure = self._failure or reason
        self._close_link()

    def request(
        self, name: str, *args: Any, following: Iterable[bytes] = (), timeout: float | None = None
    ) -> Any:
        """`following` are frames for the request itself to read."""
        with self._turn:
            if self._failure:
                raise Disconnected(f"{self.name}: {self._failure}")
            released = [self.released.popleft() for _ in range(len(self.released))]
            frames = wire.frames_of([name, args, released], lambda x: stand_ins.pack(self, x))
            alarm = timeout and threading.Timer(
                timeout, self.close, [f"it took over {timeout:g} s"]
            )
            try:
                if alarm:
                    alarm.start()
                is_done, result = self._exchange(chain(frames, following))
            except EOFError:
                own = "the worker " * isinstance(self._link, Worker)
                self.close(self._failure or own + self._link.cause_of_death())
                raise Disconnected(f"{self.name}: {self._failure}") from None
            except BaseException:
                self.close("a call was interrupted, which ended the connection")
                raise
            finally:
                if alarm:
                    alarm.cancel()
        if not is_done:
            raise Error(f"{self.name}: {result}")
        return result

    def _exchange(self, frames: Iterable[bytes]) -> Any:
        try:
            for frame in frames:
                self._link.send(frame)
        except EOFError:
            pass  # The worker may have said why before it left.
        return wire.read_message(self._link, lambda *parts: stand_ins.unpack(self, *parts))

    def upload(
        self, data: str | os.PathLike[str] | bytes | bytearray, target: str | None = None
    ) -> None:
        """Sends a file, by default under its own name, or else bytes, which need a name."""
        if isinstance(data, bytes | bytearray):
            starts = range(0, len(data), wire.FRAME_BYTES)
            return self._upload(
                target, len(data), (bytes(data[k : k + wire.FRAME_BYTES]) for k in starts)
            )
        try:
            file = Path(data).expanduser().open("rb")
        except OSError as error:
            raise Error(f"{data}: cannot read the file: {error.strerror}") from None
        with file:
            nbytes = os.fstat(file.fileno()).st_size
            return self._upload(
                Path(data).name if target is None else target, nbytes, _frames(file, nbytes)
            )

    def _upload(self, name: str | None, nbytes: int, frames: Iterable[bytes]) -> None:
        self.request("check_upload", name, nbytes)
        self.request("upload", name, nbytes, following=frames)

    def download(self, path: str) -> bytes:
        return self.request("download", path)  # type: ignore[no-any-return]

    def remove(self, path: str) -> None:
        self.request("remove", path)

    def load(self, name: str, threads: int | None = None) -> stand_ins.RemoteModel:
        """Opens an uploaded model, as `tilewright.load` does."""
        return self.request("load", name, threads)  # type: ignore[no-any-return]

    def load_module(self, path: str) -> stand_ins.RemoteModule:
        """Opens an uploaded file that `export_library` wrote."""
        return self.request("load_module", path)  # type: ignore[no-any-return]

    def device(self, dev_type: Any, dev_id: int = 0) -> stand_ins.RemoteDevice:
        local = devices.device(dev_type, dev_id)
        return stand_ins.RemoteDevice(local.device_type, local.device_id, self)

    def cpu(self, dev_id: int = 0) -> stand_ins.RemoteDevice:
        return self.device("cpu", dev_id)

    def cuda(self, dev_id: int = 0) -> stand_ins.RemoteDevice:
        return self.device("cuda", dev_id)

    def cl(self, dev_id: int = 0) -> stand_ins.RemoteDevice:
        return self.device("opencl", dev_id)


def _close(link: wire.Link, owner: int) -> None:
    if os.getpid() == owner:
        link.close()


def _frames(file: BinaryIO, nbytes: int) -> Iterator[bytes]:
    while nbytes:
        if not (frame := file.read(min(nbytes, wire.FRAME_BYTES))):
            raise Error(f"{file.name} shrank while it was being sent")
        nbytes -= len(frame)
        yield frame


def connect(
    url: str,
    port: int | None = None,
    key: str = "",
    *,
    token: str | None = None,
    tls_authority: str | os.PathLike[str] | None = None,
) -> Session:
    """Connects to `tilewright serve`.

    Args:
        url: a host, with ":PORT" after it unless `port` is given.
        key: a name for TVM's tracker, which has no effect.
        token: by default the one that a server on this machine left, or else TILEWRIGHT_TOKEN.
        tls_authority: a PEM file that vouches for the server, if the public authorities do not.
    """
    host, _, number = url.rpartition(":")
    if port is not None or not host or (":" in host and not host.endswith("]")):
        host, number = url, str(PORT if port is None else port)
    if not (number.isdecimal() and 0 < int(number) < 1 << 16 and host) or "/" in host:
        raise Error(f"{url!r} with the port {number} is not an address such as 127.0.0.1:{PORT}")
    return Session(
        GrpcLink(host, int(number), token, tls_authority), tokens.address_of(host, int(number))
    )


def local_session() -> Session:
    """A worker on this machine, with no server between."""
    return Session(Worker(MOST_UPLOAD_MEGABYTES << 20), "the local worker")
