"""Saving, loading and exporting SmolLM2 with its AdamW state, beside torch's distributed checkpoint as it is.

The sides alternate in fresh processes. Both must load back what they saved, and export the same weights.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from launch import HEADER, on_ranks, row
from safetensors.torch import load_file

# Freed tensors go back to the system at once, so that resident memory is live memory.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def measure(sides: tuple[str, ...], ranks: int, parent: Path | None) -> dict[str, Any]:
    results, weights = {}, []
    for side in sides:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            results[side] = on_ranks(ranks, "checkpoints_worker.py", "save", side, folder, **ENVIRONMENT)
            results[side] |= on_ranks(1, "checkpoints_worker.py", "export", side, folder, **ENVIRONMENT)
            exported = load_file(Path(folder, "out/model.safetensors"))
            weights.append({key: tensor.clone() for key, tensor in exported.items()})
    first, second = weights
    if first.keys() != second.keys() or not all(torch.equal(first[key], second[key]) for key in first):
        sys.exit("The sides exported different weights.")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary one)")
    args = parser.parse_args()
    orders = (("peer", "ours"), ("ours", "peer"))
    rounds = [measure(orders[turn % 2], args.ranks, args.folder) for turn in range(args.rounds)]
    print(HEADER)
    for quantity in rounds[0]["ours"]:
        ours, peer = ([results[side][quantity] for results in rounds] for side in ("ours", "peer"))
        print(row(*quantity.split(": "), ours, peer))


if __name__ == "__main__":
    main()
