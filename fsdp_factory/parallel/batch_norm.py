"""Batch normalisation over the rows of all ranks. torch's own `SyncBatchNorm` does not run on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import chain
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory.models.structure import is_batch_norm
from .collectives import Group
from .layout import Layout
from .mesh import Mesh


def synchronized_norms(model: nn.Module, layout: Layout) -> list[str]:
    """An ignored module may run on some ranks only, so it cannot wait for the others."""
    norms = (name for name, module in model.named_modules() if is_batch_norm(module))
    return [name for name in norms if f"{name}.weight" not in layout.replicated]


def apply_batch_norm(model: nn.Module, layout: Layout, mesh: Mesh) -> None:
    synchronized = set(synchronized_norms(model, layout))
    for name, module in model.named_modules():
        if is_batch_norm(module):
            group, copies = (
                (mesh.stage, mesh.sizes.ranks_per_batch) if name in synchronized else (Group(None), 1)
            )
            chain(module).replace("batch_norm", functools.partial(_normalize, module, group, copies))


def _normalize(norm: Any, group: Group, copies: int, inputs: Tensor) -> Tensor:
    """`copies` of the ranks have each row. Statistics are fp32, as the running ones are."""
    values = inputs.float().movedim(1, -1)
    if norm.training or norm.running_mean is None:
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
