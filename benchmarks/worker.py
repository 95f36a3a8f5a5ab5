"""One side of one measurement, run under torchrun by `compare.py`. Rank 0 writes the result as JSON."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # both sides import it on first use; no side should pay for that in its time
import torch.distributed as dist
import transformers
from cases import CASES, Case
from meters import PeakMemory, timed
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from fsdp_factory import ModelFactory, ParallelEngine
from fsdp_factory.devices.ranks import join_ranks
from fsdp_factory.parallel.shards import local

WARM_UP_STEPS, TIMED_STEPS = 1, 3


def load(case: Case, side: str, path: str, device: torch.device) -> Any:
    """Both sides store fp32, and compute in fp32 on CPU and in bf16 on an accelerator."""
    changes = {"num_hidden_layers": case.layers} if case.layers else {}
    sizes = {"fsdp_size": case.ranks // case.tp_size, "tp_size": case.tp_size, "ep_size": case.ep_size}
    if side == "ours":
        model = ModelFactory.create({"model_name_or_path": path, "config_overrides": changes}, sizes)
    else:
        config = DistributedConfig(**sizes, fsdp_mixed_precision=device.type != "cpu")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=torch.float32, distributed_config=config, **changes
        ).train()
    parameters = list(model.parameters())
    held, total = sum(local(p).numel() for p in parameters), sum(p.numel() for p in parameters)
    assert held < 1.01 * total / case.ranks, f"{side} does not really shard"
    return model


def clip_by_mesh(parameters: list[torch.Tensor], max_norm: float) -> torch.Tensor:
    """For the peer: torch's `clip_grad_norm_` fails on parameters that lie on several meshes."""
    by_mesh: dict[Any, list[torch.Tensor]] = {}
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter.grad)
    norms = [torch.nn.utils.get_total_norm(grads) for grads in by_mesh.values()]
    norm = torch.stack([n.full_tensor() if isinstance(n, DTensor) else n for n in norms]).norm()
    torch._foreach_mul_([local(p.grad) for p in parameters], (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def random_batch(case: Case, model: Any, device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(dist.get_rank() // case.tp_size)
    ids = torch.randint(model.config.vocab_size, (1, case.tokens), generator=generator).to(device)
    return {"input_ids": ids, "labels": ids}


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def measure_load(case: Case, side: str, path: str, device: torch.device) -> dict[str, Any]:
    memory = PeakMemory(device)
    model, seconds = timed(lambda: load(case, side, path, device), device)
    result = {"seconds": seconds, "peak_bytes": memory.bytes()}
    result["shard_bytes"] = sum(local(p).nbytes for p in model.parameters())
    with torch.no_grad():
        return result | {"checks": [mean_over_ranks(model(**random_batch(case, model, device)).loss)]}


def measure_step(case: Case, side: str, path: str, device: torch.device) -> dict[str, Any]:
    memory = PeakMemory(device)
    model = load(case, side, path, device)
    # The same work as any other rate. After a real update the peer's loss under ep_size departs from one
    # process's (14.286 against 14.277), and then the sides could not be checked against each other.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    batch = random_batch(case, model, device)

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        if side == "ours":
            engine = ParallelEngine.of(model)
            loss, norm = engine.forward_backward([batch]), engine.clip_grad_norm_(1.0)
        else:
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            norm = clip_by_mesh(list(model.parameters()), 1.0)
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
    name, side, path, output = sys.argv[1:]
    case = CASES[name]
    device = join_ranks()
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(path))]  # imports
    result = {"load": measure_load, "step": measure_step}[case.kind](case, side, path, device)
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    if dist.get_rank() == 0:
        busiest = max(results, key=lambda result: result["peak_bytes"])
        Path(output).write_text(json.dumps(busiest | {"device": device.type}))


if __name__ == "__main__":
    main()
