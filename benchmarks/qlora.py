"""LoRA on the real Granite MoE on two ranks, with its frozen weights in bf16, int8 and NF4."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from launch import on_ranks
from meters import PeakMemory, timed
from transformers import AutoTokenizer

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.engine.ipython.freeing import collect

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LORA = {"r": 16, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
TEXTS = (
    "The keeper of Tern Rock winds the tide wheel at dawn.",
    "Nine grey seals sleep under the north stair.",
)
STEPS = 5


def on_a_rank(name, folder, output):
    model_args = {
        "model_name_or_path": MODEL,
        "peft_config": LORA,
        "quantize_frozen": None if name == "bf16" else name,
    }
    parallel, device = {"param_dtype": "bf16", "ep_size": 2}, torch.device("cpu")
    # So that what any first model imports and sets up is not counted.
    ModelFactory.create(model_args | {"config_overrides": {"num_hidden_layers": 1}}, parallel)
    collect()
    meter = PeakMemory(device)
    model, loading = timed(lambda: ModelFactory.create(model_args, parallel), device)
    engine, peak = ParallelEngine.of(model), meter.bytes()
    optimizer = engine.optimizer("adamw", lr=1e-3)
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXTS[engine.dp_rank], return_tensors="pt").input_ids

    def step():
        optimizer.zero_grad()
        loss = engine.forward_backward([{"input_ids": ids, "labels": ids}])
        optimizer.step()
        return float(loss)

    losses, seconds = zip(*(timed(step, device) for _ in range(STEPS)), strict=True)
    engine.save_checkpoint(folder, optimizer, trainable_only=True)
    needed = 3 * sum(own.numel() * own.element_size() for own in model.parameters() if own.requires_grad)
    found = {
        "weights": sum(own.to_local().nbytes for own in model.parameters()),
        "peak": peak,
        "loading": loading,
        "losses": losses,
        "step": sorted(seconds)[STEPS // 2],
        "checkpoint": sum(file.stat().st_size for file in Path(folder).rglob("*")) / needed,
    }
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(found))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    columns = (
        "Stored as",
        "A rank's weights, MB",
        "Of bf16",
        "Peak while loading, MB",
        "Loading, s",
        "Step, s",
    )
    print("|", " | ".join((*columns, "Loss", "Checkpoint / adapter and state")), "|\n" + "|---" * 8 + "|")
    results = {}
    for name in ("bf16", "int8", "nf4"):
        with tempfile.TemporaryDirectory() as folder:
            results[name] = own = on_ranks(2, "qlora.py", name, folder)
        share = own["weights"] / results["bf16"]["weights"]
        sizes = f"{own['weights'] / 1e6:.0f} | {share:.2f} | {own['peak'] / 1e6:.0f}"
        rest = f"{own['loading']:.1f} | {own['step']:.1f} | {own['losses'][0]:.2f} to {own['losses'][-1]:.2f}"
        print(f"| {name} | {sizes} | {rest} | {own['checkpoint']:.2f} |", flush=True)


if __name__ == "__main__":
    on_a_rank(*sys.argv[1:]) if "RANK" in os.environ else main()
