"""Times one schedule of a kernel beside a rival, and checks its answer."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.bench.timing import relative_error
from tilewright.bench.tolerance import FAST_TOLERANCE
from tilewright.loop import primitives
from tilewright.runtime import system
from tilewright.runtime.context import Array
from tilewright.runtime.model import Model
from tilewright.runtime.program import Program, TensorSpec

_TOLERANCE = 2e-5
# The fewest pairs of runs and the seconds to spend: on every candidate, and on one that looks good.
_GLANCE, _SECOND_LOOK = (3, 0.015), (9, 0.06)
PROMISING = 0.98
# A schedule that takes this many times as long as its rival runs only once.
_HOPELESS = 3


@dataclass(frozen=True)
class Result:
    """`ratio` is the time over the rival's."""

    trace: str | None = None
    seconds: float | None = None
    ratio: float | None = None
    failure: str | None = None


class Built:
    """One schedule of a task, on arrays that it shares with the others."""

    trace: str | None = None

    def run(self) -> None:
        raise NotImplementedError

    def seconds(self) -> float:
        raise NotImplementedError


class Track:
    """Where kernels run."""

    def __init__(self, threads: int, precision: str) -> None:
        self.threads, self.tolerance = (
            threads,
            FAST_TOLERANCE if precision == "fast" else _TOLERANCE,
        )

    def ready(self, model: Model, tensors: list[Array]) -> Built:
        raise NotImplementedError


def made_up(count: int, dtype: str, rng: np.random.Generator) -> Array:
    """Integers are 0 or 1, which suits indices and masks alike."""
    uniform = rng.random(count, np.float32)
    return np.asarray(uniform - 0.45 if primitives.is_float(dtype) else uniform < 0.9, dtype)


class Race:
    """The arrays on which one task's programs run. Their tensors are flat."""

    def __init__(self, track: Track, default: Program, sizes: Mapping[str, int]) -> None:
        def empty(spec: TensorSpec) -> Array:
            (count,) = (sizes[n] if isinstance(n, str) else n for n in spec.shape)
            return system.allocate(count * primitives.itemsize(spec.dtype)).view(spec.dtype)

        self._track, rng = track, np.random.default_rng(1)
        self._inputs, self._outputs = (
            [*map(empty, x)] for x in (default.manifest.inputs, default.manifest.outputs)
        )
        for array in self._inputs:
            array[:] = made_up(array.size, array.dtype.name, rng)
        self.default = self.ready(default)
        self.expected = self.answer(self.default)

    def ready(self, program: Program) -> Built:
        return self._track.ready(Model(program, self._track.threads), self._inputs + self._outputs)

    def answer(self, built: Built) -> list[Array]:
        for array in self._outputs:
            array.view(np.uint8)[:] = 0
        built.run()
        return [array.copy() for array in self._outputs]

    def measure(self, built: Built, rival: Built) -> Result:
        seconds, ratio = _race(built, rival, *_GLANCE)
        if ratio < 1:
            # Only fresh timings count, or luck would pick the winners.
            seconds, ratio = _race(built, rival, *_SECOND_LOOK)
        if (
            ratio < 1
            and not (error := relative_error(self.answer(built), self.expected))
            <= self._track.tolerance
        ):
            return Result(built.trace, failure=f"its result is off by {error:.1e}")
        return Result(built.trace, float(seconds), float(ratio))


def _race(built: Built, rival: Built, pairs: int, seconds: float) -> tuple[float, float]:
    times: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(times) < pairs or time.perf_counter() < deadline:
        order = 1 if len(times) % 2 else -1
        times.append([x.seconds() for x in [built, rival][::order]][::order])
        if len(times) == 1 and times[0][0] > _HOPELESS * times[0][1]:
            break
    ours, usual = np.quantile(times, 0.25, axis=0)
    # A gain must show both between neighbouring runs, and when the machine is at its quietest.
    return ours, max(ours / usual, statistics.median(first / second for first, second in times))
