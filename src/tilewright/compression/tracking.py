"""Keeps chosen tensors from each stage, and compares them with those of earlier stages."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tilewright.bench.timing import pooled_error
from tilewright.compression import measuring
from tilewright.compression.layers import by_name
from tilewright.compression.samples import Feed
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call
from tilewright.loop.evaluate import Array
from tilewright.runtime.files import write_arrays
from tilewright.target import Target


@dataclass(frozen=True)
class Comparison:
    """Each tensor's relative L2 error, in the model's order, and the first that is too large."""

    stage: str
    against: str
    errors: dict[str, float]
    first_divergence: str | None


class Tracker:
    """The first stage that it is shown must be the original. Files go into `folder`, if any."""

    def __init__(
        self, is_chosen: Callable[[Call], bool], limit: float, folder: Path | None
    ) -> None:
        self._is_chosen, self._limit, self._folder = is_chosen, limit, folder
        self._names: list[str] = []
        self._stages: dict[str, Feed] = {}
        self.comparisons: list[Comparison] = []
        self.files: list[Path] = []

    def record(self, stage: str, graph: Graph, feed: Feed, target: Target) -> None:
        calls = by_name(graph)
        self._names = self._names or [name for name, x in calls.items() if self._is_chosen(x)]
        if not self._names:
            raise Error(f"nothing matches what is to be tracked; names are like {[*calls][:3]}")
        model = measuring.build(graph, target, {x: calls[x] for x in self._names if x in calls})
        tensors = model.run(feed)
        for against, earlier in reversed(self._stages.items()):
            errors = {k: pooled_error([({k: earlier[k]}, tensors)]) for k in tensors}
            first = next((name for name, error in errors.items() if error > self._limit), None)
            self.comparisons.append(Comparison(stage, against, errors, first))
        self._stages[stage] = tensors
        if self._folder:
            with suppress(OSError):  # Writing then names the cause.
                self._folder.mkdir(parents=True, exist_ok=True)
            self.files.append(self._folder / f"{stage}.npz")
            write_arrays(self.files[-1], tensors)

    def drop_channels(self, kept: Mapping[str, tuple[int, Array]]) -> None:
        """From the tensors so far, after pruning. Each name has an axis and what stays on it."""
        for tensors in self._stages.values():
            for name in tensors.keys() & kept.keys():
                tensors[name] = tensors[name].compress(kept[name][1], kept[name][0])
