"""Moving a run's state to the host, so that a sampler can have the device, and back."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdp_factory._base.compat.torch_dtensor import local_of, rebind
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.errors import PlanError
from .checkpoint.optimizer import unwrapped
from .checkpoint.record import Run, as_list


class Sleep:
    """Each tensor stays the object that it was, so that optimizers and users still hold the right one."""

    def __init__(self, run: Run) -> None:
        self._run, self._refusals = run, ExitStack()
        self._moved: list[Tensor] = []

    @torch.inference_mode(False)
    @torch.no_grad()
    def begin(self, optimizer: Any) -> None:
        sharded, device = self._run.sharded, self._run.mesh.device
        optimizers = list(map(unwrapped, as_list(optimizer)))
        if odd := [own for own in optimizers if not isinstance(own, torch.optim.Optimizer)]:
            raise PlanError(f"sleep takes the model's optimizer, and not a {type(odd[0]).__name__}.")
        if not sharded.is_asleep:
            sharded.require_idle("sleep")
        sharded.is_asleep = True
        for each in optimizers:
            self._refusals.enter_context(each.register_step_pre_hook(lambda *_: sharded.require_awake()))
        for tensor in self._tensors(optimizers):
            if not (own := local_of(tensor)).is_cpu:
                self._moved.append(tensor)
                _move(
                    tensor, torch.empty_like(own, device="cpu", pin_memory=True).copy_(own, non_blocking=True)
                )
        if device.type != "cpu":
            torch.accelerator.synchronize()
            sharded.follow_shards()
            torch.get_device_module(device).empty_cache()

    @torch.inference_mode(False)
    @torch.no_grad()
    def end(self) -> None:
        """If the device has no room yet, it can be called again."""
        while self._moved:
            tensor = self._moved[-1]
            _move(tensor, local_of(tensor).to(self._run.mesh.device, non_blocking=True))
            self._moved.pop()
        self._run.sharded.follow_shards()
        self._run.sharded.is_asleep = False
        self._refusals.close()

    def _tensors(self, optimizers: list[Any]) -> Iterator[Tensor]:
        for parameter in self._run.shards.parameters.values():
            yield from tensors_in([parameter, parameter.grad])
        yield from tensors_in([list(own.state.values()) for own in optimizers])


def _move(tensor: Tensor, values: Tensor) -> None:
    if isinstance(tensor, DTensor):
        rebind(tensor, values.detach())
    else:
        tensor.data = values
