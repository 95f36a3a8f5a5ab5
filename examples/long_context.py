"""Trains on long packed rows, with each row's tokens split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/long_context.py

The documents are this project's manual, or the text files that you name. On a cluster:

    --length 65536 --parallel.cp_size 8 --parallel.cp_type ring --parallel.recompute
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from finetune import positive
from transformers import AutoTokenizer

from fsdp_factory import ModelFactory, PackingCollator, ParallelEngine, PlanError, load_arguments

DEFAULTS = [
    *("--model.model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    *("--model.pack", "True"),
    *("--parallel.cp_size", os.environ.get("WORLD_SIZE", "1")),
    *("--parallel.cp_type", "ring"),  # SmolLM2's nine heads do not divide evenly, as ulysses would like
]
MANUAL = sorted(Path(__file__).parents[1].glob("docs/*.md"))


def packed_rows(files: list[Path], tokenizer: Any, length: int) -> list[dict[str, torch.Tensor]]:
    """Each file is a document, and one that is longer than a row is several."""
    documents = []
    for file in files:
        try:
            tokens = tokenizer(file.read_text(encoding="utf-8"), verbose=False)["input_ids"]
        except (OSError, UnicodeError) as error:
            sys.exit(f"{file} cannot be read as UTF-8 text: {error}")
        documents += [{"input_ids": tokens[at : at + length]} for at in range(0, len(tokens), length)]
    # Packing the whole corpus beforehand fills the rows best. The loader's collator keeps their documents.
    batch = PackingCollator(length)(documents)
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--files", type=Path, nargs="+", default=MANUAL)
    parser.add_argument("--length", type=positive, default=2048, help="tokens in a row")
    parser.add_argument("--steps", type=positive, default=4)
    parser.add_argument("--output", type=Path, default=Path("out"))
    flags, overrides = parser.parse_known_args()
    args = load_arguments(None, DEFAULTS + overrides)

    model = ModelFactory.create(*args)
    engine = ParallelEngine.of(model)
    tokenizer = AutoTokenizer.from_pretrained(args.model.model_name_or_path)
    if flags.length > (limit := getattr(model.config, "max_position_embeddings", flags.length)):
        sys.exit(f"--length {flags.length} is more than the model's {limit} positions.")
    rows = packed_rows(flags.files, tokenizer, flags.length)
    loader = engine.dataloader(rows, batch_size=1, collate_fn=PackingCollator())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    batches = (batch for _ in range(flags.steps) for batch in loader)
    for step, batch in zip(range(1, flags.steps + 1), batches, strict=False):
        loss = engine.forward_backward([batch])
        engine.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            positions = batch["position_ids"]
            contents = f"{positions.numel()} tokens, {int((positions == 0).sum())} documents"
            print(f"step {step}: loss {loss:.3f}, {contents}", flush=True)
    model.save_pretrained(flags.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(flags.output)


if __name__ == "__main__":
    try:
        main()
    except PlanError as error:
        sys.exit(f"error: {error}")
