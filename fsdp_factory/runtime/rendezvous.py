"""Starting the process group under a launcher.

torchrun keeps its store when it restarts the ranks. With `init_process_group` alone they would read the
addresses of their dead predecessors there, and hang. So each start gets keys of its own.
"""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from fsdp_factory._base.errors import named

_POLL_SECONDS = 0.01


def start_group(backend: str, timeout: timedelta | None) -> None:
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
