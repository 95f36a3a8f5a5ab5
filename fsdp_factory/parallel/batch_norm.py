"""Batch normalisation over the rows of all ranks. torch's own `SyncBatchNorm` does not run on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import chain
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory.models.structure import is_batch_norm
from .collectives import Group
from .mesh import Mesh


def apply_batch_norm(model: nn.Module, _: object, mesh: Mesh) -> None:
    for module in filter(is_batch_norm, model.modules()):
        chain(module).replace(
            "batch_norm", functools.partial(_normalize, module, mesh.stage, mesh.batch.size)
        )


def uses_batch_statistics(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


def _normalize(norm: Any, group: Group, copies: int, inputs: Tensor) -> Tensor:
    """`copies` of the ranks have each row. Statistics are fp32, as the running ones are."""
    values = inputs.float().movedim(1, -1)
    if uses_batch_statistics(norm):
        rows = values.flatten(0, -2)
        totals = group.all_reduce(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        variance = group.all_reduce((rows - mean).square().sum(0)) / count
        if norm.training and norm.track_running_stats and not is_in_backward():
            _track(norm, mean.detach(), variance.detach() * count / (count - copies).clamp(min=1))
    else:
        mean, variance = norm.running_mean, norm.running_var
    values = (values - mean) * (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        values = values * norm.weight
    if norm.bias is not None:
        values = values + norm.bias
    return values.movedim(-1, 1).to(inputs.dtype)


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    momentum = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(value.to(running.dtype), momentum)
