"""What the search knows of one layer's choices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright import arith
from tilewright.kernels.layers import Layer
from tilewright.schedule.template import Site
from tilewright.target import Target

# A value for some of the knobs. The others keep their defaults.
Decisions = Mapping[str, Any]


@dataclass(frozen=True)
class Candidate:
    """`features` describe it to the learned model, in terms that carry over between shapes."""

    layer: Layer
    cycles: float
    features: Mapping[str, float] = field(default_factory=dict)


class Space:
    def __init__(self, layer: Layer, site: Site, target: Target) -> None:
        self.layer, self.target = layer, target
        self.anchor = ([block for block in site.blocks if block.reduction] or site.blocks)[-1]
        self.terms = arith.estimate(arith.product(x.extent for x in self.anchor.all_axes))
        self.knobs: dict[str, list[Any]] = {}

    @property
    def key(self) -> str:
        """Equal for layers that differ only in what is fused around them."""
        shape = [str(axis.extent) for axis in self.anchor.all_axes]
        data = getattr(self.anchor.tag, "data", None)
        return f"{shape} {data and data.shape} {getattr(self.anchor.tag, 'window', None)}"

    def candidate(self, decisions: Decisions) -> Candidate | None:
        """None if the decisions do not fit together."""
        raise NotImplementedError
