"""MSC's work folder. It lists what the pipeline writes, so that nothing else is ever deleted."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime.files import replacing

_LIST = ".written.json"


class MSCDirectory:
    """Without `keep_history`, what earlier runs wrote there is deleted."""

    def __init__(self, path: str | os.PathLike[str] | None = None, keep_history: bool = True):
        self.path = os.path.abspath(os.path.expanduser(path or "msc_workspace"))
        if not keep_history:
            self.destory()
        self.create()

    def __fspath__(self) -> str:
        return self.path

    def relpath(self, name: str | os.PathLike[str]) -> str:
        return os.path.join(self.path, name)

    def listdir(self) -> list[str]:
        return sorted(set(os.listdir(self.path)) - {_LIST})

    def create(self) -> None:
        if not os.path.isdir(self.path):
            try:
                os.makedirs(self.path)
            except OSError as error:
                raise Error(f"{self.path}: cannot make the folder: {error.strerror}") from None
            self.note([Path(self.path)])

    def written(self) -> list[Path]:
        """Only those inside the folder, and the folder itself if the pipeline made it."""
        try:
            paths = [
                Path(self.relpath(x)) for x in json.loads(Path(self.relpath(_LIST)).read_bytes())
            ]
        except (OSError, TypeError, ValueError):
            return []
        return [path for path in paths if self._holds(path)]

    def _holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(Path(self.path).resolve())

    def note(self, paths: Iterable[Path]) -> None:
        names = {os.path.relpath(x, self.path) for x in (*self.written(), *paths) if self._holds(x)}
        with replacing(Path(self.relpath(_LIST))) as file:
            file.write(json.dumps(sorted(names)).encode())

    def claim(self, name: str) -> Path:
        """A path to write to, which is not a file of the user's."""
        path = Path(self.relpath(name))
        if path.exists() and path not in self.written():
            raise Error(f"{path} was not written by the pipeline, which would now replace it")
        self.note([path])
        return path

    def destory(self) -> None:
        """Spelt as in TVM."""
        paths = self.written()
        with suppress(OSError):
            os.unlink(self.relpath(_LIST))
        for path in sorted(paths, reverse=True):
            # A folder stays if the user has put something in it.
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
