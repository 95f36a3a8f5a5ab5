"""Joining the ranks, and making them fail together."""

import atexit
import builtins
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.errors import PlanError, named
from . import hccl
from .backends import BACKENDS
from .device import choose_cpu, claim_device
from .process_groups import new_host_group, start_group
from .watchdog import current_watchdog, is_loss_of_rank

T = TypeVar("T")
_NOTHING = object()
_DIFFERENCES_SHOWN = 4
_LEAVING_SECONDS = 10
_LONGEST_DOWNLOAD = timedelta(days=1)


def join_ranks(timeout: float | None = None) -> torch.device:
    """Returns this rank's device, starting a process group unless one exists. Needs no launcher."""
    require_names("torch")
    device, limit = claim_device(), None if timeout is None else timedelta(seconds=timeout)
    if not dist.is_initialized():
        if device.type == "npu":
            hccl.set_timeouts(timeout)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            start_group(BACKENDS[device.type], limit)
        else:
            dist.init_process_group(BACKENDS[device.type], store=dist.HashStore(), rank=0, world_size=1)
        _leave_at_exit(device)
    watchdog = current_watchdog()
    if limit:
        watchdog.set_timeout(limit)
    return device


def join_local_ranks(folder: str, device_type: str) -> torch.device:
    """For a process of `LocalRanks`."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = choose_cpu() if device_type == "cpu" else claim_device()
    if device.type != device_type:
        raise PlanError(f"device={device_type!r}, but torch sees no such device. Use {device.type!r}.")
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(BACKENDS[device_type], store=store, rank=rank, world_size=size)
    _leave_at_exit(device)
    return device


def _leave_at_exit(device: torch.device) -> None:
    # A gloo thread that is still releasing its last tensors needs the GIL, and aborts the process if the
    # interpreter is gone by then. Nothing joins those threads, so give them their turn.
    atexit.register(time.sleep, 0.2)
    if device.type == "cpu":
        atexit.register(_destroy_groups)
        return

    # Destroying a communicator waits for the others. After an error here they wait in a collective, and the
    # launcher would not see this rank end. An exit status cannot be read, so the wait is bounded too.
    def destroy() -> None:
        is_leaving.wait()
        torch.accelerator.set_device_index(device.index)
        _destroy_groups()

    def leave() -> None:
        if not hasattr(sys, "last_value"):
            is_leaving.set()
            thread.join(_LEAVING_SECONDS)

    is_leaving, thread = threading.Event(), threading.Thread(target=destroy, daemon=True)
    thread.start()  # Python 3.12 starts none at exit
    atexit.register(leave)


def _destroy_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def together(device: torch.device, group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """If the block raises on any rank, it raises on all, with the real cause.

    Every rank must enter it, and no rank may leave a collective inside it unanswered.
    """
    try:
        yield
    except Exception as error:
        if not is_loss_of_rank(error):  # or it would wait for the same rank again
            _exchange(error, device, group)
        raise
    if failure := _exchange(None, device, group):
        raise failure


@contextmanager
def downloading(device: torch.device) -> Iterator[None]:
    """`together`, for work in which hosts may be hours apart. NCCL and HCCL would end such a wait."""
    if device.type == "cpu" or dist.get_world_size() == 1:
        with together(device):
            yield
    else:
        group = _download_group(dist.group.WORLD)
        with current_watchdog().ending_no_wait(), together(torch.device("cpu"), group):
            yield


@functools.lru_cache(maxsize=1)
def _download_group(world: object) -> dist.ProcessGroup:
    return new_host_group(_LONGEST_DOWNLOAD)


def require_agreement(own: Mapping[str, object] | None, subject: str = "arguments", fix: str = "") -> None:
    """Ranks that differ would hang, or train on each other's rows. One that gives None is not compared."""
    first = from_first_rank(own)
    own, differences = first if own is None else own, []
    for name in {**first, **own}:
        if (ours := own.get(name, _NOTHING)) != (theirs := first.get(name, _NOTHING)):
            differences.append(
                f"rank 0 has {_shown(name, theirs)} and rank {dist.get_rank()} has {_shown(name, ours)}"
            )
    everyones = from_all_ranks("; ".join(differences[:_DIFFERENCES_SHOWN]))
    if odd := [rank for rank, text in enumerate(everyones) if text]:
        others = f" It is not alone: see {named(odd[1:])}." if odd[1:] else ""
        raise PlanError(f"all ranks need the same {subject}, but {everyones[odd[0]]}.{others} {fix}".strip())


def _shown(name: str, value: object) -> str:
    return f"no {name}" if value is _NOTHING else f"{name}={value!r:.200}"


def from_all_ranks(value: T) -> list[T]:
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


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
    reports: list[Any] = [None] * dist.get_world_size(group)
    own_kind = PlanError if isinstance(error, PlanError) else type(error)
    dist.all_gather_object(reports, error and (dist.get_rank(), own_kind.__name__, str(error)), group)
    rank, kind, message = next(filter(None, reports))
    if kind == PlanError.__name__:
        return PlanError(f"on rank {rank}: {message}")
    builtin = getattr(builtins, kind, None)
    is_os_error = isinstance(builtin, type) and issubclass(builtin, OSError)
    return (OSError if is_os_error else RuntimeError)(f"on rank {rank}: {kind}: {message}")
