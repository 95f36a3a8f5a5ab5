"""Grouped GEMMs on tokens that are sorted by expert, and TP inside experts, each split as an MLP is."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.chain import chain, has_foreign_implementation
from fsdp_factory._base.compat.hf_models import activate_experts, has_post_expert_norm, normalize_experts
from fsdp_factory._base.compat.names import require_names
from fsdp_factory.models.structure import FP8_MATMULS, projection_names
from fsdp_factory.ops import grouped, permutation
from fsdp_factory.ops.grouped import GroupSizes
from ..collectives import Group
from ..dry_run.proxy import gradients_by_rank, needed_along, split_by_need
from ..fsdp.units import require_gathered
from ..placement import Split, chunk_ranges

GROUPED_FORWARDS = ("kernel.experts", "fp8", "lora.experts")
"""The implementations that only call `run_experts`, so that any other that calls it may supersede them."""
LOW_RANK = "_fsdp_factory_low_rank"
"""The attribute under which experts find PEFT's wrapper for each of their matrices."""


class Routing:
    """Each token's copies, one for each expert that it chose, sorted by expert."""

    def __init__(self, chosen: Tensor, expert_count: int, is_fused: bool = True) -> None:
        self.permute = permutation.fused if is_fused else permutation.reference
        self._chosen, self.counts = chosen, count_tokens(chosen, expert_count)

    def spread(self, hidden: Tensor) -> Tensor:
        rows, self._permutation = self.permute(hidden, self._chosen)
        return rows

    def combine(self, experts: Any, rows: Tensor, weights: Tensor) -> Tensor:
        return self._permutation.restore(normalized(experts, rows, self.counts), weights)


def normalized(experts: Any, rows: Tensor, counts: Tensor, first: int = 0) -> Tensor:
    """The results of the experts from `first` on, after their norm if they have one."""
    if not has_post_expert_norm(experts):
        return rows
    numbers = torch.arange(first, first + len(counts), device=rows.device)
    return normalize_experts(experts, rows, for_each_row(numbers, counts, rows))


def count_tokens(chosen: Tensor, expert_count: int, copies: Tensor | None = None) -> Tensor:
    """As `bincount`, which makes the host wait for the device. An NPU adds int64 on its slow CPU."""
    ones = chosen.new_ones(chosen.numel(), dtype=torch.int32)
    if copies is not None:  # for how many each token stands
        ones = (ones.view(len(copies), -1) * copies[:, None].int()).flatten()
    return ones.new_zeros(expert_count).scatter_add_(0, chosen.flatten().long(), ones).long()


def for_each_row(by_run: Tensor, counts: Tensor, rows: Tensor) -> Tensor:
    if len(by_run) == 1:  # torch_npu's backward would read the one count on the host, and refuse a zero
        return by_run.expand(len(rows), *by_run.shape[1:])
    return by_run.repeat_interleave(counts, 0, output_size=len(rows))


def routing_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, chosen experts and their weights, under whatever names a model passes them."""
    hidden, *routing = (*args, *kwargs.values())
    chosen, weights = sorted(routing, key=Tensor.is_floating_point)
    return hidden, chosen, weights


def matrices(experts: Any, name: str) -> Tensor:
    """As [experts, inputs, outputs]."""
    weight = getattr(experts, name)
    return weight if experts.is_transposed else weight.mT


def run_experts(
    experts: Any, rows: Tensor, groups: GroupSizes, is_fused: bool = True, with_last_bias: bool = True
) -> Tensor:
    """`groups` has the rows of each expert that this rank holds."""
    first, last = projection_names(experts)

    def matmul(inputs: Tensor, weight: Tensor) -> Tensor:
        inputs = inputs.to(weight.dtype)
        return (
            grouped.fused(inputs, weight, groups)
            if is_fused
            else grouped.reference(inputs, weight, groups.sizes)
        )

    def layer(name: str, inputs: Tensor, bias_factor: float) -> Tensor:
        if multiply := vars(experts).get(FP8_MATMULS, {}).get(name):
            outputs = multiply(inputs, groups)
        else:
            outputs = matmul(inputs, matrices(experts, name))
        for down, up, scale in _active_factors(experts, name, len(groups.counts)):
            outputs = outputs.add(matmul(matmul(inputs, down), up), alpha=scale)
        if not experts.has_bias:
            return outputs
        return outputs.add(
            for_each_row(getattr(experts, f"{name}_bias"), groups.counts, inputs), alpha=bias_factor
        )

    return layer(last, activate_experts(experts, layer(first, rows, 1.0)), float(with_last_bias))


def _active_factors(experts: Any, name: str, count: int) -> Iterator[tuple[Tensor, Tensor, float]]:
    """LoRA's factors as [experts, inputs, rank] and [experts, rank, outputs], with their scale."""
    wrapper = vars(experts).get(LOW_RANK, {}).get(name)
    for adapter in wrapper.active_adapters if wrapper and not wrapper.disable_adapters else ():
        if adapter in wrapper.lora_A:
            down = wrapper.lora_A[adapter].weight.unflatten(0, (count, -1)).mT
            up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 1, 0).contiguous()
            if missing := grouped.padding(down, 2):
                down, up = F.pad(down, (0, missing)), F.pad(up, (0, 0, 0, missing))
            yield down, up, wrapper.scaling[adapter]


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
    require_gathered(experts)
    hidden, chosen, weights = routing_arguments(args, kwargs)
    routing = Routing(chosen, len(experts.down_proj))
    rows = run_experts(
        experts, routing.spread(hidden), GroupSizes(routing.counts), with_last_bias=group.rank == 0
    )
    return group.all_reduce(routing.combine(experts, rows, weights)).to(hidden.dtype)
