"""What the drivers share. Each measurement gets fresh processes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HEADER = "| case | median of | ours | peer | peer / ours (range) |\n|---|---|---|---|---|"


def on_ranks(ranks: int, script: str, *arguments: object, **environment: str) -> Any:
    """Returns the JSON that the script writes to the path that it gets as its last argument."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.json")
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={ranks}",
        ]
        worker = map(str, (Path(__file__).with_name(script), *arguments, output))
        run = subprocess.run(
            [*launcher, *worker], capture_output=True, text=True, env=os.environ | environment
        )
        if run.returncode:
            sys.exit(f"{script} {arguments} failed:\n{run.stderr}")
        return json.loads(output.read_text())


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def row(name: str, quantity: str, ours: list[float], peer: list[float]) -> str:
    ratios = [a / b for a, b in zip(peer, ours, strict=True)]
    medians = " | ".join(f"{statistics.median(side):.2f}" for side in (ours, peer))
    return f"| {name} | {quantity} | {medians} | {spread(ratios)} |"
