"""Draw the whitening benchmark's times, one panel for each dataset."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness import Run


def draw(panels: Mapping[str, Mapping[str, Run]], tolerance: float, path: Path) -> None:
    """Save bars of the tools' times. Each panel's first tool is hdmv."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.9 * -(-len(panels) // 2) + 0.5), layout="constrained")
    figure.suptitle("Seconds to whiten a Zarr store, and peak memory")
    for place, (title, runs) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(-(-len(panels) // 2), min(2, len(panels)), place)
        seconds = [run.seconds for run in runs.values()]
        bars = axes.barh(list(runs), seconds, color=["#1668b3"] + ["#a9b1ba"] * (len(runs) - 1))
        labels = [
            f"{run.seconds:.1f} s, {run.peak / 1e9:.1f} GB"
            + (", not white" if run.value > tolerance else "")
            for run in runs.values()
        ]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
        axes.set(xlim=(0, 1.7 * max(seconds)), xticks=[])
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
