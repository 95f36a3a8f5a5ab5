"""Trains a mixture of experts with its experts sharded over the ranks, and watches how evenly they are used.

    torchrun --standalone --nproc-per-node 2 examples/moe.py

To suit a laptop it keeps two of granite's 24 layers. On a cluster, keep all and combine the axes:

    --model.config_overrides.num_hidden_layers 24 --parallel.ep_size 8 --parallel.tp_size 2
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from finetune import positive
from transformers import AutoTokenizer

from fsdp_factory import ModelFactory, ParallelEngine, PlanError, SampleCollator, load_arguments, read_samples

DEFAULTS = [
    *("--model.model_name_or_path", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    *("--model.config_overrides.num_hidden_layers", "2"),
    *("--model.config_overrides.output_router_logits", "True"),  # adds the router's balance loss
    *("--parallel.ep_size", os.environ.get("WORLD_SIZE", "1")),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=Path("out"))
    parser.add_argument("--epochs", type=positive, default=3)
    flags, overrides = parser.parse_known_args()
    args = load_arguments(None, DEFAULTS + overrides)

    model = ModelFactory.create(*args)
    engine = ParallelEngine.of(model)
    tokenizer = AutoTokenizer.from_pretrained(args.model.model_name_or_path)
    samples = read_samples(
        Path(__file__).with_name("lighthouse.jsonl"), formatting="text", columns={"prompt": "response"}
    )
    loader = engine.dataloader(samples, batch_size=3, collate_fn=SampleCollator(tokenizer, 128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)

    batches = (batch for _ in range(flags.epochs) for batch in loader)
    for step, batch in enumerate(batches, start=1):
        loss = engine.forward_backward([batch])
        engine.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        loads = [counts.max() / counts.float().mean() for counts in engine.tokens_per_expert().values()]
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.3f}, busiest expert at {max(loads):.1f}x the mean", flush=True)
    model.save_pretrained(flags.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(flags.output)


if __name__ == "__main__":
    try:
        main()
    except PlanError as error:
        sys.exit(f"error: {error}")
