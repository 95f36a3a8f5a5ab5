"""Tensor parallelism inside experts that are not dealt out: each is split as an MLP is."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.chain import chain, has_foreign_implementation
from fsdp_factory._base.compat.hf_models import activate_experts, has_post_expert_norm
from fsdp_factory._base.compat.names import require_names
from fsdp_factory.models.layers import projection_names
from fsdp_factory.ops.grouped import GroupSizes

from ..collectives import Group
from ..dry_run.dependence import gradients_by_rank, needed_along, split_by_need
from ..placement import Split, chunk_ranges
from .compute import GROUPED_FORWARDS, Routing, routing_arguments, run_experts


def split_inside_experts(experts: Any, degree: int) -> dict[str, Split]:
    """By parameter of the module. Empty if its experts cannot be split."""
    require_names("experts")
    if has_foreign_implementation(experts):
        return {}
    if any(True for child in experts.children() for _ in child.parameters()) or has_post_expert_norm(experts):
        return {}  # a norm, or an activation with weights, may span the features
    first, last = projection_names(experts)
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    width = getattr(experts, first).shape[outputs]
    # Small and positive, so that no clamp or ReLU hides a dependence.
    projected = torch.linspace(0.1, 0.9, width).unsqueeze(0).requires_grad_()
    with torch.enable_grad():
        active = activate_experts(experts, projected)
    by_rank = gradients_by_rank(active, [projected], degree)
    split = split_by_need([needed_along(gradient, 1) for (gradient,) in by_rank], outputs)
    if split is None or not all(
        _gives(experts, split.take(projected, tp_rank, 1), active[:, run.start : run.stop])
        for tp_rank, run in enumerate(chunk_ranges(active.shape[1], degree))
    ):
        return {}
    splits = {first: split, last: Split.even(inputs, active.shape[1], degree)}
    return splits | {f"{first}_bias": replace(split, dim=1)} if experts.has_bias else splits


def apply_split_experts(name: str, experts: Any, group: Group) -> None:
    """Grouped GEMMs, with LoRA and FP8 if the experts have them, and an all-reduce over `group`."""
    require_names("experts")
    chain(experts).replace(name, functools.partial(_forward, experts, group), supersedes=GROUPED_FORWARDS)


def _gives(experts: Any, projected: Tensor, expected: Tensor) -> bool:
    try:
        return torch.allclose(activate_experts(experts, projected), expected)
    except RuntimeError:
        return False


def _forward(experts: Any, group: Group, *args: Any, **kwargs: Any) -> Tensor:
    hidden, chosen, weights = routing_arguments(args, kwargs)
    routing = Routing(chosen, len(experts.down_proj))
    rows = run_experts(
        experts, routing.spread(hidden), GroupSizes(routing.counts), with_last_bias=group.rank == 0
    )
    return group.all_reduce(routing.combine(experts, rows, weights)).to(hidden.dtype)
