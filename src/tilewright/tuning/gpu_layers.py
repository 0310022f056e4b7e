"""What may be decided about each kind of layer on a GPU."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from tilewright.kernels.gpu import tiling
from tilewright.kernels.gpu.attention import Chunks
from tilewright.kernels.gpu.cycles import RATES, Problem, Shapes, cycles
from tilewright.kernels.gpu.default import ELEMENTWISE
from tilewright.kernels.gpu.operands import Operands
from tilewright.kernels.gpu.product import Tiling
from tilewright.kernels.gpu.windows import tile_axes
from tilewright.kernels.layers import Layer
from tilewright.ops.attention import Attention
from tilewright.schedule.template import Site
from tilewright.target import Target
from tilewright.tuning.spaces import Candidate, Decisions, Space

_THREADS, _SPANS, _LANES = [32, 64, 128, 256], [1, 2, 4, 8, 16, 32, 64, 128, 256], [1, 2, 4, 8]
_TEAMS: dict[str, list[Any]] = {"threads": _THREADS, "span": _SPANS}
_KNOBS: dict[str, dict[str, list[Any]]] = {
    ELEMENTWISE: {"threads": _THREADS, "lanes": _LANES},
    "gpu_windows": {"threads": _THREADS, "rows": [1, 2, 4, 7, 8], "lanes": [1, 2, 4]},
    "gpu_reduce": _TEAMS | {"lanes": _LANES, "interleaved": [False, True]},
    "gpu_rows": _TEAMS | {"lanes": _LANES},
    "gpu_thin_product": _TEAMS,
    "gpu_attention": {"queries": [8, 16, 32], "keys": [16, 32, 64]},
}
# Of a processor, where nothing else holds it up.
_TERMS_PER_CYCLE = 8


class GpuSpace(Space):
    """The space of a layer whose parameters are simply its knobs."""

    def __init__(self, layer: Layer, site: Site, target: Target) -> None:
        super().__init__(layer, site, target)
        assert target.gpu is not None
        self.gpu, self.knobs = target.gpu, dict(_KNOBS.get(layer.template, {}))
        if self.anchor.buffer.scope == "texture":
            del self.knobs["lanes"]

    def candidate(self, decisions: Decisions) -> Candidate | None:
        values = self.layer.parameters | dict(decisions)
        if decisions and not self._fits(values):
            return None
        # With no model of these, each departure from the default is expected to cost a little.
        time = RATES.launch + self.terms / (_TERMS_PER_CYCLE * self.gpu.processors)
        return Candidate(
            replace(self.layer, parameters=values), time * 1.03 ** len(decisions), values
        )

    def _fits(self, values: Mapping[str, Any]) -> bool:
        if isinstance(tag := self.anchor.tag, Attention) and "queries" in values:
            return Chunks(**values).fits(tag, self.gpu.most_shared_bytes)
        if self.layer.template == "gpu_windows":
            _, row, column = tile_axes(self.anchor)
            return bool(row.extent % values["rows"] == 0 and column.extent % values["lanes"] == 0)
        return bool(values.get("span", 1) <= values["threads"])


class GpuProductSpace(GpuSpace):
    def __init__(self, layer: Layer, site: Site, target: Target) -> None:
        super().__init__(layer, site, target)
        self.problem, self._default = Problem.of(Operands(site)), Tiling(**layer.parameters)
        self._tilings = tiling.tilings(self.gpu, self._default.format, self._default.tensor_cores)
        self.knobs = {
            name: sorted({getattr(each, name) for each in self._tilings})
            for name in ("rows", "columns", "down", "across", "words", "slices")
        }
        self.knobs["splits"] = list(tiling.SPLITS)

    def candidate(self, decisions: Decisions) -> Candidate | None:
        """Few sizes fit together, so it takes the tiling that is nearest to those asked for."""
        wanted, p = asdict(self._default) | dict(decisions), self.problem

        def distance(each: Tiling) -> float:
            gaps = {
                x: abs(math.log2(getattr(each, x) / wanted[x])) for x in self.knobs if x != "splits"
            }
            return sum(gap * (4 if name in decisions else 1) for name, gap in gaps.items())

        chosen = min(self._tilings, key=distance) if decisions else self._default
        splits = min(wanted["splits"], int(Shapes.of([chosen]).chunks(p)[0]))
        values = asdict(chosen := replace(chosen, splits=splits, pack=self._default.pack))
        features = {name: value for name, value in values.items() if not isinstance(value, str)}
        features |= {"all_rows": p.rows, "all_columns": p.columns, "depth": p.depth}
        (time,) = cycles(p, Shapes.of([chosen]), self.gpu.processors, RATES)
        return Candidate(replace(self.layer, parameters=values), float(time), features)


def gpu_space(layer: Layer, site: Site, target: Target) -> Space:
    return (GpuProductSpace if layer.template == "gpu_product" else GpuSpace)(layer, site, target)
