"""Draws docs/speed.svg from the table of headline models in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
# In the order of the table's columns.
ENGINES = {
    "Tilewright, float32": "#1f5fa8",
    'Tilewright, precision="fast"': "#7db3e8",
    "ONNX Runtime": "#8a8a8a",
    "OpenVINO": "#c4c4c4",
}


def main() -> None:
    section = (DOCS / "performance.md").read_text().split("## Headline models")[1].split("\n## ")[0]
    rows = [line.split("|")[1:] for line in section.splitlines() if line.startswith("|")][2:]
    times = np.array([row[1:5] for row in rows], float)
    speeds = times[:, 2:].min(axis=1, keepdims=True) / times
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.4, 3.2), layout="constrained")
    for column, (engine, colour) in enumerate(ENGINES.items()):
        places = np.arange(len(rows)) + 0.21 * (column - 1.5)
        bars = axes.bar(places, speeds[:, column], 0.2, label=engine, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(rows)), [row[0].strip().replace(", ", "\n") for row in rows])
    axes.set_ylabel("speed over the faster peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(ENGINES), frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
