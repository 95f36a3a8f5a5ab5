"""Copying each token once for each expert that it chose, sorted by expert, and summing the copies again."""

from typing import Any, Protocol

import torch
from torch import Tensor

from . import ascend


class Permutation(Protocol):
    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Back in the tokens' order. With [tokens, choices] weights, each token's copies are summed."""


def reference(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Permutation]:
    """`chosen` is [tokens, choices]."""
    experts = chosen.flatten()
    order = (experts.float() if ascend.has(experts) else experts).argsort(
        stable=True
    )  # it sorts only floats fast
    rising = torch.arange(len(order), dtype=torch.int32, device=order.device)
    places = torch.empty_like(rising).scatter_(0, order, rising)
    return _Permute.apply(tokens, order, places, chosen.shape[1]), _ByOrder(order, places)


def fused(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Permutation]:
    limits = {
        "at most 512 choices for a token": chosen.shape[1] <= 512,
        "fewer than 16,777,215 choices in all": chosen.numel() < 2**24 - 1,
    }
    if not (ascend.has(tokens) and ascend.within_limits("npu_moe_token_permute", limits)):
        return reference(tokens, chosen)
    rows, places = ascend.ops().npu_moe_token_permute(tokens, chosen.int())
    return rows, _AscendPermutation(places)


class _Permute(torch.autograd.Function):
    """Gathers in both passes. Autograd would add atomically, so that no two runs on a GPU agreed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.copies = copies
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order // copies if copies > 1 else order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.index_select(0, *ctx.saved_tensors)
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None, None


class _ByOrder:
    def __init__(self, order: Tensor, places: Tensor) -> None:
        self._order, self._places = order, places

    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        rows = _Permute.apply(rows, self._places, self._order, 1)
        if weights is None:
            return rows
        # A plain sum in a fixed order: with atomic adds, a recomputed layer could route otherwise.
        return (rows.view(*weights.shape, rows.shape[1]) * weights.unsqueeze(2)).sum(1).to(rows.dtype)


class _AscendPermutation:
    def __init__(self, places: Tensor) -> None:
        self._places = places

    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        return ascend.ops().npu_moe_token_unpermute(rows, self._places, weights)
