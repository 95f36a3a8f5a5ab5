"""Cross-entropy that never holds more than one chunk of logits, or of their gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ReduceOp

from fsdp_factory._base.phases import phase
from fsdp_factory.models.head import DeferredLogits, Step, replay
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.tensor.apply import localize

_SLICES = 8
"""Of a chunk, for the softmax, whose fp32 copies would otherwise be larger than the chunk itself."""


@phase("loss")
def chunked_cross_entropy(
    logits: DeferredLogits,
    targets: Tensor,
    ignore_index: int,
    chunk_size: int,
    expected_gradient: Tensor,
    group: Group,
) -> Tensor:
    """The sum over all targets. With a TP `group` this is loss parallel: ranks exchange sums, never logits.

    The gradient is computed along with the loss, which spares backward a second matmul with the output
    layer. `expected_gradient` is about what backward will send; in fp16 it keeps the numbers in range.
    """
    projection = logits.projection
    counted = (targets != ignore_index).nonzero().squeeze(1)
    hidden = projection.hidden.flatten(0, -2).index_select(0, counted)
    softmax = _Softmax(logits.steps, expected_gradient, group, projection.vocabulary_size)
    return _ChunkedCrossEntropy.apply(
        hidden, projection.weight, projection.bias, targets[counted], softmax, chunk_size
    )


@dataclass(frozen=True)
class _Softmax:
    steps: Sequence[Step]
    scale: Tensor
    group: Group
    vocabulary_size: int

    def loss_and_gradient(self, raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """One chunk's loss, and `scale` times its gradient at the output layer. May overwrite `raw`."""
        # Each slice would cost ranks two collectives, and their logits are a fraction already.
        if self.group.size > 1 or (raw.dtype == torch.float32 and not self.steps):
            return self._at_once(raw, targets)
        losses = []
        for logits, own in zip(raw.chunk(_SLICES), targets.chunk(_SLICES), strict=True):
            loss, grad = self._at_once(logits.detach(), own)
            logits.copy_(grad)
            losses.append(loss)
        return torch.stack(losses).sum(), raw

    def _at_once(self, raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self.steps:
            loss, grad = self._in_place(raw.float(), targets)
            return loss, grad.to(raw.dtype)
        with torch.enable_grad():
            logits = replay(self.steps, raw.requires_grad_())
        # A copy, since the last step's backward may need its own result.
        loss, grad = self._in_place(logits.detach().to(torch.float32, copy=True), targets)
        return loss, torch.autograd.grad(logits, raw, grad.to(logits.dtype))[0]

    def _in_place(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Turns the logits into their gradient."""
        group, targets = self.group, targets.unsqueeze(1)
        index, is_own = localize(targets, group, self.vocabulary_size)
        logits.sub_(group.all_reduce_(logits.amax(1, keepdim=True), ReduceOp.MAX))
        chosen = logits.gather(1, index).where(is_own, 0)
        partition, chosen = group.all_reduce(torch.stack([logits.exp_().sum(1, keepdim=True), chosen]))
        grad = logits.mul_(self.scale / partition).scatter_add_(1, index, -self.scale * is_own)
        return (partition.log() - chosen).sum(), grad


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softmax: _Softmax,
        chunk_size: int,
    ) -> Tensor:
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        is_one_chunk = 0 < len(targets) <= chunk_size  # then nothing is summed, in fp32 or otherwise
        grad_weight = (
            torch.zeros_like(weight, dtype=torch.float32) if needs_weight and not is_one_chunk else None
        )
        grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs_bias else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk_loss, grad = softmax.loss_and_gradient(F.linear(hidden[rows], weight, bias), targets[rows])
            loss += chunk_loss
            if grad_hidden is not None:
                grad_hidden[rows] = grad @ weight
            if needs_weight and is_one_chunk:
                grad_weight = grad.T @ hidden
            elif grad_weight is not None:
                _addmm_(grad_weight, grad.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del grad  # before the next chunk's logits exist
        # Every rank's loss depends on this slice, and they all send back the same gradient.
        ctx.gradients, ctx.factor = (grad_hidden, grad_weight, grad_bias), softmax.group.size / softmax.scale
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = ctx.gradients, grad_loss * ctx.factor
        del ctx.gradients  # they are scaled in place, and autograd takes them over without a copy
        return (*(None if grad is None else grad.mul_(factor) for grad in gradients), None, None, None)


def _addmm_(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
