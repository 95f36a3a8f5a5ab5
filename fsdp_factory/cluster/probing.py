"""Asking every rank what it runs on, and timing it. All ranks work at once, as they do in training."""

import os
import socket
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from fsdp_factory._base.compat.torch_backports import all_gather_single
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.census import Census, take_census
from fsdp_factory.runtime import hccl
from fsdp_factory.runtime.device import DTYPES, claim_device
from fsdp_factory.runtime.ranks import from_all_ranks, join_ranks, together
from fsdp_factory.runtime.timing import matmul_flops, seconds_each
from .host import (
    ascend_settings,
    available_memory,
    check_destination,
    environment_problems,
    processor_name,
    versions,
)
from .report import ClusterReport, Figures, RankFacts, combine, ranks_by_node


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
            full = part.new_empty(members * len(part))
        seconds = seconds_each(partial(all_gather_single, full, part, group), device, collective=True)
    finally:
        if group is not None:
            dist.destroy_process_group(group)
    return (members - 1) * part.nbytes / seconds if members > 1 else None


def _latency(device: torch.device) -> float:
    zero = torch.zeros(1, dtype=torch.float32, device=device)
    return seconds_each(partial(dist.all_reduce, zero, group=dist.group.WORLD), device, collective=True)


def probe(
    model: object = None, *, measure: bool = True, out: str | os.PathLike[str] | None = None
) -> ClusterReport:
    """Describes the cluster that this process is part of. Call it on all ranks, with the same arguments.

    `model` is counted: an unsharded module, or a name, folder or arguments, whose config alone is read.
    `measure` spends a second or two on the speeds. The first rank of each node writes the report to `out`.
    Under a launcher it joins the process group, or starts it, and leaves it alive. Alone it needs none.
    """
    device = join_ranks() if int(os.environ.get("WORLD_SIZE", 1)) > 1 else claim_device()
    rank = dist.get_rank() if dist.is_initialized() else 0
    with together(device):
        if out is not None:
            check_destination(Path(out).expanduser())
        census = None if model is None else _census(model)
    with together(device):  # after a first collective, whose buffers are then no longer free
        facts = _own_facts(device)
    if len(set(from_all_ranks((measure, out is None)))) > 1:
        raise PlanError("all ranks must give probe the same `measure`, and all or none an `out`.")
    everyones = from_all_ranks(facts)
    nodes = ranks_by_node(everyones)
    report = replace(combine(everyones, rank), census=census)
    if measure:
        report = replace(
            report, figures=slowest(from_all_ranks(measure_rank(device, nodes, report.free_memory)))
        )
    if out is not None:
        with together(device):
            if rank == nodes[report.node_rank][0]:
                report.write(out)
    return report


def _own_facts(device: torch.device) -> RankFacts:
    problems, found = environment_problems(), versions(device.type)
    found["torch"] = str(torch.__version__)  # with the build, such as +cpu, which metadata may lack
    if device.type == "cpu":
        name, free = processor_name(), available_memory()
        if found["driver"] != "unknown":
            problems.append(
                f"driver {found['driver']} is installed, but the ranks run on the CPU. Check that torch is "
                "built for the device (an NPU needs torch-npu) and that the device is visible."
            )
    else:
        module = torch.get_device_module(device)
        name = module.get_device_name(device.index)
        try:
            module.empty_cache()  # what the allocator merely keeps is free to us
            free = int(module.mem_get_info(device.index)[0])
        except (AttributeError, RuntimeError) as error:
            free = 0
            problems.append(f"the device does not tell its free memory, which is given as 0: {error}")
    if device.type == "cuda":
        found |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    # Containers may share a host name, and launchers other than torchrun set no GROUP_RANK.
    node = f"{os.environ.get('GROUP_RANK')}@{socket.gethostname()}"
    timeout, settings = (hccl.exec_timeout(), ascend_settings()) if device.type == "npu" else (None, {})
    return RankFacts(node, device.type, name, free, found, timeout, problems, settings)


def _census(model: object) -> Census:
    from torch.distributed.tensor import DTensor

    if isinstance(model, nn.Module):
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            # Under tensor or expert parallelism, their shapes are those of this rank's slices.
            raise PlanError("a sharded model cannot be counted. Give probe its name or its ModelArguments.")
        return take_census(model)
    # transformers takes seconds to import, and may be what is broken.
    from fsdp_factory.config.arguments import Arguments
    from fsdp_factory.models.adapters.inject import adapt
    from fsdp_factory.models.hf_files.hub import ModelSource
    from fsdp_factory.models.loader import build_skeleton

    args = Arguments.parse(model).model
    return take_census(adapt(build_skeleton(args, ModelSource(args)), args))
