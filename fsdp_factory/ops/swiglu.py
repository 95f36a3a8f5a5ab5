"""silu(gate) x up, given as two tensors, or as one whose first half is the gate."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import ascend


def reference(*projected: Tensor) -> Tensor:
    gate, up = _apart(projected)
    return F.silu(gate) * up


def fused(*projected: Tensor) -> Tensor:
    if not ascend.has(projected[0]):
        return _SwiGLU.apply(*_apart(projected))
    if not ascend.within_limits("npu_swiglu", {"at most 8 dimensions": projected[0].ndim <= 8}):
        return reference(*projected)
    return ascend.ops().npu_swiglu(projected[0] if len(projected) == 1 else torch.cat(projected, -1), -1)


class _SwiGLU(torch.autograd.Function):
    """Computes the activation again in backward, which saves a quarter of what an MLP keeps."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def _apart(projected: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return projected[0].chunk(2, -1) if len(projected) == 1 else projected
