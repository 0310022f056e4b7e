"""Rounds each weight so as to make up for the errors of those before it, as GPTQ does.

Inputs are correlated, so an error in one weight can mostly be cancelled by its neighbours. With
the inputs' second moments factored as L L', the squared error of a row of weights is that of its
errors times L, in which each step has only one new term.
"""

import numpy as np

from tilewright import arith
from tilewright.compression.layers import weights_of
from tilewright.graph.ir import Call
from tilewright.loop.evaluate import Array

# Only inputs in one chunk make up for each other, which bounds the memory and the time.
_MOST_CHUNK, _STEPS_TOGETHER = 768, 32
_MOST_ROWS_OF_A_SAMPLE, _ROWS_TOGETHER = 256, 256
_DAMPING, _DOUBT = 0.01, 0.1


class Moments:
    """The mean products of the inputs under a layer's window, as (chunk, input, input)."""

    def __init__(self, layer: Call) -> None:
        self._window, self._rng = layer.attrs.get("window", ()), np.random.default_rng(0)
        self._groups, _, inputs, taps = weights_of(layer).shape
        self._depth = inputs * taps
        self._chunks = -(-self._depth // _MOST_CHUNK)
        self._size = -(-self._depth // self._chunks)
        self._sums = np.zeros((self._groups * self._chunks, self._size, self._size), np.float32)
        self._waiting: list[Array] = []
        self._rows = 0

    def add(self, data: Array) -> None:
        """Its channels are last."""
        if data.size and all(isinstance(s.before + s.after, int) for s in self._window):
            self._waiting.append(self._windows(data))
        if sum(map(len, self._waiting)) >= _ROWS_TOGETHER:
            self._flush()

    def _windows(self, data: Array) -> Array:
        """Some of them, as (row, channel, *taps)."""
        slides = self._window
        if not slides:
            data = data.reshape(-1, data.shape[-1])
        counts = [
            len(data),
            *(arith.estimate(s.positions(n)) for s, n in zip(slides, data.shape[1:], strict=False)),
        ]
        total = int(np.prod(counts))
        chosen = self._rng.choice(total, min(total, _MOST_ROWS_OF_A_SAMPLE), replace=False)
        item, *position = (
            x.reshape(-1, *[1] * len(slides)) for x in np.unravel_index(chosen, counts)
        )
        taps = np.indices([slide.taps for slide in slides], sparse=True)
        sources = [s.source(*pair) for s, *pair in zip(slides, position, taps, strict=True)]
        inside = [x.clip(0, n - 1) for x, n in zip(sources, data.shape[1:], strict=False)]
        windows: Array = data[(item, *inside)]
        for source, clipped in zip(sources, inside, strict=True):
            windows *= (source == clipped)[..., None]
        return np.moveaxis(windows, -1, 1)

    def _in_chunks(self, rows: Array) -> Array:
        """From (group, row, depth) to (chunk, depth, row)."""
        rows = np.pad(rows, [(0, 0), (0, 0), (0, self._chunks * self._size - self._depth)])
        return np.ascontiguousarray(rows.transpose(0, 2, 1)).reshape(
            len(self._sums), self._size, -1
        )

    def _flush(self) -> None:
        if self._waiting:
            rows = np.concatenate(self._waiting).reshape(-1, self._groups, self._depth)
            chunks = self._in_chunks(rows.transpose(1, 0, 2))
            self._sums += chunks @ chunks.transpose(0, 2, 1)
            self._waiting, self._rows = [], self._rows + len(rows)

    def round(
        self, weights: Array, steps: Array, lowest: Array, highest: Array, gains: Array
    ) -> Array:
        """The multiples of `steps` to use, shaped as `weights_of`. `gains` have one output."""
        self._flush()
        shape = weights.shape
        exact, step, low, high, gain = (
            self._in_chunks(x.reshape(*x.shape[:2], -1).astype(np.float32))
            for x in (*np.broadcast_arrays(weights, steps, lowest, highest), gains)
        )
        moments = self._sums.astype(np.float64) * gain * gain.transpose(0, 2, 1)
        sizes = np.einsum("cii->ci", moments)
        # Few rows show correlations that are not there.
        doubt = _DOUBT * self._size / max(self._rows, 1)
        sizes += sizes * doubt + (_DAMPING + doubt / 10) * sizes.mean(1, keepdims=True) + 1e-30
        # The largest inputs go first, while there are still others to make up for them.
        order, chunk = np.argsort(sizes, 1), np.arange(len(sizes))[:, None]
        lower = np.linalg.cholesky(moments[chunk[..., None], order[..., None], order[:, None]])
        shares = (
            (lower / np.einsum("cii->ci", lower)[:, None])
            .transpose(0, 2, 1)
            .astype(np.float32, "C")
        )
        exact, step, low, high = (
            x[chunk, order] for x in (exact, np.maximum(step, 1e-30), low, high)
        )
        errors, levels = np.zeros_like(exact), np.empty_like(exact)
        for end in range(self._size, 0, -_STEPS_TOGETHER):
            start = max(end - _STEPS_TOGETHER, 0)
            wanted = exact[:, start:end] + shares[:, start:end, end:] @ errors[:, end:]
            for k in reversed(range(start, end)):
                owed = (shares[:, k, None, k:end] @ errors[:, k:end])[:, 0]
                level = np.rint((wanted[:, k - start] + owed) / step[:, k]).clip(
                    low[:, k], high[:, k]
                )
                errors[:, k], levels[chunk[:, 0], order[:, k]] = (
                    exact[:, k] - level * step[:, k],
                    level,
                )
        levels = levels.reshape(self._groups, -1, shape[1])[:, : self._depth]
        return levels.transpose(0, 2, 1).reshape(shape)
