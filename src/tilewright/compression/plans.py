"""Plan files: what each tool decided for one model, to be used again."""

import hashlib
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tilewright.compression.layers import layers_of, weights_of
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.loop.evaluate import Array
from tilewright.runtime.files import replacing, write_arrays

FORMAT, VERSION = "tilewright compression plan", 1

_DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)

Content = TypeVar("Content")


def fingerprint(graph: Graph) -> dict[str, list[float]]:
    """Each layer's sizes and two means of its weights, which mere rounding leaves alone."""
    found = {}
    for name, layer in layers_of(graph).items():
        weights = weights_of(layer)
        means = (float(np.abs(x).mean(dtype=np.float64)) for x in (weights, weights[0, 0]))
        found[name] = [*weights.shape, *means]
    return found


class Plan:
    """A file with a section for each tool. With no path, nothing is read or written."""

    def __init__(self, path: Path | None) -> None:
        self.path, self._sections, self._is_changed = path, dict[str, Any](), False
        self._weights: dict[Path, Mapping[str, Array]] = {}
        if path is not None and not path.parent.is_dir():
            raise Error(f"{path}: the folder {path.parent} does not exist")
        if path is not None and path.exists():
            with self._explained():
                whole = json.loads(path.read_bytes())
                if not isinstance(whole, dict) or whole.get("format") != FORMAT:
                    raise Error("this is not a compression plan of Tilewright's")
                if whole["version"] != VERSION:
                    raise Error(f"plan version {whole['version']!r} needs a newer Tilewright")
                self._sections = dict(whole["tools"])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"{self.path}: {error}") from None
        except OSError as error:
            raise Error(f"{error.filename or self.path}: {error.strerror}") from None
        except _DAMAGE as error:
            raise Error(f"{self.path}: the plan is damaged ({error!r})") from None

    def read(
        self, tool: str, options: Mapping[str, Any], graph: Graph, parse: Callable[[Any], Content]
    ) -> Content | None:
        if tool not in self._sections:
            return None
        with self._explained():
            section, ours = self._sections[tool], fingerprint(graph)
            for name in [*ours, *section["model"]]:
                sides = ours.get(name), section["model"].get(name)
                if None in sides or not all(
                    math.isclose(x, y, rel_tol=1e-5)
                    for x, y in zip(*sides, strict=True)  # type: ignore[arg-type]
                ):
                    raise Error(f"the plan is for another model, in which {name} differs")
            if section["options"] != options:
                raise Error(
                    f"the plan to {tool} was made with {section['options']}, not {options};"
                    " delete it or name another"
                )
            return parse(section["plan"])

    def put(self, tool: str, options: Mapping[str, Any], graph: Graph, content: Any) -> None:
        if self.path and tool not in self._sections:
            self._sections[tool] = {
                "options": options,
                "model": fingerprint(graph),
                "plan": content,
            }
            self._is_changed = True

    def attach(self, weights: Mapping[str, Array]) -> str:
        """Gives the name of the file beside the plan in which they will be."""
        if self.path is None:
            return ""
        digest = hashlib.sha256()
        for array in weights.values():
            digest.update(array.tobytes())
        file = self.path.with_name(f"{self.path.stem}.{digest.hexdigest()[:12]}.npz")
        self._weights[file] = weights
        return file.name

    def attached(self, name: str) -> dict[str, Array]:
        assert self.path is not None
        with np.load(self.path.with_name(name), allow_pickle=False) as archive:
            return dict(archive.items())

    def save(self) -> list[Path]:
        """Gives the files that it made, and not those that it only added to."""
        if self.path is None or not self._is_changed:
            return []
        made = [path for path in (*self._weights, self.path) if not path.exists()]
        with self._explained():
            for file, weights in self._weights.items():
                write_arrays(file, weights)
            with replacing(self.path) as out:
                whole = {"format": FORMAT, "version": VERSION, "tools": self._sections}
                out.write(json.dumps(whole).encode())
        return made
