"""Ranks that share a batch: they must be given the same one, and each answers for all of it."""

import zlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.torch_internals import map_tensors, tensors_in
from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime.ranks import together
from .collectives import Group
from .mesh import Mesh

CHECKED_CALLS = 8
"""A wrong sampler shows at once, and each check makes the host wait for the device."""


def share_batches(model: nn.Module, _: object, mesh: Mesh) -> None:
    if mesh.batch.size > 1:
        chain(model).wrap("batch.input_grads", _with_full_input_gradients, mesh.batch)
        _check_first_batches(model, mesh)


def _with_full_input_gradients(group: Group, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    def averaged(tensor: Tensor) -> Tensor:
        """Each rank finds its own part of an input's gradient, and the caller expects all of it."""
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor = tensor.view_as(tensor)
            tensor.register_hook(lambda grad: group.all_reduce(grad) / group.size)
        return tensor

    args, kwargs = map_tensors(averaged, (args, kwargs))
    return forward(*args, **kwargs)


def _check_first_batches(model: nn.Module, mesh: Mesh) -> None:
    group, calls = mesh.batch, Counter[tuple[bool, bool]]()

    def checked(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        mode = (model.training, torch.is_grad_enabled())  # evaluation has a sampler of its own
        # Training under context parallelism waits for the device at each call anyway.
        if calls[mode] < CHECKED_CALLS or (mesh.sizes.cp > 1 and torch.is_grad_enabled()):
            check(args, kwargs)
            calls[mode] += 1
        return forward(*args, **kwargs)

    def check(args: Any, kwargs: dict[str, Any]) -> None:
        digest = 0
        for tensor in tensors_in((args, dict(sorted(kwargs.items())))):
            digest = zlib.crc32(_bytes(tensor), zlib.crc32(str(tensor.shape).encode(), digest))
        digests = group.all_gather(torch.tensor([digest], device=mesh.device), 0)
        with together(mesh.device):
            if (digests != digest).any():
                first = mesh.dp_rank * group.size
                raise PlanError(
                    f"ranks {first} to {first + group.size - 1} work as one (tp_size={mesh.sizes.tp}, "
                    f"cp_size={mesh.sizes.cp}) but got different batches. Choose rows by engine.dp_rank and "
                    "engine.dp_size, as engine.dataloader does, and seed any randomness in making them by "
                    "engine.dp_rank."
                )

    chain(model).wrap("batch.check", checked)


def _bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
