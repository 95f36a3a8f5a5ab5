"""A gated delta net and Mamba2: a rank's activations under context parallelism, and the time of packing.

The peer is plain transformers in one process, which lets documents leak, and so runs only the single row.
"""

import argparse
import math
import statistics
import sys
import tempfile
from typing import Any

import torch
import transformers
from launch import on_ranks, spread
from long_context import ENVIRONMENT

_SIZES = {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 4}
CONFIGS = {
    "gated delta net": transformers.Qwen3NextConfig(
        **_SIZES,
        intermediate_size=384,
        mlp_only_layers=[0, 1, 2, 3],
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    ),
    "Mamba2": transformers.Mamba2Config(
        **_SIZES, num_heads=8, head_dim=32, state_size=32, n_groups=1, chunk_size=64
    ),
}
RANKS = {"peer": 1, "cp1": 1, "ulysses": 4, "ring": 4}
LONG = "4096"
FEW = "30+75+120+41+200+9+66+150+100+33"
MANY = "+".join([FEW] * 10)


def measure(path: str, turn: int) -> dict[str, Any]:
    results = {}
    for side in list(RANKS)[:: -1 if turn % 2 else 1]:
        rows = [LONG, FEW, MANY] if side in ("cp1", "ring") else [LONG]
        results[side] = on_ranks(RANKS[side], "long_context_worker.py", side, path, *rows, **ENVIRONMENT)
    for side, result in results.items():
        for row, yardstick in ((LONG, "peer"), (FEW, "cp1"), (MANY, "cp1")):
            pairs = (
                zip(result[row]["checks"], results[yardstick][row]["checks"], strict=True)
                if row in result
                else ()
            )
            if not all(math.isclose(*pair, rel_tol=result["tolerance"]) for pair in pairs):
                sys.exit(f"{side} and {yardstick} disagree on the loss or gradient norm")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print("| Mixer | Side | MB a rank | Memory / cp1 | Time of 100 documents / 10 |\n" + "|---" * 5 + "|")
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as path:
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
            rounds = [measure(path, turn) for turn in range(args.rounds)]
        for side in RANKS:
            peaks = [results[side][LONG]["peak_bytes"] for results in rounds]
            memory = [
                own / results["cp1"][LONG]["peak_bytes"] for own, results in zip(peaks, rounds, strict=True)
            ]
            times = [r[side][MANY]["seconds"] / r[side][FEW]["seconds"] for r in rounds if MANY in r[side]]
            cells = (
                f"{statistics.median(peaks) / 1e6:.0f} | {spread(memory)} | {spread(times) if times else ''}"
            )
            print(f"| {name} | {side} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
