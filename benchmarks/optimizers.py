"""Muon on four ranks: each one's work, what is sent, and the time beside torch's on `fully_shard`."""

import argparse
import statistics
import sys
import tempfile

import torch
import transformers
from launch import on_ranks, spread

_SIZES = {"vocab_size": 1024, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
CASES = {
    "dense, FSDP": (transformers.LlamaConfig(**_SIZES, num_hidden_layers=6, intermediate_size=768), "{}"),
    "fused weights, `tp_size=2`": (
        transformers.Phi3Config(**_SIZES, num_hidden_layers=6, intermediate_size=768, pad_token_id=0),
        '{"tp_size": 2}',
    ),
    "16 experts, `ep_size=4`": (
        transformers.MixtralConfig(
            **_SIZES, num_hidden_layers=3, intermediate_size=128, num_local_experts=16
        ),
        '{"ep_size": 4}',
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print("| Case | Busiest rank's FLOPs / mean | Sent / size, there and back | Step, ms | Peer / ours |")
    print("|---" * 5 + "|")
    for name, (config, parallel) in CASES.items():
        with tempfile.TemporaryDirectory() as path:
            torch.manual_seed(0)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
            found = on_ranks(4, "optimizers_worker.py", path, parallel, args.rounds)
        if found["gap"] > 0.05:
            sys.exit(f"the two updates differ by {found['gap']:.0%}")
        ratios = (
            spread([peer / ours for ours, peer in zip(found["ours"], found["peer"], strict=True)])
            if found["peer"]
            else ""
        )
        balance, sent = (
            max(found["flops"]) / statistics.mean(found["flops"]),
            "{:.2f}, {:.2f}".format(*found["sent"]),
        )
        print(
            f"| {name} | {balance:.2f} | {sent} | {statistics.median(found['ours']) * 1e3:.0f} | {ratios} |"
        )


if __name__ == "__main__":
    main()
