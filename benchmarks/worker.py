"""One side of one measurement, run under torchrun by `compare.py`. Rank 0 writes the result as JSON."""

import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # both sides import it on first use; no side should pay for that in its time
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.devices.ranks import join_ranks

WARM_UP_STEPS, TIMED_STEPS = 1, 3


class PeakMemory:
    """Growth since construction: of the allocator on an accelerator, else of private memory (RssAnon).

    Mapped weight files are not private: the page cache holds them once for all ranks.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._base = self._peak = self._private_bytes()
        if device.type == "cpu":
            threading.Thread(target=self._sample, daemon=True).start()

    def bytes(self) -> int:
        if self._device.type != "cpu":
            return torch.accelerator.max_memory_allocated()
        return max(self._peak, self._private_bytes()) - self._base

    def _sample(self) -> None:
        while True:
            self._peak = max(self._peak, self._private_bytes())
            time.sleep(0.004)

    @staticmethod
    def _private_bytes() -> int:
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def load(side: str, path: str, device: torch.device) -> Any:
    """Both sides store fp32, and compute in fp32 on CPU and in bf16 on an accelerator."""
    if side == "ours":
        model = ModelFactory.create({"model_name_or_path": path})
    else:
        config = DistributedConfig(fsdp_size=dist.get_world_size(), fsdp_mixed_precision=device.type != "cpu")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=torch.float32, distributed_config=config
        ).train()
    parameters = list(model.parameters())
    assert all(isinstance(p, DTensor) for p in parameters), f"{side} left parameters unsharded"
    held, total = sum(p.to_local().numel() for p in parameters), sum(p.numel() for p in parameters)
    assert held < 1.01 * total / dist.get_world_size(), f"{side} does not really shard"
    return model


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    dist.barrier()
    start = time.perf_counter()
    result = work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    dist.barrier()
    return result, time.perf_counter() - start


def random_batch(model: Any, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(dist.get_rank())
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=generator).to(device)
    return {"input_ids": ids, "labels": ids}


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def measure_load(side: str, path: str, tokens: int, device: torch.device) -> dict[str, Any]:
    memory = PeakMemory(device)
    model, seconds = timed(lambda: load(side, path, device), device)
    result = {"seconds": seconds, "peak_bytes": memory.bytes()}
    result["shard_bytes"] = sum(p.to_local().nbytes for p in model.parameters())
    with torch.no_grad():
        return result | {"checks": [mean_over_ranks(model(**random_batch(model, tokens, device)).loss)]}


def measure_step(side: str, path: str, tokens: int, device: torch.device) -> dict[str, Any]:
    memory = PeakMemory(device)
    model = load(side, path, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = random_batch(model, tokens, device)

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        if side == "ours":
            engine = ParallelEngine.of(model)
            loss, norm = engine.forward_backward([batch]), engine.clip_grad_norm_(1.0)
        else:
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    steps = [timed(step, device) for _ in range(WARM_UP_STEPS + TIMED_STEPS)]
    return {
        "seconds": statistics.median(seconds for _, seconds in steps[WARM_UP_STEPS:]),
        "peak_bytes": memory.bytes(),
        "checks": [number for (loss, norm), _ in steps for number in (mean_over_ranks(loss), norm.item())],
    }


def main() -> None:
    kind, side, path, tokens, output = sys.argv[1:]
    device = join_ranks()
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(path))]  # imports
    result = {"load": measure_load, "step": measure_step}[kind](side, path, int(tokens), device)
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    if dist.get_rank() == 0:
        busiest = max(results, key=lambda result: result["peak_bytes"])
        Path(output).write_text(json.dumps(busiest | {"device": device.type}))


if __name__ == "__main__":
    main()
