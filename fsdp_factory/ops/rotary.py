"""Rotary position embedding.

The inputs are [rows, heads, tokens, features] or [rows, tokens, heads, features]. The tables have their
dtype, broadcast to them, have one entry for all heads, and get no gradient. A feature's partner lies half the
width away, or with `interleaved`, beside it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import ascend


def reference(inputs: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    first, second = _partners(inputs, interleaved)
    turned = torch.stack([-second, first], -1 if interleaved else -2).flatten(-2)
    return inputs * cos + turned * sin


def fused(inputs: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if not ascend.has(inputs):
        return _Rotation.apply(inputs, cos, sin, interleaved)
    rows, heads = len(inputs), inputs.shape[1 if cos.shape[1] == 1 else 2]
    limits = {
        "fewer than 896 features": inputs.shape[-1] < 896,
        "fewer than 1,000 rows and heads": max(rows, heads) < 1000,
        "positions that all rows share, to interleave": not interleaved or len(cos) == 1,
        "rows x heads below 1,000, to interleave": not interleaved or rows * heads < 1000,
    }
    if not ascend.within_limits("npu_rotary_mul", limits):
        return reference(inputs, cos, sin, interleaved)
    return ascend.ops().npu_rotary_mul(inputs, cos, sin, "interleave" if interleaved else "half")


class _Rotation(torch.autograd.Function):
    """Three kernels each way, with no copy of the turned features."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.interleaved = interleaved
        ctx.save_for_backward(cos, sin)
        sin_first, sin_second = _partners(sin, interleaved)
        return _turn(inputs, cos, sin_first, sin_second, -1, interleaved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        sin_first, sin_second = _partners(sin, ctx.interleaved)
        return _turn(grad, cos, sin_second, sin_first, 1, ctx.interleaved), None, None, None


def _turn(
    inputs: Tensor, cos: Tensor, to_first: Tensor, to_second: Tensor, sign: int, interleaved: bool
) -> Tensor:
    outputs = inputs * cos
    (first, second), (new_first, new_second) = _partners(inputs, interleaved), _partners(outputs, interleaved)
    new_first.addcmul_(second, to_first, value=sign)
    new_second.addcmul_(first, to_second, value=-sign)
    return outputs


def _partners(tensor: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (tensor[..., ::2], tensor[..., 1::2]) if interleaved else tensor.chunk(2, -1)
