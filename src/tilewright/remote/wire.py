"""Messages between a client and its worker. Each is JSON, followed by raw bytes, in frames."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.dtypes import holds_numbers, numpy_dtype

VERSION = 1
SERVICE, METHOD = "tilewright.Remote", "Session"
FRAME_BYTES = 1 << 20
MOST_FRAME_BYTES = 4 * FRAME_BYTES


class Link(Protocol):
    """It carries frames in order. `receive` raises `EOFError` once the other side is gone."""

    def send(self, frame: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def close(self) -> None: ...


# Turns an object that JSON lacks into a tag and its content, and back.
Packer = Callable[[Any], tuple[str, Any]]
Unpacker = Callable[[str, Any], Any]


def frames_of(message: Any, pack: Packer) -> Iterator[bytes]:
    """It raises any error before it gives a frame. A small message is one frame."""
    blobs: list[Any] = []

    def encoded(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            return ["list", list(map(encoded, value))]
        if isinstance(value, dict):
            return ["dict", [[encoded(key), encoded(item)] for key, item in value.items()]]
        if isinstance(value, bytes | bytearray | memoryview):
            blobs.append(np.frombuffer(value, np.uint8))
            return ["bytes", len(blobs[-1])]
        if isinstance(value, np.integer):
            return int(value)
        if isinstance(value, np.ndarray | np.generic) and holds_numbers(value.dtype):
            native = np.asarray(value, value.dtype.newbyteorder("="), "C")
            blobs.append(native.reshape(-1).view(np.uint8))
            return ["array", [native.dtype.name, native.shape]]
        tag, content = pack(value)
        return [tag, encoded(content)]

    text = json.dumps(encoded(message)).encode() + b"\n"
    return _framed([np.frombuffer(text, np.uint8), *blobs])


def _framed(parts: Iterable[Any]) -> Iterator[bytes]:
    pending: list[Any] = []
    room = FRAME_BYTES
    for part in parts:
        left = part.data
        while len(left) >= room:
            yield b"".join([*pending, left[:room]])
            pending, left, room = [], left[room:], FRAME_BYTES
        pending.append(left)
        room -= len(left)
    if room < FRAME_BYTES:
        yield b"".join(pending)


class TooLarge(Error):
    pass


def read_message(link: Link, unpack: Unpacker, most_bytes: float = math.inf) -> Any:
    """After an error, the link is in the middle of a message and cannot be used again."""
    first = [link.receive()]
    while b"\n" not in first[-1]:
        if len(first) * FRAME_BYTES > min(most_bytes, 256 * FRAME_BYTES):
            raise TooLarge("a message is too long")
        first.append(link.receive())
    end = first[-1].index(b"\n")
    text, left = b"".join([*first[:-1], first[-1][:end]]), memoryview(first[-1])[end + 1 :]

    def filled(nbytes: int) -> Any:
        nonlocal left, most_bytes
        if (most_bytes := most_bytes - nbytes) < 0:
            raise TooLarge("the arrays of a call are over the server's limit on uploads")
        data, done = np.empty(nbytes, np.uint8), 0
        while done < nbytes:
            left = left or memoryview(link.receive())
            count = min(len(left), nbytes - done)
            data.data[done : done + count], left, done = left[:count], left[count:], done + count
        return data

    def decoded(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        tag, content = value
        if tag in ("list", "dict"):
            return (
                [*map(decoded, content)]
                if tag == "list"
                else {decoded(k): decoded(x) for k, x in content}
            )
        if tag == "bytes":
            return filled(content).tobytes()
        if tag == "array":
            if not holds_numbers(dtype := numpy_dtype(content[0])):
                raise Error(f"an array of {dtype} cannot be sent")
            return filled(math.prod(content[1]) * dtype.itemsize).view(dtype).reshape(content[1])
        return unpack(tag, decoded(content))

    return decoded(json.loads(text))
