"""A step on a loss of the user's beside one on the cross-entropy, and what streaming the weights holds.

The peer is plain transformers, whose logits are whole. All sides compute the same loss and gradient.
"""

import argparse
import statistics
import sys
import tempfile

import torch
import transformers
from launch import on_ranks, spread

CONFIG = transformers.Qwen3Config(
    vocab_size=150_000,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    tie_word_embeddings=False,
)
SIDES = ("cross-entropy", "loss_fn", "loss_fn with entropy", "loss_fn with a teacher", "transformers")
LAYOUTS = {"one rank, fp32": (1, "fp32"), "one rank, bf16": (1, "bf16"), "`tp_size=2`, fp32": (2, "fp32")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=4096)
    args = parser.parse_args()
    print("| Layout | Step | Peak MB | Peak / cross-entropy | Time / cross-entropy |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as path:
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(CONFIG).save_pretrained(path)
        for layout, (ranks, dtype) in LAYOUTS.items():
            sides = SIDES if (ranks, dtype) == (1, "fp32") else SIDES[:-1]
            worker = ("post_training_worker.py", path, dtype, args.tokens)
            rounds = [on_ranks(ranks, *worker, *sides[:: (-1) ** turn]) for turn in range(args.rounds)]
            for side in sides:
                pairs = [(own[side], own[SIDES[0]]) for own in rounds]
                errors = (abs(a[key] / b[key] - 1) for a, b in pairs for key in ("loss", "norm"))
                if not max(errors) < (1e-3 if dtype == "fp32" else 1e-2):
                    sys.exit(f"{side} and {SIDES[0]} disagree on the loss or gradient norm")
                ratios = " | ".join(
                    spread([a[key] / b[key] for a, b in pairs]) for key in ("peak", "seconds")
                )
                peak = statistics.median(own["peak"] for own, _ in pairs)
                print(f"| {layout} | {side} | {peak / 1e6:.0f} | {ratios} |")
            held = spread([own["stream"] for own in rounds])
            print(f"| {layout} | streaming holds {held} of the largest tensor | | | |", flush=True)


if __name__ == "__main__":
    main()
