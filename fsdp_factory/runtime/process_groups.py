"""Process groups. They are never freed, and each takes device memory, so all models share them."""

import functools
import secrets
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_factory._base.errors import PlanError, named
from .watchdog import current_watchdog

LINKS = "links"
"""Begins the owner of a group that is for sends and receives, of which its ranks make unequally many."""
HOSTS = "hosts"
"""Ends the owner of a group that is for CPU tensors, beside accelerators."""


def group_of(size: int, stride: int, device: torch.device, owner: str | None = None) -> dist.ProcessGroup:
    """This rank's group of `size` ranks that lie `stride` apart. All ranks must ask together.

    A communicator runs its collectives one after another, whatever their streams. So an axis whose traffic
    must not queue behind FSDP's prefetch names itself as the `owner`, and gets a group to itself.
    """
    return _strided_group(dist.group.WORLD, size, stride, device, owner)


@functools.cache
def _strided_group(world: Any, size: int, stride: int, device: torch.device, owner: str | None) -> Any:
    return group_among(
        torch.arange(world.size(), device="cpu").view(-1, size, stride).mT.flatten(0, 1), device, owner
    )


def group_among(members: Tensor, device: torch.device, owner: str | None = None) -> Any:
    """This rank's, if it is in one of the groups that are the rows of `members`."""
    return _group_among(dist.group.WORLD, tuple(map(tuple, members.tolist())), device, owner)


@functools.cache
def _group_among(
    world: dist.ProcessGroup, members: tuple[tuple[int, ...], ...], device: torch.device, owner: str | None
) -> dist.ProcessGroup | None:
    if (size := len(members[0])) == world.size() and owner is None:
        return world
    watchdog, backend = current_watchdog(), "gloo" if owner and owner.endswith(HOSTS) else None
    group, _ = dist.new_subgroups_by_enumeration(
        list(map(list, members)), timeout=watchdog.timeout, backend=backend, group_desc=owner
    )
    if not any(world.rank() in own for own in members):
        return None
    watchdog.cover([group], counts_alike=not (owner and owner.startswith(LINKS)))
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


def host_group(device: torch.device) -> Any:
    """Of all ranks, for what hosts tell one another in a step. All must ask together the first time."""
    return dist.group.WORLD if device.type == "cpu" else _host_group(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _host_group(world: object) -> dist.ProcessGroup:
    watchdog = current_watchdog()
    watchdog.cover([group := new_host_group(watchdog.timeout)])
    return group


_POLL_SECONDS = 0.01


def start_group(backend: str, timeout: timedelta | None) -> None:
    """Under a launcher. Each start gets keys of its own in the store.

    torchrun keeps its store when it restarts the ranks. With `init_process_group` alone they would read the
    addresses of their dead predecessors there, and hang.
    """
    limit = timeout or dist.default_pg_timeout
    # torch_npu_run serves another kind of store, and steers the ranks to it by replacing this very name.
    shared, rank, size = next(dist.distributed_c10d.rendezvous("env://", timeout=limit))
    lobby = dist.PrefixStore("fsdp-factory/lobby", shared)
    start = _admit(lobby, size, limit) if rank == 0 else _enter(lobby, rank, size, limit)
    store = dist.PrefixStore(f"default_pg/{start}", shared)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _admit(lobby: dist.Store, size: int, limit: timedelta) -> str:
    """Names this start, and tells each rank under its ticket. A predecessor's ticket is never redeemed."""
    start, deadline = secrets.token_hex(8), time.monotonic() + limit.total_seconds()
    while absent := _absent(lobby, start, size):
        if time.monotonic() > deadline:
            raise _not_come(absent)
        for rank in absent:
            if lobby.check([f"ticket/{rank}"]):
                lobby.set(lobby.get(f"ticket/{rank}").decode(), start)
        time.sleep(_POLL_SECONDS * (1 + size / 100))
    lobby.set(f"{start}/all", "")
    return start


def _enter(lobby: dist.Store, rank: int, size: int, limit: timedelta) -> str:
    start, ticket = None, secrets.token_hex(8)
    lobby.set(f"ticket/{rank}", ticket)
    try:
        lobby.wait([ticket], limit)
        lobby.set(f"{(start := lobby.get(ticket).decode())}/{rank}", "")
        lobby.wait([f"{start}/all"], limit)
    except dist.DistStoreError as error:
        raise _not_come((start and _absent(lobby, start, size)) or [0]) from error
    return start


def _absent(lobby: dist.Store, start: str, size: int) -> list[int]:
    return [rank for rank in range(1, size) if not lobby.check([f"{start}/{rank}"])]


def _not_come(ranks: list[int]) -> Exception:
    return dist.DistStoreError(
        f"{named(ranks)} did not come to ModelFactory.create within the timeout. "
        "Call it on all ranks, and raise `timeout` if some have long work to do before it."
    )
