"""One side of `long_context.py`, run under torchrun."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from meters import HighWater, timed
from transformers import AutoModelForCausalLM

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.ops.attention import FUSED
from fsdp_factory.ops.attention.block import Block
from fsdp_factory.runtime.ranks import join_ranks


class Tally:
    """Stands first among the kernels, and notes the scores of each block that it is offered."""

    scores = 0

    def accepts(self, block: Block) -> bool:
        (queries, heads, _), keys = block.query.shape, len(block.key)
        sizes = [(queries, keys)]
        if block.band:  # it is offered again in parts, unless a kernel takes it whole
            is_taken = any(kernel.accepts(block) for kernel in FUSED[block.query.device.type][1:])
            sizes = [(length, length) for length in block.band.bounds.diff().tolist() if is_taken]
        self.scores += heads * sum(q * ((k + 1) // 2 if block.is_causal else k) for q, k in sizes)
        return False


def batch_of(row: str, device: torch.device) -> dict[str, torch.Tensor]:
    positions = torch.cat([torch.arange(int(length)) for length in row.split("+")])[None]
    ids = torch.randint(1024, positions.shape, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def step(model: Any, side: str, batch: dict[str, torch.Tensor]) -> list[float]:
    model.zero_grad()
    if side != "peer":
        engine = ParallelEngine.of(model)
        return [engine.forward_backward([batch]).item(), engine.clip_grad_norm_(1.0).item()]
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type != "cpu"):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    return [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]


def main() -> None:
    side, path, *rows, output = sys.argv[1:]
    device, tally = join_ranks(), Tally()
    FUSED[device.type].insert(0, tally)
    if side == "peer":
        model = AutoModelForCausalLM.from_pretrained(path).to(device).train()
    else:
        parallel = {} if side == "cp1" else {"cp_size": dist.get_world_size(), "cp_type": side}
        model = ModelFactory.create({"model_name_or_path": path}, parallel)
    step(model, side, batch_of("200+56", device))

    results: dict[str, Any] = {"tolerance": 1e-3 if device.type == "cpu" else 5e-2}
    for row in rows:
        batch, tally.scores, memory = batch_of(row, device), 0, HighWater(device)
        checks, seconds = timed(lambda batch=batch: step(model, side, batch), device)
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, (memory.bytes(), tally.scores))
        peaks, work = zip(*by_rank, strict=True)
        results[row] = {"checks": checks, "seconds": seconds, "peak_bytes": max(peaks), "work": work}
        results[row]["tokens"] = batch["input_ids"].numel()
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
