"""Rows that are sorted by group, each times its group's matrix. Weights are [groups, inputs, outputs]."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import ascend

_ALIGNMENT = 16
"""Bytes to which torch's grouped product needs its rows aligned."""
OVER_ROWS, OVER_THE_SUM = 0, 2
"""Ascend's `group_type`: which dimension of the product is grouped."""


def reference(rows: Tensor, weight: Tensor, sizes: Sequence[int]) -> Tensor:
    # A group with no rows still takes part, so that it gets a gradient of zeros.
    return torch.cat([own @ matrix for own, matrix in zip(rows.split(list(sizes)), weight, strict=True)])


def fused(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """`counts` has the groups' sizes, on the device."""
    if ascend.has(rows):
        if suits_ascend(weight.shape):
            return _OnAscend.apply(rows.contiguous(), weight, counts.cumsum(0))
    elif len(rows) and all(size * weight.itemsize % _ALIGNMENT == 0 for size in weight.shape[1:]):
        return F.grouped_mm(rows, weight, offs=counts.cumsum(0, dtype=torch.int32))
    return reference(rows, weight, counts.tolist())


def suits_ascend(weight_shape: Sequence[int]) -> bool:
    groups, *widths = weight_shape
    limits = {"at most 1,024 experts": groups <= 1024, "widths below 65,536": max(widths) < 65536}
    return ascend.within_limits("npu_grouped_matmul", limits)


def weight_gradient(rows: Tensor, grad: Tensor, ends: Tensor, like: Tensor) -> Tensor:
    """On Ascend, and laid out as the weight is, which spares autograd a copy."""
    if like.is_contiguous():
        return multiply_on_ascend(rows.T, grad, ends, OVER_THE_SUM)
    return multiply_on_ascend(grad.T, rows, ends, OVER_THE_SUM).mT


class _OnAscend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends)
        return multiply_on_ascend(rows, weight, ends, OVER_ROWS)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight, ends), grad = ctx.saved_tensors, grad.contiguous()
        return (
            multiply_on_ascend(grad, weight.mT, ends, OVER_ROWS) if ctx.needs_input_grad[0] else None,
            weight_gradient(rows, grad, ends, weight) if ctx.needs_input_grad[1] else None,
            None,
        )


def multiply_on_ascend(left: Tensor, right: Tensor, ends: Tensor, group_type: int, **scales: Any) -> Tensor:
    (product,) = ascend.ops().npu_grouped_matmul(
        [left], [right], group_list=ends, group_list_type=0, group_type=group_type, split_item=3, **scales
    )
    return product
