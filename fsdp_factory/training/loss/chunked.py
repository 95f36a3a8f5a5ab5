"""Cross-entropy that never holds more than one chunk of logits, or of their gradient."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ReduceOp

from fsdp_factory._base.phases import phase
from fsdp_factory.models.head import DeferredLogits, Step, replay
from fsdp_factory.ops import ascend
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.tensor.apply import localize
from .targets import Targets

SLICES = 8
"""Of a chunk, for the softmax, whose fp32 copies would otherwise be larger than the chunk itself."""


@phase("loss")
def chunked_cross_entropy(
    logits: DeferredLogits,
    targets: Targets,
    chunk_size: int,
    expected_gradient: Tensor,
    group: Group,
) -> Tensor:
    """The sum over the `targets`. With a TP `group` it is loss parallel: ranks exchange only sums.

    The gradient is computed along with the loss, which spares backward a second matmul with the output
    layer. `expected_gradient` is about what backward will send; in fp16 it keeps the numbers in range.
    """
    projection = logits.projection
    hidden = projection.hidden.flatten(0, -2).index_select(0, targets.rows)
    is_fused = hidden.dtype != torch.float16 and group.size == 1 and not logits.steps
    softmax = _Softmax(
        logits.steps, None if is_fused else expected_gradient, group, projection.vocabulary_size
    )
    return _ChunkedCrossEntropy.apply(
        hidden, projection.weight, projection.bias, targets.labels, targets.counts, softmax, chunk_size
    )


@dataclass(frozen=True)
class _Softmax:
    steps: Sequence[Step]
    scale: Tensor | None
    """None for plain logits in a dtype with the range of fp32, for which torch's softmax serves."""
    group: Group
    vocabulary_size: int

    def likelihood_and_gradient(self, raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's log-likelihood, and `scale` times its loss's gradient. May overwrite `raw`."""
        if self.scale is None:
            return _by_one_softmax(raw, targets.unsqueeze(1))
        # Each slice would cost ranks two collectives, and their logits are a fraction already.
        if self.group.size > 1:
            return self._at_once(raw, targets)
        likelihoods = []
        for logits, own in zip(raw.chunk(SLICES), targets.chunk(SLICES), strict=True):
            likelihood, grad = self._at_once(logits.detach(), own)
            logits.copy_(grad)
            likelihoods.append(likelihood)
        return torch.cat(likelihoods), raw

    def _at_once(self, raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self.steps:
            likelihood, grad = self._in_place(raw.float(), targets)
            return likelihood, grad.to(raw.dtype)
        with torch.enable_grad():
            logits = replay(self.steps, raw.requires_grad_())
        # A copy, since the last step's backward may need its own result.
        likelihood, grad = self._in_place(logits.detach().to(torch.float32, copy=True), targets)
        return likelihood, torch.autograd.grad(logits, raw, grad.to(logits.dtype))[0]

    def _in_place(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Turns the logits into their gradient."""
        assert self.scale is not None
        group, targets = self.group, targets.unsqueeze(1)
        index, is_own = localize(targets, group, self.vocabulary_size)
        logits.sub_(group.all_reduce_(logits.amax(1, keepdim=True), ReduceOp.MAX))
        chosen = logits.gather(1, index).where(is_own, 0)
        partition, chosen = group.all_reduce(torch.stack([logits.exp_().sum(1, keepdim=True), chosen]))
        grad = logits.mul_(self.scale / partition).scatter_add_(1, index, -self.scale * is_own)
        return chosen - partition.log(), grad


def _by_one_softmax(raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """It computes in fp32, but gives probabilities in the logits' dtype, so no copy in fp32 is made."""
    peak, likeliest = raw.max(1, keepdim=True)
    margin = peak.float() - raw.gather(1, targets)
    grad = raw.softmax(1) if ascend.has(raw) else torch.softmax(raw, 1, out=raw)
    largest = grad.gather(1, likeliest).float()
    # A rounded probability near 1 would lose the little that it lacks, which the others still add up to.
    lacking = -grad.scatter_(1, targets, 0).sum(1, keepdim=True, dtype=torch.float32)
    log_probabilities = torch.where(lacking > -0.5, lacking.log1p(), largest.log() - margin)
    return log_probabilities, grad.scatter_(1, targets, lacking.to(grad.dtype))


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        counts: Tensor | None,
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
            likelihood, grad = softmax.likelihood_and_gradient(
                F.linear(hidden[rows], weight, bias), targets[rows]
            )
            if counts is not None:
                likelihood, grad = likelihood * counts[rows, None], grad.mul_(counts[rows, None])
            loss -= likelihood.sum()
            if grad_hidden is not None:
                torch.mm(grad, weight, out=grad_hidden[rows])
            if needs_weight and is_one_chunk:
                grad_weight = grad.T @ hidden
            elif grad_weight is not None:
                addmm_(grad_weight, grad.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del grad  # before the next chunk's logits exist
        # Every rank's loss depends on this slice, and they all send back the same gradient.
        ctx.gradients = grad_hidden, grad_weight, grad_bias
        ctx.factor = 1 if softmax.scale is None else softmax.group.size / softmax.scale
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = ctx.gradients, grad_loss * ctx.factor
        del ctx.gradients  # they are scaled in place, and autograd takes them over without a copy
        return (*(None if grad is None else grad.mul_(factor) for grad in gradients), None, None, None, None)


def addmm_(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _sums_in_fp32(total.device, left.dtype):
        torch.addmm(total, left, right, total.dtype, out=total)
    else:
        total += left @ right


@functools.cache
def _sums_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a matmul can add to an fp32 total. It depends on the GPU, and on the release of torch."""
    if device.type != "cuda":
        return False
    total, ones = torch.ones(8, 8, device=device), torch.ones(8, 8, dtype=dtype, device=device)
    try:
        return bool((torch.addmm(total, ones, ones, total.dtype, out=total) == 9).all())
    except RuntimeError:
        return False
