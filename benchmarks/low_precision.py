"""Fine-tunes SmolLM2 on two ranks with and without an FP8 recipe, and plots the losses."""

import argparse
import sys
from pathlib import Path
from typing import Any

from launch import on_ranks
from matplotlib.figure import Figure

ALLOWED_GAP = 0.02


def plot(runs: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, curve in zip(figure.subplots(1, 2), ("training", "held-out"), strict=True):
        for (name, run), style in zip(runs.items(), ("-", "--"), strict=True):
            axes.plot(*zip(*run[curve], strict=True), style, label=name)
        axes.set(xlabel="step", ylabel=f"{curve} loss")
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="mxfp8")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs/low-precision.png")
    args = parser.parse_args()
    sides = {"bf16": "None", args.recipe: args.recipe}
    runs = {
        name: on_ranks(2, "low_precision_worker.py", recipe, args.steps) for name, recipe in sides.items()
    }
    plot(runs, args.plot)
    print(f"| Step | bf16 | {args.recipe} | Gap |\n" + "|---" * 4 + "|")
    for (step, exact), (_, rounded) in zip(*(run["held-out"] for run in runs.values()), strict=True):
        print(f"| {step} | {exact:.4f} | {rounded:.4f} | {rounded / exact - 1:+.2%} |")
    if not abs(rounded / exact - 1) <= ALLOWED_GAP:
        sys.exit(f"the held-out losses end more than {ALLOWED_GAP:.0%} apart")


if __name__ == "__main__":
    main()
