"""Load time, step time and peak memory beside transformers' own distributed loading (the peer).

Each measurement runs in fresh processes, the sides alternate, and both must reach the same numbers.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from cases import CASES
from huggingface_hub import snapshot_download
from launch import HEADER, on_ranks, row


def compare(name: str, rounds: int) -> list[dict[str, Any]]:
    path = snapshot_download(CASES[name].model, allow_patterns=["*config.json", "model*.safetensors*"])
    for file in Path(path).glob("*.safetensors"):  # neither side should be the one that meets a cold disk
        with file.open("rb") as stream:
            while stream.read(2**24):
                pass
    pairs = []
    for turn in range(rounds):
        sides = ("ours", "peer") if turn % 2 else ("peer", "ours")
        pair = {side: on_ranks(CASES[name].ranks, "worker.py", name, side, path) for side in sides}
        ours, peer = pair["ours"]["checks"], pair["peer"]["checks"]
        tolerance = 1e-3 if pair["ours"]["device"] == "cpu" else 5e-2
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(ours, peer, strict=True)):
            sys.exit(f"The sides disagree on losses and gradient norms:\nours {ours}\npeer {peer}")
        pairs.append(pair)
    return pairs


def report(name: str, pairs: list[dict[str, Any]]) -> None:
    quantities = {"seconds": lambda r: r["seconds"], "peak GB a rank": lambda r: r["peak_bytes"] / 1e9}
    if CASES[name].kind == "load":
        quantities["peak / shard"] = lambda r: r["peak_bytes"] / r["shard_bytes"]
    for quantity, read in quantities.items():
        ours, peer = ([read(pair[side]) for pair in pairs] for side in ("ours", "peer"))
        print(row(name, quantity, ours, peer), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(HEADER, flush=True)
    for name in args.cases:
        report(name, compare(name, args.rounds))


if __name__ == "__main__":
    main()
