"""One side of one measurement, run under torchrun by `compare.py`. Rank 0 writes the result as JSON."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import floors
import sides
import torch
import torch._dynamo  # all sides import it on first use; no side should pay for that in its time
import torch.distributed as dist
import transformers
from cases import CASES, FLOOR, OURS, Case
from meters import PeakMemory, timed

from fsdp_factory import StepMeter
from fsdp_factory.runtime.device import DTYPES
from fsdp_factory.runtime.ranks import join_ranks
from fsdp_factory.runtime.timing import matmul_flops

UNTIMED_STEPS = 2


def random_batch(case: Case, model: Any, device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(dist.get_rank() // case.tp_size)
    ids = torch.randint(model.config.vocab_size, (1, case.tokens), generator=generator).to(device)
    return {"input_ids": ids, "labels": ids}


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def measure_load(case: Case, side: str, path: str, dtype: str, device: torch.device) -> dict[str, Any]:
    if side == FLOOR:
        return {"seconds": timed(lambda: floors.read_slices(path, device), device)[1]}
    memory = PeakMemory(device)
    model, seconds = timed(lambda: sides.load(case, side, path, dtype, device), device)
    result = {"seconds": seconds, "peak_bytes": memory.bytes()}
    with torch.no_grad():
        return result | {"checks": [mean_over_ranks(model(**random_batch(case, model, device)).loss)]}


def measure_step(case: Case, side: str, path: str, dtype: str, device: torch.device) -> dict[str, Any]:
    if side == FLOOR:
        matmuls = floors.matmuls(case, path, DTYPES[dtype], device)
        return {"seconds": statistics.median([timed(matmuls, device)[1] for _ in range(1 + case.steps)][1:])}
    peak, _ = timed(lambda: matmul_flops(device, DTYPES[dtype]), device)
    memory = PeakMemory(device)
    model = sides.load(case, side, path, dtype, device)
    # The same work as any other rate. After a real update transformers' loss under ep_size departs from one
    # process's (14.286 against 14.277), and then the sides could not be checked against each other.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    batch, meter = random_batch(case, model, device), StepMeter(model, peak / 1e12) if side == OURS else None

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        loss_and_norm = sides.passes(side, model, batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss_and_norm

    steps = [timed(step, device) for _ in range(UNTIMED_STEPS)]
    peak_bytes = memory.bytes()  # which ends its sampling, so that it takes no time from the steps
    steps += [timed(step, device) for _ in range(case.steps)]
    result = {
        "seconds": statistics.median(seconds for _, seconds in steps[UNTIMED_STEPS:] or steps[-1:]),
        "peak_bytes": peak_bytes,
        "checks": [number for (loss, norm), _ in steps for number in (mean_over_ranks(loss), norm.item())],
    }
    if meter:
        reading = meter.read()
        result["seconds_at_peak"] = reading.utilization * reading.seconds / len(steps)
    return result


def main() -> None:
    name, side, path, dtype, output = sys.argv[1:]
    case, device = CASES[name], join_ranks()
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(path))]  # imports
    result = {"load": measure_load, "step": measure_step}[case.kind](case, side, path, dtype, device)
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(max(results, key=lambda result: result.get("peak_bytes", 0))))


if __name__ == "__main__":
    main()
