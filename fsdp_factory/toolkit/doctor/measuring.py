"""Timing matrix products, memory and collectives. All ranks work at once, as they do in training."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from fsdp_factory._base.compat.torch_backports import all_gather_single
from fsdp_factory.runtime.device import DTYPES
from fsdp_factory.runtime.ranks import together
from fsdp_factory.runtime.timing import matmul_flops, seconds_each

from .report import Figures


def measure_rank(device: torch.device, nodes: Sequence[Sequence[int]], free_memory: int) -> Figures:
    """This rank's figures. `nodes` lists each node's ranks; all ranks pass the same, and the same memory."""
    # Larger than the caches, and small beside what is free.
    size = min(2**26 if device.type == "cpu" else 2**28, max(free_memory // 8, 2**20))
    with together(device), torch.autocast(device.type, enabled=False):
        flops = {name: matmul_flops(device, DTYPES[name], size) for name in ("fp32", "bf16")}
        memory = _memory_bandwidth(device, size)
    across = [[ranks[i] for ranks in nodes if i < len(ranks)] for i in range(max(map(len, nodes)))]
    gathered = size // 4 if device.type == "cpu" else size
    figures = Figures(
        matmul_flops=flops,
        memory_bandwidth=memory,
        intra_node_bandwidth=_gather_bandwidth(device, nodes, gathered),
        inter_node_bandwidth=_gather_bandwidth(device, across, gathered),
        latency=_latency(device) if sum(map(len, nodes)) > 1 else None,
    )
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    return figures


def slowest(everyones: Sequence[Figures]) -> Figures:
    """Ranks wait for each other, so the slowest sets the pace."""

    def known(values: Iterable[float | None]) -> list[float]:
        return [value for value in values if value is not None]

    return Figures(
        {name: min(own.matmul_flops[name] for own in everyones) for name in everyones[0].matmul_flops},
        min(own.memory_bandwidth for own in everyones),
        min(known(own.intra_node_bandwidth for own in everyones), default=None),
        min(known(own.inter_node_bandwidth for own in everyones), default=None),
        max(known(own.latency for own in everyones), default=None),
    )


def _memory_bandwidth(device: torch.device, size: int) -> float:
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    scale = partial(torch.mul, source, 2.0, out=torch.empty_like(source))
    return 2 * source.nbytes / seconds_each(scale, device)


def _gather_bandwidth(device: torch.device, groups: Sequence[Sequence[int]], size: int) -> float | None:
    if max(map(len, groups)) == 1:
        return None
    members = next(len(ranks) for ranks in groups if dist.get_rank() in ranks)
    group = None
    if len(groups) > 1:
        group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups])
    try:
        with together(device):
            part = torch.ones(max(size // 4 // members, 1), dtype=torch.float32, device=device)
            whole = part.new_empty(members * len(part))
        seconds = seconds_each(partial(all_gather_single, whole, part, group), device, collective=True)
    finally:
        if group is not None:
            dist.destroy_process_group(group)
    return (members - 1) * part.nbytes / seconds if members > 1 else None


def _latency(device: torch.device) -> float:
    zero = torch.zeros(1, dtype=torch.float32, device=device)
    return seconds_each(partial(dist.all_reduce, zero, group=dist.group.WORLD), device, collective=True)
