"""Running a module's experts on tokens that are sorted by expert, for every layout of its weights."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.hf_models import activate_experts, normalize_experts
from ...models.layers import projection_names

_ALIGNMENT = 16
"""Bytes to which grouped products need their rows aligned."""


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

    def layer(name: str, inputs: Tensor, bias_factor: float) -> Tensor:
        weight = getattr(experts, name)
        inputs, weight = inputs.to(weight.dtype), weight if experts.is_transposed else weight.mT
        if (
            grouped
            and len(inputs)
            and all(size * weight.itemsize % _ALIGNMENT == 0 for size in weight.shape[1:])
        ):
            outputs = F.grouped_mm(inputs, weight, offs=counts.cumsum(0, dtype=torch.int32))
        else:
            # An expert with no rows still takes part, so that it gets a gradient of zeros.
            outputs = torch.cat(
                [own @ matrix for own, matrix in zip(inputs.split(sizes), weight, strict=True)]
            )
        if not experts.has_bias:
            return outputs
        bias = getattr(experts, f"{name}_bias").repeat_interleave(counts, 0, output_size=len(inputs))
        return outputs.add(bias, alpha=bias_factor)

    return layer(last, activate_experts(experts, layer(first, rows, 1.0)), float(with_last_bias))
