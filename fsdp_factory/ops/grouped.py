"""Rows that are sorted by group, each times its group's matrix. Weights are [groups, inputs, outputs]."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import ascend

_ALIGNMENT = 16
"""Bytes to which torch's grouped GEMM needs its rows aligned."""
_MOST_GROUPS = 1023
"""Of that matmul, on CUDA."""
OVER_ROWS, OVER_THE_SUM = 0, 2
"""Ascend's `group_type`: which dimension of the matmul is grouped."""


class GroupSizes:
    """Runs of rows, one for each matrix of a stack."""

    def __init__(self, counts: Tensor, sizes: Sequence[int] | None = None) -> None:
        self.counts, self._sizes = counts, sizes

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The counts, on the host."""
        return self.counts.tolist() if self._sizes is None else list(self._sizes)

    @functools.cached_property
    def ends(self) -> Tensor:
        """In int32. An NPU would sum int64 on its slow CPU."""
        return self.counts.int().cumsum(0, dtype=torch.int32)


def reference(rows: Tensor, weight: Tensor, sizes: Sequence[int]) -> Tensor:
    # A group with no rows still takes part, so that it gets a gradient of zeros.
    return torch.cat([own @ matrix for own, matrix in zip(rows.split(list(sizes)), weight, strict=True)])


def fused(rows: Tensor, weight: Tensor, groups: GroupSizes) -> Tensor:
    if ascend.has(rows):
        if suits_ascend(weight.shape):
            return _AscendGroupedGEMM.apply(rows.contiguous(), weight, groups.ends.long())
    elif len(rows) and len(weight) <= _MOST_GROUPS and not any(padding(weight, dim) for dim in (1, 2)):
        if weight.requires_grad and torch.is_grad_enabled() and skips_empty_groups(weight.device):
            weight, is_empty = weight.view_as(weight), groups.counts[:, None, None] == 0
            weight.register_hook(lambda grad: grad.masked_fill(is_empty, 0))
        return F.grouped_mm(rows, weight, offs=groups.ends)
    return reference(rows, weight, groups.sizes)


def padding(weight: Tensor, dim: int) -> int:
    """By how much that dimension is too short for torch's grouped GEMM."""
    return -weight.shape[dim] % (_ALIGNMENT // weight.itemsize)


def has_cuda_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Without one, torch's grouped GEMM is a loop."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def skips_empty_groups(device: torch.device) -> bool:
    """Whether their gradients are left as the memory was (pytorch issue 172439)."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 10


def suits_ascend(weight_shape: Sequence[int]) -> bool:
    groups, *widths = weight_shape
    limits = {"at most 1,024 experts": groups <= 1024, "widths below 65,536": max(widths) < 65536}
    return ascend.within_limits("npu_grouped_matmul", limits)


def weight_gradient(rows: Tensor, grad: Tensor, ends: Tensor, like: Tensor) -> Tensor:
    """On Ascend, and laid out as the weight is, which spares autograd a copy."""
    if like.is_contiguous():
        return multiply_on_ascend(rows.T, grad, ends, OVER_THE_SUM)
    return multiply_on_ascend(grad.T, rows, ends, OVER_THE_SUM).mT


class _AscendGroupedGEMM(torch.autograd.Function):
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
    (matmul,) = ascend.ops().npu_grouped_matmul(
        [left], [right], group_list=ends, group_list_type=0, group_type=group_type, split_item=3, **scales
    )
    return matmul
