"""One side of `low_precision.py`, run under torchrun. The text is Python's language reference."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from cases import SMOLLM
from transformers import AutoTokenizer

from fsdp_factory import ModelFactory, ParallelEngine

LENGTH, HELD_OUT_ROWS, EVALUATIONS = 256, 12, 5


def rows() -> torch.Tensor:
    # Topics overlap, and no paragraph may be on both sides of the split.
    paragraphs = dict.fromkeys(
        " ".join(own.split()) for text in topics.values() for own in text.split("\n\n")
    )
    ids = AutoTokenizer.from_pretrained(SMOLLM)("\n\n".join(paragraphs), return_tensors="pt").input_ids[0]
    whole = ids.unfold(0, LENGTH, LENGTH)
    return whole[torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))]


def main() -> None:
    recipe, steps, output = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    model = ModelFactory.create(
        {"model_name_or_path": SMOLLM, "quant_recipe_name": recipe}, {"param_dtype": "bf16"}
    )
    engine = ParallelEngine.of(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    everything = rows()
    held_out, training = (
        own[engine.dp_rank :: engine.dp_size] for own in everything.tensor_split([HELD_OUT_ROWS])
    )

    curves: dict[str, list[tuple[int, float]]] = {"training": [], "held-out": []}
    for step in range(steps + 1):
        if step:
            ids = training[step % len(training)][None]
            curves["training"].append(
                (step, engine.forward_backward([{"input_ids": ids, "labels": ids}]).item())
            )
            engine.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if step == steps or step % max(steps // EVALUATIONS, 1) == 0:
            with torch.no_grad():
                curves["held-out"].append((step, model.eval()(held_out, labels=held_out).loss.item()))
            model.train()
    if dist.get_rank() == 0:
        output.write_text(json.dumps(curves))


if __name__ == "__main__":
    main()
