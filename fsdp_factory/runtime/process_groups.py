"""Process groups. They are never freed, and each takes device memory, so all models share them."""

import functools
from datetime import timedelta

import torch
import torch.distributed as dist

from fsdp_factory._base.errors import PlanError

from .watchdog import current_watchdog


def group_of(size: int, stride: int, device: torch.device, owner: str | None = None) -> dist.ProcessGroup:
    """This rank's group of `size` ranks that lie `stride` apart. All ranks must ask together.

    A communicator runs its collectives one after another, whatever their streams. So an axis whose traffic
    must not queue behind FSDP's prefetch names itself as the `owner`, and gets a group to itself.
    """
    return _group_of(dist.group.WORLD, size, stride if size > 1 else 1, device, owner)


@functools.cache
def _group_of(
    world: dist.ProcessGroup, size: int, stride: int, device: torch.device, owner: str | None
) -> dist.ProcessGroup:
    if size == world.size() and owner is None:
        return world
    watchdog = current_watchdog()
    members = torch.arange(world.size(), device="cpu").view(-1, size, stride).mT.flatten(0, 1).tolist()
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=watchdog.timeout, group_desc=owner)
    watchdog.cover([group])
    if size > 1 and device.type != "cpu":
        # Buffers come with a communicator's first use, which must not be when the memory is fullest.
        dist.all_reduce(values := torch.zeros(size, device=device), group=group)
        if owner:
            dist.all_to_all_single(torch.empty_like(values), values, group=group)
    return group


def new_host_group(timeout: timedelta) -> dist.ProcessGroup:
    """Of all ranks, over gloo."""
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise PlanError(
            "the hosts cannot reach one another over gloo, which downloads and checkpoints need. Set "
            f"GLOO_SOCKET_IFNAME to the network interface that joins them. gloo says: {error}"
        ) from error
