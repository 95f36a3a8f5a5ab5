"""A router's balance loss over the batches of all data ranks.

It is a product of two means, so the average of each rank's own would be a different loss.
"""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory.parallel.mesh import Mesh

FUNCTION_NAME = "load_balancing_loss_func"


def global_balance_loss(
    gate_logits: Sequence[Tensor] | None,
    num_experts: int,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
    *,
    mesh: Mesh,
    counts: bool = True,
) -> Tensor | int:
    """Has the value of the global loss, and a gradient whose mean over the data ranks is the global one."""
    if not isinstance(gate_logits, tuple):
        return 0
    if not counts:  # this rank's rows only keep it in step
        attention_mask = gate_logits[0].new_zeros(1, len(gate_logits[0]))
    elif attention_mask is not None:  # in generation it also covers the cached tokens
        attention_mask = attention_mask[:, -(len(gate_logits[0]) // len(attention_mask)) :]
    return _balance_loss(
        gate_logits, num_experts, top_k, attention_mask, mesh.sum_over_data_ranks, mesh.dp_size
    )


def find_balance_loss(model: PreTrainedModel) -> ModuleType | None:
    """The Python module whose balance loss the model calls, if that gives the same numbers as ours."""
    modules = (sys.modules.get(cls.__module__) for cls in type(model).__mro__)
    module = next((module for module in modules if hasattr(module, FUNCTION_NAME)), None)
    return module if module and _agrees(getattr(module, FUNCTION_NAME)) else None


def _balance_loss(
    gate_logits: Sequence[Tensor],
    num_experts: int,
    top_k: int,
    mask: Tensor | None,
    sum_over_ranks: Callable[[Tensor], Tensor],
    ranks: int,
) -> Tensor:
    picks = probability = rows = gate_logits[0].new_zeros((), dtype=torch.float32)
    for logits in gate_logits:
        weights = logits.softmax(-1)
        counted = (
            weights.new_ones(len(weights), dtype=torch.float32) if mask is None else mask.flatten().float()
        )
        chosen = weights.topk(top_k).indices.flatten()
        picks = picks + counted.new_zeros(num_experts).scatter_add_(
            0, chosen, counted.repeat_interleave(top_k)
        )
        probability = probability + (weights.float() * counted.unsqueeze(1)).sum(0)
        rows = rows + counted.sum()
    totals = sum_over_ranks(torch.cat([picks, probability, rows[None]]).detach())
    all_picks, all_probability, all_rows = totals.split([num_experts, num_experts, 1])
    of_all = all_probability + ranks * (probability - probability.detach())
    return num_experts * (all_picks * of_all / all_rows.clamp(min=1).square()).sum()


def _agrees(function: Callable[..., Tensor]) -> bool:
    logits = tuple(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0)))
    try:
        return all(
            torch.allclose(function(logits, 4, 2, mask), _balance_loss(logits, 4, 2, mask, Tensor.detach, 1))
            for mask in (None, torch.tensor([[1, 1, 0], [0, 1, 1]]))
        )
    except Exception:
        return False
