"""Running a module's experts on tokens that are sorted by expert, for every layout of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.hf_models import activate_experts, normalize_experts
from ...models.layers import projection_names

_ALIGNMENT = 16
"""Bytes to which grouped products need their rows aligned."""
LOW_RANK = "_fsdp_factory_low_rank"
"""The attribute under which experts find PEFT's wrapper for each of their matrices."""


@dataclass(frozen=True)
class Routing:
    """Each token's copies, one for each expert that it chose, sorted by expert."""

    chosen: Tensor
    order: Tensor
    counts: Tensor

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int) -> "Routing":
        return cls(chosen, chosen.flatten().argsort(stable=True), count_tokens(chosen, expert_count))

    def spread(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self.order // self.chosen.shape[1])

    def combine(self, experts: Any, rows: Tensor, weights: Tensor) -> Tensor:
        """A plain sum in a fixed order: with atomic adds, a recomputed layer could route otherwise."""
        rows = normalize_experts(experts, unsort(rows, self.order), self.chosen.flatten())
        return (rows.view(*weights.shape, rows.shape[1]) * weights.unsqueeze(2)).sum(1).to(rows.dtype)


def count_tokens(chosen: Tensor, expert_count: int) -> Tensor:
    """As `bincount`, which makes the host wait for the device."""
    flat = chosen.flatten().long()
    return flat.new_zeros(expert_count).scatter_add_(0, flat, torch.ones_like(flat))


def unsort(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy(0, order, rows)


def routing_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, chosen experts and their weights, under whatever names a model passes them."""
    hidden, *routing = (*args, *kwargs.values())
    chosen, weights = sorted(routing, key=Tensor.is_floating_point)
    return hidden, chosen, weights


def run_experts(
    experts: Any, rows: Tensor, counts: Tensor, sizes: list[int], grouped: bool, with_last_bias: bool = True
) -> Tensor:
    """`counts` has the number of rows of each expert that this rank holds, and `sizes` has it on the host."""
    first, last = projection_names(experts)

    def product(inputs: Tensor, weight: Tensor) -> Tensor:
        inputs = inputs.to(weight.dtype)
        is_aligned = all(size * weight.itemsize % _ALIGNMENT == 0 for size in weight.shape[1:])
        if grouped and len(inputs) and is_aligned:
            return F.grouped_mm(inputs, weight, offs=counts.cumsum(0, dtype=torch.int32))
        # An expert with no rows still takes part, so that it gets a gradient of zeros.
        return torch.cat([own @ matrix for own, matrix in zip(inputs.split(sizes), weight, strict=True)])

    def layer(name: str, inputs: Tensor, bias_factor: float) -> Tensor:
        weight = getattr(experts, name)
        outputs = product(inputs, weight if experts.is_transposed else weight.mT)
        for down, up, scale in _active_factors(experts, name, len(sizes)):
            outputs = outputs.add(product(product(inputs, down), up), alpha=scale)
        if not experts.has_bias:
            return outputs
        bias = getattr(experts, f"{name}_bias").repeat_interleave(counts, 0, output_size=len(inputs))
        return outputs.add(bias, alpha=bias_factor)

    return layer(last, activate_experts(experts, layer(first, rows, 1.0)), float(with_last_bias))


def _active_factors(experts: Any, name: str, count: int) -> Iterator[tuple[Tensor, Tensor, float]]:
    """LoRA's factors as [experts, inputs, rank] and [experts, rank, outputs], with their scale."""
    wrapper = vars(experts).get(LOW_RANK, {}).get(name)
    for adapter in wrapper.active_adapters if wrapper and not wrapper.disable_adapters else ():
        if adapter in wrapper.lora_A:
            down = wrapper.lora_A[adapter].weight.unflatten(0, (count, -1)).mT
            up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 1, 0).contiguous()
            yield down, up, wrapper.scaling[adapter]
