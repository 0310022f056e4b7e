"""What a compression gained, and what it cost."""

import json
from collections import Counter
from dataclasses import asdict, dataclass

from tilewright.compression.tracking import Comparison


@dataclass(frozen=True)
class LayerReport:
    name: str
    precision: str
    original_channels: int
    channels: int


@dataclass(frozen=True)
class Report:
    """`error` is that on the `held_out` samples. Bytes are of weights, and seconds of one call."""

    error: float
    samples: int
    held_out: int
    original_bytes: int
    compressed_bytes: int
    original_seconds: float | None
    compressed_seconds: float | None
    layers: list[LayerReport]
    distillation_losses: tuple[float, float] | None
    tracked: list[Comparison]
    stage_seconds: dict[str, float]

    @property
    def first_divergence(self) -> str | None:
        """The first tracked tensor that is too far from the original's."""
        return next((x.first_divergence for x in self.tracked if x.against == "baseline"), None)

    def to_json(self) -> str:
        # JSON has no infinity.
        plain = json.loads(json.dumps(asdict(self)), parse_constant=lambda name: None)
        return json.dumps(plain, indent=1)

    def __str__(self) -> str:
        where = f"{self.held_out} held-out" if self.held_out else "the only"
        precisions = Counter(layer.precision for layer in self.layers)
        lines = [
            f"error    {self.error:.3g}, on {where} sample(s) of {self.samples}",
            f"weights  {self.original_bytes / 1e6:.3g} MB -> {self.compressed_bytes / 1e6:.3g} MB",
            f"layers   {', '.join(f'{count} {name}' for name, count in precisions.items())}",
        ]
        if self.original_seconds and self.compressed_seconds:
            before, after = self.original_seconds * 1e3, self.compressed_seconds * 1e3
            lines.insert(2, f"time     {before:.3g} ms -> {after:.3g} ms ({before / after:.2f}x)")
        before = sum(layer.original_channels for layer in self.layers)
        if (after := sum(layer.channels for layer in self.layers)) < before:
            lines.append(f"channels {before} -> {after}")
        if self.tracked:
            lines.append(f"diverges {self.first_divergence or 'nowhere'}")
        return "\n".join(lines)
