"""What a Dask worker does for the tuner. It measures in another process, which may crash."""

import functools
import hashlib
import importlib.metadata
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import Error
from tilewright.loop import transport
from tilewright.remote import client
from tilewright.runtime import saved
from tilewright.runtime.program import Program
from tilewright.target import Target
from tilewright.tuning.measuring import Harness
from tilewright.tuning.tasks import Task

# The address of a server on which this worker measures, and the file that vouches for it.
DEVICE, AUTHORITY = "TILEWRIGHT_MEASURE_ON", "TILEWRIGHT_TLS_AUTHORITY"
_MOST_UPLOADS, _MOST_UPLOADED_BYTES = 12, 1 << 30


class Parcel(NamedTuple):
    """A saved program."""

    data: bytes
    trace: str = ""
    sizes: Mapping[str, int] = {}


def parcel_of(program: Program) -> Parcel:
    with tempfile.TemporaryDirectory() as folder:
        saved.write(program, path := Path(folder, "model.tw"), durable=False)
        return Parcel(path.read_bytes())


@functools.lru_cache(maxsize=8)
def _harness(function: bytes, target: Target) -> tuple[Task, Harness]:
    task = Task(transport.loads(function), target)
    return task, Harness(task)


# The compiler is bound by the interpreter's lock anyway.
_building = threading.Lock()


def build(function: bytes, target: Target, decisions: Mapping[str, Any]) -> Parcel:
    with _building:
        task, harness = _harness(function, target)
        if (point := task.point(decisions)) is None:
            raise Error("the decisions are not in the worker's space")
        program, trace = harness.program(point)
    return parcel_of(program)._replace(trace=trace, sizes=harness.sizes(program))


class _Device:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._session: client.Session | None = None
        self._uploads: OrderedDict[str, int] = OrderedDict()

    def request(self, name: str, *args: Any, timeout: float | None = None) -> Any:
        try:
            return self._connected().request(name, *args, timeout=timeout)
        except client.Disconnected:
            self.close()
            raise

    def _connected(self) -> client.Session:
        if self._session is None:
            address, authority = os.environ.get(DEVICE), os.environ.get(AUTHORITY) or None
            self._session = (
                client.connect(address, tls_authority=authority)
                if address
                else client.local_session()
            )
        return self._session

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None
        self._uploads.clear()

    def upload(self, parcels: Sequence[Parcel]) -> list[str]:
        """Files are named by their contents, and the last few are kept."""
        names = [hashlib.sha256(parcel.data).hexdigest() for parcel in parcels]
        try:
            for name, parcel in zip(names, parcels, strict=True):
                if name not in self._uploads:
                    self._connected().upload(parcel.data, name)
                self._uploads[name] = len(parcel.data)
                self._uploads.move_to_end(name)
        except client.Disconnected:
            self.close()
            raise
        while (oldest := next(iter(self._uploads))) not in names and (
            len(self._uploads) > _MOST_UPLOADS or sum(self._uploads.values()) > _MOST_UPLOADED_BYTES
        ):
            self.request("remove", oldest)
            del self._uploads[oldest]
        return names


_device = _Device()


def release() -> str:
    return importlib.metadata.version("tilewright")


def describe(text: str, threads: int | None, precision: str) -> dict[str, Any]:
    """The worker's release, its device, and the target as that sees it, if it can run that."""
    about: dict[str, Any] = {"version": release(), "device": "", "target": None}
    try:
        with _device.lock:
            about["device"], about["target"] = _device.request("target", text, threads, precision)
    except Error as error:
        about["problem"] = str(error)
    return about


def measure(
    method: str, setting: list[Any], args: list[Any], timeout: float, *parcels: Parcel
) -> Any:
    with _device.lock:
        return _device.request(
            "measure", method, setting, _device.upload(parcels), args, timeout=timeout
        )


def race(
    setting: list[Any], timeout: float, default: Parcel, rival: Parcel, candidate: Parcel
) -> Any:
    return [
        candidate.trace,
        *measure("race", setting, [default.sizes], timeout, default, rival, candidate)[1:],
    ]


def finish() -> None:
    with _device.lock:
        _device.close()
