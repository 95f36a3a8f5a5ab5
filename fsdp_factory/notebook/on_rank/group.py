"""The process group, which is there from the start and stays."""

import atexit
from typing import Any

import torch
import torch.distributed as dist

from ...devices.ranks import join_local_ranks
from ...devices.selection import device_type
from ...errors import PlanError


def join_for_good(folder: str, wanted: str) -> torch.device:
    """A script's own calls to start and end the group then leave it as it is."""
    device, destroy = join_local_ranks(folder, wanted or device_type()), dist.destroy_process_group

    def init_process_group(backend: str | None = None, *_: Any, **__: Any) -> None:
        if backend and str(dist.get_backend()) not in backend.lower():
            raise PlanError(
                f"the ranks already have a {dist.get_backend()} group, and not {backend}. "
                "Choose with --device when you start them."
            )

    def destroy_process_group(group: Any = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    vars(dist).update(init_process_group=init_process_group, destroy_process_group=destroy_process_group)
    atexit.register(vars(dist).update, destroy_process_group=destroy)
    return device
