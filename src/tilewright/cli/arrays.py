"""Reads a model's inputs from .npy and .npz files, and writes its outputs to them."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.context import Array
from tilewright.runtime.files import write_arrays
from tilewright.runtime.model import Model


def split(argument: str) -> tuple[str | None, Path]:
    """The input's name, if `argument` is NAME=FILE, and the file."""
    name, has_name, file = argument.partition("=")
    if has_name and not Path(argument).exists():
        return name, Path(file).expanduser()
    return None, Path(argument)


def read(arguments: Sequence[str], model: Model) -> dict[str, Array]:
    """Arrays without a name go, in order, to the inputs that are left."""
    found: list[tuple[str | None, Array]] = []
    for name, path in map(split, arguments):
        arrays = _load(path)
        if name is not None and len(arrays) != 1:
            raise Error(
                f"{path} holds {len(arrays)} arrays, so it cannot be the one input {name!r}"
            )
        found += [(name or key, array) for key, array in arrays]
    names = [spec.name for spec in model.inputs]
    left = iter([name for name in names if name not in dict(found)])
    feed: dict[str, Array] = {}
    for name, array in found:
        # NumPy names an archive's unnamed arrays arr_0, arr_1 and so on.
        if name is None or (name not in names and name.startswith("arr_")):
            name = next(left, None)
        if name is None:
            raise Error(f"{len(found)} arrays are given, but the model's inputs are {names}")
        if name in feed:
            raise Error(f"input {name!r} is given twice")
        feed[name] = array
    return feed


def _load(path: Path) -> list[tuple[str | None, Array]]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [(None, loaded)]
        with loaded:
            return list(loaded.items())
    except OSError as error:
        raise Error(f"{path}: cannot read the file: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path} is not a whole .npy or .npz file of numbers") from None


def check_ending(path: Path) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise Error(f"{path}: the output file must end in .npy or .npz")


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    is_single = path.suffix.lower() == ".npy"
    if is_single and len(arrays) != 1:
        raise Error(f"the model has the outputs {list(arrays)}; write them to an .npz file")
    write_arrays(path, arrays)
