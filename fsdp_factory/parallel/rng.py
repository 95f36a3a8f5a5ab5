"""Random numbers that agree where ranks compute the same thing, and differ where they do not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Forward, chain
from .collectives import Group
from .forward_context import current_context
from .mesh import Mesh


def seed_each_forward(model: PreTrainedModel, _: object, mesh: Mesh) -> None:
    """Ranks that share a batch follow the first one's seed. Data ranks differ even when seeded alike."""

    def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not (model.training or torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        seed = mesh.of_each_batch(draw_seed())[mesh.dp_rank][0] if mesh.batch.size > 1 else draw_seed()
        with seeded(seed + mesh.dp_rank, mesh.device):
            return forward(*args, **kwargs)

    if mesh.stage.size > 1:
        chain(model).wrap("rng", run)


def broadcast_rng_state(group: Group, device: torch.device) -> None:
    """All take over its generators' states."""
    owners: list[Any] = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    for owner in owners if group.size > 1 else ():
        owner.set_rng_state(group.all_gather(owner.get_rng_state().to(device)[None], 0)[0].cpu().clone())


class LocalRNG:
    """For a TP region or SP span, in which the ranks have their own heads or tokens: Megatron's RNG tracker.

    Dropout masks should differ there, and may differ in size, which must not put the shared RNG state out of
    step. The methods serve as forward pre-hooks.
    """

    def __init__(self, tp_rank: int, device: torch.device) -> None:
        self._tp_rank, self._device = tp_rank, device

    def enter(self, module: nn.Module, *_: Any) -> None:
        if module.training and self not in (open_ones := current_context().rng):
            open_ones[self] = reseed(draw_seed() + self._tp_rank, self._device)

    def leave(self, *_: Any) -> None:
        if restore := current_context().rng.pop(self, None):
            restore()

    def forget(self, *_: Any) -> None:
        """A recomputation that stops early leaves a region open. Its caller has restored the state."""
        current_context().rng.pop(self, None)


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
