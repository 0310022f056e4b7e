"""Reads a user's data once, checks it, and keeps it on disk, so that memory does not grow."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import Error
from tilewright.graph.ir import Var
from tilewright.loop import primitives
from tilewright.loop.evaluate import Array
from tilewright.runtime.ndarray import as_array

Feed = dict[str, Array]

_HELD_OUT_EVERY, _MOST_HELD_OUT = 5, 200


class Spool:
    """A list of dicts of arrays, in a temporary file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._entries: list[list[tuple[str, int, tuple[int, ...], np.dtype[Any]]]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def append(self, arrays: Mapping[str, Array]) -> None:
        self._entries.append([])
        try:
            for name, x in arrays.items():
                self._entries[-1].append((name, self._file.seek(0, os.SEEK_END), x.shape, x.dtype))
                self._file.write(x.tobytes())
            self._file.flush()
        except OSError as error:
            raise Error(
                f"cannot keep samples in {tempfile.gettempdir()}: {error.strerror}"
            ) from None

    def __getitem__(self, number: int) -> Feed:
        arrays = {}
        for name, start, shape, dtype in self._entries[number]:
            arrays[name] = np.empty(shape, dtype)
            self._file.seek(start)
            self._file.readinto(arrays[name].reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return arrays

    def shapes(self, number: int) -> tuple[tuple[int, ...], ...]:
        return tuple(shape for _, _, shape, _ in self._entries[number])


class Samples(Spool):
    """A sample is the inputs of one call. Those `held_out` serve only to measure error."""

    def __init__(self, file: BinaryIO, data: Any, inputs: Sequence[Var]) -> None:
        super().__init__(file)
        for number, (item, is_whole_set) in enumerate(_items(data, inputs)):
            try:
                for feed in _fitted(_named(item, inputs), inputs, is_whole_set):
                    self.append(_checked(feed, inputs))
            except Error as error:
                raise Error(
                    f"{'the' if is_whole_set else f'item {number} of the'} data: {error}"
                ) from None
        if len(self) == 1:
            only, self._entries = self[0], []
            for feed in _fitted(only, inputs, True):
                self.append(feed)
        if not len(self):
            raise Error("the data is empty, or has too few rows for one batch of the model")
        every = max(min(_HELD_OUT_EVERY, len(self)), len(self) // _MOST_HELD_OUT, 2)
        self.held_out = list(range(every - 1, len(self), every))
        self.calibration = sorted({*range(len(self))} - {*self.held_out})


def _items(data: Any, inputs: Sequence[Var]) -> Iterator[tuple[Any, bool]]:
    """Each item, and whether it is all the data, stacked."""
    if isinstance(data, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            yield _mapped(Path(data).expanduser(), Path(folder), inputs), True
    elif isinstance(data, Mapping) or hasattr(data, "shape"):
        yield data, True
    elif isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        yield from ((item, False) for item in data)
    else:
        raise Error(f"data must be an iterable of inputs or an .npz file, not {data!r}")


def _mapped(path: Path, folder: Path, inputs: Sequence[Var]) -> Any:
    """NumPy can map only a plain .npy file, so an archive's members are copied out first."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = {}
        with loaded:
            for number, member in enumerate(loaded.zip.namelist()):
                with loaded.zip.open(member) as source, open(folder / f"{number}", "wb") as copy:
                    shutil.copyfileobj(source, copy)
                arrays[member.removesuffix(".npy")] = folder / f"{number}"
        wanted = [x.name for x in inputs]
        if set(wanted) <= arrays.keys():
            return {name: np.load(arrays[name], mmap_mode="r") for name in wanted}
        is_unnamed = all(name.startswith("arr_") for name in arrays)
        if not is_unnamed and (len(arrays), len(inputs)) != (1, 1):
            raise Error(f"{path} holds {list(arrays)}, but the model's inputs are {wanted}")
        return [np.load(file, mmap_mode="r") for file in arrays.values()]
    except OSError as error:
        raise Error(f"{path}: cannot read the file: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path} is not a whole .npy or .npz file of numbers") from None


def _named(item: Any, inputs: Sequence[Var]) -> Feed:
    """Whatever else an item holds, such as labels, is passed over."""
    names = [x.name for x in inputs]
    if not isinstance(item, Mapping):
        item = dict(zip(names, item if isinstance(item, tuple | list) else [item], strict=False))
    if missing := [name for name in names if name not in item]:
        raise Error(f"{missing[0]!r} is missing; the model's inputs are {names}")
    values = {name: getattr(item[name], "detach", lambda x=item[name]: x)() for name in names}
    return {name: as_array(value, f"input {name!r}") for name, value in values.items()}


def _fitted(feed: Feed, inputs: Sequence[Var], is_whole_set: bool) -> Iterator[Feed]:
    """Adds a missing batch axis, and cuts a stack of samples into calls."""
    extra = {feed[x.name].ndim - x.rank for x in inputs}
    if extra == {-1}:
        feed, extra = {name: x[None] for name, x in feed.items()}, {0}
    rows = {len(x) if x.ndim else 0 for x in feed.values()}
    batches = {x.shape[0] if x.rank else 0 for x in inputs}
    if extra == {1} and len(rows) == 1:
        yield from ({name: x[k] for name, x in feed.items()} for k in range(rows.pop()))
    elif extra == {0} and len(rows) == len(batches) == 1 and batches != {0}:
        (count,), (batch,) = rows, batches
        size = batch if isinstance(batch, int) else 1 if is_whole_set else max(count, 1)
        for start in range(0, count - size + 1, size):
            yield {name: x[start : start + size] for name, x in feed.items()}
    else:
        yield feed


def _checked(feed: Feed, inputs: Sequence[Var]) -> Feed:
    for var in inputs:
        x = feed[var.name]
        is_sized = all(
            n == m or not isinstance(m, int) for n, m in zip(x.shape, var.shape, strict=False)
        )
        is_float = primitives.is_float(var.dtype)
        if x.ndim != var.rank or not is_sized or primitives.is_float(x.dtype.name) != is_float:
            raise Error(
                f"input {var.name!r} is {x.dtype}{list(x.shape)}; the model takes {var.type}"
            )
        with np.errstate(over="ignore"):
            feed[var.name] = x.astype(var.dtype)
        if is_float and not np.isfinite(feed[var.name]).all():
            raise Error(f"input {var.name!r} has values that are not finite")
    return feed
