"""The table's ratios as a picture."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from cases import FLOOR
from matplotlib.figure import Figure


def plot_ratios(ratios: Mapping[str, Mapping[str, list[float]]], title: str, path: Path) -> None:
    """By case and side, each round's figure over ours."""
    bars = {f"{case}: {side}": own for case, sides in ratios.items() for side, own in sides.items()}
    medians = [statistics.median(own) for own in bars.values()]
    ranges = [
        (median - min(own), max(own) - median) for median, own in zip(medians, bars.values(), strict=True)
    ]
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["silver" if name.endswith(FLOOR) else "steelblue" for name in bars]
    drawn = axes.barh(list(bars), medians, xerr=list(zip(*ranges, strict=True)), color=colours, capsize=2)
    axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel("Time, or peak memory, over ours: median and range. Above 1, ours is ahead.", fontsize=9)
    figure.suptitle(title, fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
