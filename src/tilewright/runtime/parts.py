"""Runs a model whose parts are on different devices, or belong to different engines."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.runtime.context import Array
from tilewright.runtime.program import Program
from tilewright.runtime.runners import Runner, Tensor


class PartsRunner(Runner):
    """Each part copies the inputs that are not yet where it needs them."""

    def __init__(self, program: Program, runners: Sequence[Runner]) -> None:
        super().__init__(program)
        self._parts = list(zip(program.manifest.links, runners, strict=True))
        self._last_use = {
            x: k for k, link in enumerate(program.manifest.links) for x in link.inputs
        }

    def compute(self, inputs: Sequence[Tensor], out: Mapping[int, Tensor]) -> list[Tensor]:
        return self._run(inputs, out, lambda runner, args: None)

    def time_steps(self, inputs: Sequence[Any]) -> Array:
        times: list[Array] = []
        self._run(
            self.tensors(inputs), {}, lambda runner, args: times.append(runner.time_steps(args))
        )
        return np.concatenate(times)

    def _run(
        self,
        inputs: Sequence[Tensor],
        out: Mapping[int, Tensor],
        before: Callable[[Runner, list[Tensor]], None],
    ) -> list[Tensor]:
        sizes, results = self.sizes(inputs), self.manifest.results
        values: dict[int, Tensor] = dict(enumerate(inputs))
        for name in self.manifest.symbols:
            values[len(values)] = np.empty((sizes[name], 0), np.uint8)
        for number, (link, runner) in enumerate(self._parts):
            before(runner, args := [values[x] for x in link.inputs])
            # The caller's arrays may be inputs too, which only the last part can see to.
            is_last = number == len(self._parts) - 1
            given = {
                link.outputs.index(results[k]): x
                for k, x in out.items()
                if is_last and results[k] in link.outputs
            }
            values.update(zip(link.outputs, runner.compute(args, given), strict=True))
            for value in link.inputs:
                if self._last_use[value] == number and value not in results:
                    values.pop(value, None)
        return [values[x] for x in results]
