"""Attention with a gradient, for queries whose keys all lie in one block."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .block import Block, Kernel


def attend(kernel: Kernel, block: Block, sinks: Tensor | None = None) -> Tensor:
    """`sinks` has, for each head, a score that takes weight and adds nothing."""
    return _Attention.apply(block.query, block.key, block.value, sinks, kernel, block)


def gradient_of_sinks(sinks: Tensor | None, output: Tensor, log_total: Tensor, grad: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    return -((sinks - log_total).exp() * (grad.float() * output).sum(-1)).sum(0).to(sinks.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        block: Block,
    ) -> Tensor:
        output, log_total = kernel.forward(block)
        if sinks is not None:
            output = (output * (log_total - sinks).sigmoid_().unsqueeze(-1)).to(query.dtype)
            log_total = log_total.logaddexp(sinks.float())
        # Recomputation can free only what is saved as a tensor.
        nothing = torch.empty(0)
        ctx.kernel, ctx.block = kernel, replace(block, query=nothing, key=nothing, value=nothing)
        ctx.save_for_backward(query, key, value, sinks, output, log_total)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_total = ctx.saved_tensors
        block, results = (
            replace(ctx.block, query=query, key=key, value=value),
            (output, log_total, grad.contiguous()),
        )
        return *ctx.kernel.backward(block, *results), gradient_of_sinks(sinks, *results), None, None
