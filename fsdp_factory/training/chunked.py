"""Cross-entropy that never holds more than one chunk of logits, or of their gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.deferred import DeferredLogits, Step, replay


def chunked_cross_entropy(
    logits: DeferredLogits, targets: Tensor, ignore_index: int, chunk_size: int, expected_gradient: Tensor
) -> Tensor:
    """The sum over all targets.

    The gradient is computed along with the loss, which spares backward a second product with the output
    layer. `expected_gradient` is about what backward will send; in fp16 it keeps the numbers in range.
    """
    counted = (targets.reshape(-1) != ignore_index).nonzero().squeeze(1)
    hidden = logits.hidden.reshape(-1, logits.hidden.shape[-1]).index_select(0, counted)
    targets = targets.reshape(-1).index_select(0, counted)
    return _ChunkedCrossEntropy.apply(
        hidden, logits.weight, logits.bias, targets, logits.steps, chunk_size, expected_gradient
    )


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        steps: Sequence[Step],
        chunk_size: int,
        scale: Tensor,
    ) -> Tensor:
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if needs_weight else None
        grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs_bias else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk_loss, grad = _loss_and_gradient(
                F.linear(hidden[rows], weight, bias), targets[rows], steps, scale
            )
            loss += chunk_loss
            if grad_hidden is not None:
                grad_hidden[rows] = grad @ weight
            if grad_weight is not None:
                _add_product_(grad_weight, grad.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del grad  # before the next chunk's logits exist
        ctx.gradients, ctx.scale = (grad_hidden, grad_weight, grad_bias), scale
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = ctx.gradients, grad_loss / ctx.scale
        del ctx.gradients  # they are scaled in place, and autograd takes them over without a copy
        return (*(None if grad is None else grad.mul_(factor) for grad in gradients), None, None, None, None)


def _loss_and_gradient(
    raw: Tensor, targets: Tensor, steps: Sequence[Step], scale: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk's loss, and `scale` times its gradient at the output layer. May overwrite `raw`."""
    if not steps:
        loss, grad = _softmax_loss_(raw.float(), targets, scale)
        return loss, grad.to(raw.dtype)
    with torch.enable_grad():
        logits = replay(steps, raw.requires_grad_())
    # A copy, since the last step's backward may need its own result.
    loss, grad = _softmax_loss_(logits.detach().to(torch.float32, copy=True), targets, scale)
    return loss, torch.autograd.grad(logits, raw, grad.to(logits.dtype))[0]


def _softmax_loss_(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Turns the logits into their gradient in place."""
    index = targets.unsqueeze(1)
    chosen = logits.sub_(logits.amax(1, keepdim=True)).gather(1, index)
    partition = logits.exp_().sum(1, keepdim=True)
    grad = logits.mul_(scale / partition).scatter_add_(1, index, -scale.expand_as(chosen))
    return (partition.log() - chosen).sum(), grad


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
