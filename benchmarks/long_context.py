"""Activation memory by length under context parallelism, the balance of its work, and a packed row's time.

The peer is plain transformers in one process, which has no context parallelism.
"""

import argparse
import math
import statistics
import sys
import tempfile
from typing import Any

import torch
from launch import on_ranks, spread
from transformers import LlamaConfig, LlamaForCausalLM

SMALL = LlamaConfig(
    vocab_size=1024,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=4,
    max_position_embeddings=32768,
)
RANKS = {"peer": 1, "cp1": 1, "ulysses": 4, "ring": 4, "kvallgather": 4}
# Freed tensors go back to the system at once, so that resident memory is live memory.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "16384", "OMP_NUM_THREADS": "1"}


def measure(path: str, rows: list[str], turn: int) -> dict[str, Any]:
    sides = list(RANKS)[:: -1 if turn % 2 else 1]
    results = {
        side: on_ranks(RANKS[side], "long_context_worker.py", side, path, *rows, **ENVIRONMENT)
        for side in sides
    }
    for side, result in results.items():
        for row in rows:
            pairs = zip(result[row]["checks"], results["peer"][row]["checks"], strict=True)
            if not all(math.isclose(ours, peer, rel_tol=result["tolerance"]) for ours, peer in pairs):
                sys.exit(f"{side} and the peer disagree on the loss or gradient norm of {row}")
    return results


def report(rounds: list[dict[str, Any]], rows: list[str]) -> None:
    print("| Row | Side | MB a rank | kB a token | Memory / cp1 | Busiest / mean work | Time, peer / ours |")
    print("|---" * 7 + "|")
    for row in rows:
        for side in RANKS:
            own = [results[side][row] for results in rounds]
            peak = statistics.median(result["peak_bytes"] for result in own)
            memory, time = (
                spread([results[above][row][key] / results[below][row][key] for results in rounds])
                for key, above, below in (("peak_bytes", side, "cp1"), ("seconds", "peer", side))
            )
            work = own[0]["work"]
            balance = f"{max(work) / statistics.mean(work):.3f}" if len(work) > 1 else ""
            sizes = f"{peak / 1e6:.0f} | {peak / own[0]['tokens'] / 1e3:.1f}"
            print(f"| {row} | {side} | {sizes} | {memory} | {balance} | {time} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["2048", "5120", "10240", "20480", "6000+300+2500+1000+440"],
        help="lengths in tokens; A+B packs two documents",
    )
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as path:
        torch.manual_seed(0)
        LlamaForCausalLM(SMALL).save_pretrained(path)
        report([measure(path, args.rows, turn) for turn in range(args.rounds)], args.rows)


if __name__ == "__main__":
    main()
