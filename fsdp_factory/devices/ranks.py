"""Joining the ranks, and making them fail together."""

import atexit
import builtins
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ..errors import PlanError
from .selection import BACKENDS, claim_device


def join_ranks() -> torch.device:
    """Returns this rank's device, starting a process group unless one exists. Needs no launcher."""
    device = claim_device()
    if not dist.is_initialized():
        launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        alone: dict[str, Any] = {} if launched else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(BACKENDS[device.type], **alone)
        atexit.register(_leave)
    return device


def join_local_ranks(folder: str, device_type: str) -> torch.device:
    """For a process of `LocalRanks`."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu") if device_type == "cpu" else claim_device()
    if device.type != device_type:
        raise PlanError(f"device={device_type!r}, but torch sees no such device. Use {device.type!r}.")
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(BACKENDS[device_type], store=store, rank=rank, world_size=size)
    atexit.register(_leave)
    return device


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # A gloo thread that is still releasing its last tensors needs the GIL, and aborts the process if the
    # interpreter is gone by then. Nothing joins those threads, so give them their turn.
    time.sleep(0.2)


@contextmanager
def together(device: torch.device, group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """If the block raises on any rank, it raises on all, with the real cause.

    Every rank must enter it, and no rank may leave a collective inside it unanswered.
    """
    try:
        yield
    except Exception as error:
        _exchange(error, device, group)
        raise
    if failure := _exchange(None, device, group):
        raise failure


def require_agreement(settings: Mapping[str, object]) -> None:
    """Ranks with different settings would hang, or train on each other's rows."""
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, dict(settings))
    for rank, theirs in enumerate(everyones):
        for name, value in everyones[0].items():
            if theirs[name] != value:
                raise PlanError(
                    f"all ranks need the same arguments, but rank 0 has {name}={value!r} and rank {rank} has "
                    f"{name}={theirs[name]!r}."
                )


def from_first_rank(value: Any) -> Any:
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values, src=0)
    return values[0]


def _exchange(
    error: Exception | None, device: torch.device, group: dist.ProcessGroup | None
) -> Exception | None:
    if not dist.is_initialized():
        return None
    failures = torch.tensor(int(error is not None), dtype=torch.int32, device=device)
    dist.all_reduce(failures, group=group)
    if not failures.item():
        return None
    # Exceptions do not all survive pickling, so their words travel in their place.
    reports: list[Any] = [None] * dist.get_world_size()
    own_kind = PlanError if isinstance(error, PlanError) else type(error)
    dist.all_gather_object(reports, None if error is None else (own_kind.__name__, str(error)), group)
    rank, (kind, message) = next((rank, report) for rank, report in enumerate(reports) if report)
    if kind == PlanError.__name__:
        return PlanError(f"on rank {rank}: {message}")
    builtin = getattr(builtins, kind, None)
    is_os_error = isinstance(builtin, type) and issubclass(builtin, OSError)
    return (OSError if is_os_error else RuntimeError)(f"on rank {rank}: {kind}: {message}")
