"""Tensor parallelism inside experts that are not dealt out: each is split as an MLP is."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.compat.hf_models import activate_experts, has_post_expert_norm
from fsdp_factory._base.compat.names import require_names
from fsdp_factory.models.layers import projection_names
from fsdp_factory.ops.grouped import Groups

from ..collectives import Peers
from ..dry_run.dependence import gradients_by_way, needed_along, split_by_need
from ..placement import Split, chunks
from .compute import Routing, routing_arguments, run_experts


def split_inside_experts(experts: Any, ways: int) -> dict[str, Split]:
    """By parameter of the module. Empty if its experts cannot be split."""
    require_names("experts")
    if any(True for child in experts.children() for _ in child.parameters()) or has_post_expert_norm(experts):
        return {}  # a norm, or an activation with weights, may span the features
    first, last = projection_names(experts)
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    width = getattr(experts, first).shape[outputs]
    # Small and positive, so that no clamp or ReLU hides a dependence.
    projected = torch.linspace(0.1, 0.9, width).unsqueeze(0).requires_grad_()
    with torch.enable_grad():
        active = activate_experts(experts, projected)
    by_way = gradients_by_way(active, [projected], ways)
    split = split_by_need([needed_along(gradient, 1) for (gradient,) in by_way], outputs)
    if split is None or not all(
        _gives(experts, split.take(projected, way, 1), active[:, run.start : run.stop])
        for way, run in enumerate(chunks(active.shape[1], ways))
    ):
        return {}
    splits = {first: split, last: Split.even(inputs, active.shape[1], ways)}
    return splits | {f"{first}_bias": replace(split, dim=1)} if experts.has_bias else splits


def apply_split_experts(experts: Any, peers: Peers) -> None:
    require_names("experts")
    experts.forward = functools.partial(_forward, experts, peers)


def _gives(experts: Any, projected: Tensor, expected: Tensor) -> bool:
    try:
        return torch.allclose(activate_experts(experts, projected), expected)
    except RuntimeError:
        return False


def _forward(experts: Any, peers: Peers, *args: Any, **kwargs: Any) -> Tensor:
    hidden, chosen, weights = routing_arguments(args, kwargs)
    routing = Routing(chosen, len(experts.down_proj))
    rows = run_experts(
        experts, routing.spread(hidden), Groups(routing.counts), with_last_bias=peers.rank == 0
    )
    return peers.sum(routing.combine(experts, rows, weights)).to(hidden.dtype)
