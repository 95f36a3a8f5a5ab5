"""Random numbers that agree where ranks compute the same thing, and differ where they do not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, wrap_forward

from .collectives import Group
from .mesh import Mesh


def seed_each_forward(model: PreTrainedModel, mesh: Mesh) -> None:
    """Ranks that share a batch follow the first one's seed. Data ranks differ even when seeded alike."""

    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not (model.training or torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        group, seed = mesh.batch, draw_seed()
        if group.size > 1:
            seed = int(group.all_reduce(torch.tensor(seed * (group.rank == 0), device=mesh.device)))
        with seeded(seed + mesh.dp_rank, mesh.device):
            return forward(*args, **kwargs)

    if mesh.sizes.world > 1:
        wrap_forward(model, run)


def broadcast_rng_state(group: Group, device: torch.device) -> None:
    """All take over its generators' states."""
    owners: list[Any] = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    for owner in owners if group.size > 1 else ():
        owner.set_rng_state(group.all_gather(owner.get_rng_state().to(device)[None], 0)[0].cpu().clone())


class LocalRNG:
    """For a stretch in which peers compute different things, such as their own heads.

    Their masks should differ there, and may differ in size, which must not put the shared stream out of step.
    The methods serve as forward pre-hooks.
    """

    def __init__(self, mp_rank: int, device: torch.device) -> None:
        self._mp_rank, self._device = mp_rank, device
        self._restore: Callable[[], None] | None = None

    def enter(self, module: nn.Module, *_: Any) -> None:
        if module.training and self._restore is None:
            self._restore = reseed(draw_seed() + self._mp_rank, self._device)

    def leave(self, *_: Any) -> None:
        if self._restore:
            self._restore()
        self.forget()

    def forget(self, *_: Any) -> None:
        """An error, or a recomputation that stops early, leaves a stretch open. Its caller has restored."""
        self._restore = None


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    restore = reseed(seed, device)
    try:
        yield
    finally:
        restore()


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def reseed(seed: int, device: torch.device) -> Callable[[], None]:
    """Returns what undoes it."""
    accelerator: Any = None if device.type == "cpu" else torch.get_device_module(device)
    host_state: Tensor = torch.get_rng_state()
    device_state = accelerator and accelerator.get_rng_state()
    torch.default_generator.manual_seed(seed)
    if accelerator:
        accelerator.manual_seed(seed)

    def restore() -> None:
        torch.set_rng_state(host_state)
        if accelerator:
            accelerator.set_rng_state(device_state)

    return restore
