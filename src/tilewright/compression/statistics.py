"""What a tensor held over all the samples, in a fixed amount of memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tilewright.compression import measuring
from tilewright.compression.samples import Feed
from tilewright.errors import Error
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Node
from tilewright.loop.evaluate import Array
from tilewright.target import Target

BINS = 4096
_COUNTED_ELEMENTS, _EXAMPLES_EACH, _MOST_EXAMPLES = 1 << 16, 8, 128


class Statistics:
    """By channel, but for `counts`: those of sizes that are not 0, in even bins up to `reach`."""

    def __init__(self) -> None:
        self.least: Array = np.zeros(1, np.float32)
        self.most: Array = np.zeros(1, np.float32)
        self.counts, self.reach = np.zeros(BINS), 2.0**-60
        self._sums: Array = np.zeros((2, 1))
        self.examples: list[Array] = []  # a few whole rows
        self.samples = self._rows = 0

    def add(self, rows: Array) -> None:
        self.least = np.minimum(self.least, rows.min(0, initial=0))
        self.most = np.maximum(self.most, rows.max(0, initial=0))
        if not np.isfinite(peak := self.peaks.max()):
            raise Error("is not finite")
        self._sums = self._sums + np.stack([rows.sum(0), np.einsum("rc,rc->c", rows, rows)])
        self.samples, self._rows = self.samples + 1, self._rows + len(rows)
        if len(self.examples) < _MOST_EXAMPLES:
            self.examples += list(rows[:: len(rows) // _EXAMPLES_EACH | 1].copy())
        while self.reach <= peak:
            self.reach *= 2
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), (0, BINS // 2))
        # An odd step does not keep to one column of an image.
        step = rows.size // _COUNTED_ELEMENTS | 1
        sizes = np.abs(rows[::step]).ravel()
        bins = (sizes[sizes > 0] * (BINS / self.reach)).astype(np.intp)
        self.counts += np.bincount(bins, minlength=BINS) * step

    @property
    def peaks(self) -> Array:
        return np.maximum(self.most, -self.least)

    @property
    def means(self) -> Array:
        return np.asarray(self._sums[0] / max(self._rows, 1))

    @property
    def variances(self) -> Array:
        return np.asarray(np.maximum(self._sums[1] / max(self._rows, 1) - self.means**2, 0))


def gather(
    graph: Graph,
    tensors: Mapping[Node, int],
    feeds: Iterable[Feed],
    target: Target,
    watchers: Sequence[tuple[Node, Callable[[Array], None]]] = (),
) -> dict[Node, Statistics]:
    """`tensors` each have the axis of their channels. Watchers see one of them, channels last."""
    rows = {
        str(k): build.transpose(x, [*(other for other in range(x.rank) if other != axis), axis])
        for k, (x, axis) in enumerate(tensors.items())
    }
    found = {x: Statistics() for x in tensors}
    model = measuring.build(graph, target, rows)
    for feed in feeds:
        arrays = dict(zip(tensors, model.run(feed).values(), strict=True))
        for node, x in arrays.items():
            try:
                found[node].add(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))
            except Error as error:
                source = getattr(node, "source", "an input")
                raise Error(f"on the data, the result of {source} {error}") from None
        for node, watch in watchers:
            watch(arrays[node])
    return found
