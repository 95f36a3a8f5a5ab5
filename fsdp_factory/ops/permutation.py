"""Copying each token once for each expert that it chose, sorted by expert, and summing the copies again."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from . import ascend


class Permutation(Protocol):
    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Back in the tokens' order. With [tokens, choices] weights, each token's copies are summed."""


def reference(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Permutation]:
    """`chosen` is [tokens, choices]."""
    order = Order(chosen)
    return order.spread(tokens), order


def fused(tokens: Tensor, chosen: Tensor) -> tuple[Tensor, Permutation]:
    limits = {
        "at most 512 choices for a token": chosen.shape[1] <= 512,
        "fewer than 16,777,215 choices in all": chosen.numel() < 2**24 - 1,
    }
    if not (ascend.has(tokens) and ascend.within_limits("npu_moe_token_permute", limits)):
        return reference(tokens, chosen)
    rows, places = ascend.ops().npu_moe_token_permute(tokens, chosen.int())
    return rows, _AscendPermutation(places)


class Order:
    """A row for each of the tokens' choices, sorted by what they chose.

    With `count`, only so many choices are real. The others hold `absent`, which is larger than any real one.
    All passes gather. Autograd would add atomically, so that no two runs on a GPU agreed.
    """

    def __init__(self, chosen: Tensor, count: int | None = None, absent: int = 0) -> None:
        self._choice_of_row = _argsort(chosen.flatten())[:count]
        self.token_of_row = self._choice_of_row // chosen.shape[1]
        self._rows_by_token, (self._tokens, self._choices) = _argsort(self._choice_of_row), chosen.shape
        if count is None:
            self._starts = torch.arange(len(chosen), device=chosen.device) * self._choices
        else:
            self._starts = (real := (chosen != absent).sum(1)).cumsum(0) - real

    def spread(self, tokens: Tensor) -> Tensor:
        return _Spread.apply(tokens, self)

    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        by_row = None if weights is None else weights.flatten().gather(0, self._choice_of_row)
        return _Sum.apply(rows, by_row, self)

    def sum(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Of each token's rows, in one kernel that writes nothing else."""
        if not rows.numel():
            return rows.new_zeros(self._tokens, rows.shape[1])
        if ascend.has(rows):  # where no choice is absent
            weighted = rows if weights is None else rows * weights[:, None]
            by_token = weighted.index_select(0, self._rows_by_token).unflatten(0, (-1, self._choices))
            return by_token.sum(1).to(rows.dtype)
        weights = None if weights is None else weights.detach()[self._rows_by_token].to(rows.dtype)
        return F.embedding_bag(
            self._rows_by_token, rows.detach(), self._starts, mode="sum", per_sample_weights=weights
        )


def _argsort(values: Tensor) -> Tensor:
    is_exact = len(values) <= 2**24
    return (values.float() if ascend.has(values) and is_exact else values).argsort(
        stable=True
    )  # faster there


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Order) -> Tensor:
        ctx.order = order
        return tokens.index_select(0, order.token_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.order.sum(grad), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, order: Order) -> Tensor:
        # With something saved here, every rank recomputes the same collectives, whatever follows.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, order.token_of_row)
        return order.sum(rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weights, token_of_row = ctx.saved_tensors
        grad = grad.index_select(0, token_of_row)
        grad_weights = None if rows is None else (grad * rows).sum(1, dtype=weights.dtype)
        return grad if weights is None else grad.mul_(weights[:, None]), grad_weights, None


class _AscendPermutation:
    def __init__(self, places: Tensor) -> None:
        self._places = places

    def restore(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        return ascend.ops().npu_moe_token_unpermute(rows, self._places, weights)
