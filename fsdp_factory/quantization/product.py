"""A layer's product and both of its backward products, each from operands that are quantized for it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..kernels.grouped import Groups
from .arithmetic import Arithmetic
from .gathered import GatheredWeight
from .scaling import Quantized, Scaling


def product(
    arithmetic: Arithmetic, inputs: Tensor, weight: Tensor, input_dim: int, groups: Groups | None = None
) -> Tensor:
    """`input_dim` is the weight's dimension, -1 or -2, that meets the inputs' last."""
    rows = inputs.reshape(-1, inputs.shape[-1]).to(weight.dtype)
    outputs = _Product.apply(rows, weight, input_dim, arithmetic, groups)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def weight_scalings(scaling: Scaling, input_dim: int) -> tuple[Scaling, Scaling]:
    """Of the weight as it is stored, for forward and for backward. Square tiles make the two equal."""
    return (scaling, scaling.mT) if input_dim == -1 else (scaling.mT, scaling)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, input_dim: int, arithmetic: Arithmetic, groups: Groups | None
    ) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.settings = input_dim, arithmetic, groups
        return arithmetic.by_weight(
            rows, arithmetic.scheme.inputs, _summed_over(input_dim, weight, arithmetic), groups
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (input_dim, arithmetic, groups) = ctx.saved_tensors, ctx.settings
        scheme, grad_rows, grad_weight = arithmetic.scheme, None, None
        if ctx.needs_input_grad[0]:
            turned = _summed_over(-3 - input_dim, weight, arithmetic)
            grad_rows = arithmetic.by_weight(grad, scheme.gradients, turned, groups)
        if ctx.needs_input_grad[1] and input_dim == -1:
            grad_weight = arithmetic.over_rows(grad, rows, (scheme.gradients, scheme.inputs), groups)
        elif ctx.needs_input_grad[1]:
            grad_weight = arithmetic.over_rows(rows, grad, (scheme.inputs, scheme.gradients), groups)
        return grad_rows, grad_weight, None, None, None


def _summed_over(dim: int, weight: Tensor, arithmetic: Arithmetic) -> Quantized:
    """With that dimension last."""
    scaling, _ = weight_scalings(arithmetic.scheme.weights, dim)
    copy = (
        weight.copy_in(scaling)
        if isinstance(weight, GatheredWeight)
        else arithmetic.quantize(weight, scaling)
    )
    return copy if dim == -1 else copy.mT
