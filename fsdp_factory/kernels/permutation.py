"""Copying each token once for each expert that it chose, sorted by expert, and summing the copies again."""

from typing import Protocol

import torch
from torch import Tensor

from . import ascend


class Permutation(Protocol):
    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Back in the tokens' order. With [tokens, choices] weights, each token's copies are summed."""


def reference(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Permutation]:
    """`chosen` is [tokens, choices]."""
    order = chosen.flatten().argsort(stable=True)
    return tokens.index_select(0, order // chosen.shape[1]), _ByOrder(order)


def fused(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Permutation]:
    limits = {
        "at most 512 choices for a token": chosen.shape[1] <= 512,
        "fewer than 16,777,215 choices in all": chosen.numel() < 2**24 - 1,
    }
    if not (ascend.has(tokens) and ascend.within_limits("npu_moe_token_permute", limits)):
        return reference(tokens, chosen)
    rows, places = ascend.ops().npu_moe_token_permute(tokens, chosen.int())
    return rows, _OnAscend(places)


class _ByOrder:
    def __init__(self, order: Tensor) -> None:
        self._order = order

    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        rows = torch.empty_like(rows).index_copy(0, self._order, rows)
        if weights is None:
            return rows
        # A plain sum in a fixed order: with atomic adds, a recomputed layer could route otherwise.
        return (rows.view(*weights.shape, rows.shape[1]) * weights.unsqueeze(2)).sum(1).to(rows.dtype)


class _OnAscend:
    def __init__(self, places: Tensor) -> None:
        self._places = places

    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        return ascend.ops().npu_moe_token_unpermute(rows, self._places, weights)
