"""What a loss of the user's is built from: each label's log-probability, and sums over the vocabulary.

A token's gradient is known only once that loss has run, so backward computes each chunk of logits again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ReduceOp

from fsdp_factory._base.phases import phase
from fsdp_factory.models.head import DeferredLogits, Step, replay
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.tensor.apply import localize
from .chunked import SLICES, addmm_


@dataclass(frozen=True)
class Scores:
    """Each tensor is [rows, length], in the batch's own order, and the floating ones are fp32.

    Position t is about `labels[t]`, given the tokens before it. Where `mask` is false, it holds 0.
    """

    logprobs: Tensor
    mask: Tensor
    """False at a document's first token, and where the label is -100."""
    num_tokens: int
    """At which `mask` is true, over all micro-batches and data ranks. At least 1, so that it can divide."""
    num_rows: int
    """Over all micro-batches and data ranks."""
    entropy: Tensor | None = None
    kl: Tensor | None = None
    """With a teacher: KL(teacher || model), over the whole vocabulary."""
    reverse_kl: Tensor | None = None
    """With a teacher: KL(model || teacher)."""
    routed_experts: Tensor | None = None
    """[rows, length, layers, top_k]: the experts that the token at position t was sent to. -1 at padding."""


@dataclass(frozen=True)
class TokenLogits:
    """[tokens, vocabulary], to be computed a few tokens at a time. `group` splits the vocabulary."""

    hidden: Tensor
    """Without a weight, the logits themselves."""
    weight: Tensor | None
    bias: Tensor | None
    steps: Sequence[Step]
    group: Group
    vocabulary_size: int

    @classmethod
    def of(cls, logits: Tensor, group: Group) -> Self:
        if not isinstance(logits, DeferredLogits) or logits.computed is not None:
            return cls(logits.flatten(0, -2), None, None, (), Group(None), logits.shape[-1])
        own = logits.projection
        return cls(own.hidden.flatten(0, -2), own.weight, own.bias, logits.steps, group, own.vocabulary_size)

    def of_tokens(self, tokens: Tensor) -> Self:
        return replace(self, hidden=self.hidden.index_select(0, tokens))

    def split_over(self, group: Group) -> Self:
        """For a teacher, whose layout may be another than its student's."""

        def own(tensor: Any, dim: int = 0) -> Any:
            if tensor is None or group.size == self.group.size:
                return tensor
            return self.group.all_gather(tensor, dim, self.vocabulary_size).chunk(group.size, dim)[group.rank]

        hidden = own(self.hidden, 1) if self.weight is None else self.hidden
        return replace(self, hidden=hidden, weight=own(self.weight), bias=own(self.bias), group=group)

    def raw(self, tokens: slice) -> Tensor:
        """Before the steps. It may be overwritten."""
        hidden = self.hidden[tokens]
        return hidden.clone() if self.weight is None else F.linear(hidden, self.weight, self.bias)


class Statistics(NamedTuple):
    """[tokens] each. Those that were not asked for are 0."""

    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    reverse_kl: Tensor


@dataclass(frozen=True)
class ChunkedSoftmax:
    temperature: float
    has_entropy: bool
    teacher: TokenLogits | None
    chunk_size: int

    @phase("loss")
    def statistics(self, logits: TokenLogits, targets: Tensor) -> Tensor:
        """[tokens, 4], as in `Statistics`."""
        return _ChunkedScores.apply(logits.hidden, logits.weight, logits.bias, logits, targets, self)

    def chunks(self, count: int) -> Iterator[slice]:
        size = -(-self.chunk_size // (2 if self.teacher else 1))  # so that both fit where one did
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def slices(self, raw: Tensor, chunk: slice) -> Iterator[tuple[slice, Tensor, Any]]:
        """Of a chunk: their tokens, our logits before the steps, and the teacher's final ones."""
        teacher, size = self.teacher, -(-self.chunk_size // (2 * SLICES))
        theirs = teacher.raw(chunk) if teacher else raw
        for start in range(0, len(raw), size):
            own = slice(start, min(start + size, len(raw)))
            final = teacher and self.tempered(replay(teacher.steps, theirs[own]))
            yield slice(chunk.start + own.start, chunk.start + own.stop), raw[own], final

    def tempered(self, logits: Tensor) -> Tensor:
        """A copy in fp32. A model may ban tokens with -inf, and 0 times that is NaN."""
        return logits.to(torch.float32, copy=True).div_(self.temperature).clamp_(min=-1e9)


class _ChunkedScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        logits, targets, softmax = ctx.arguments = arguments[3:]
        index, is_own = localize(targets[:, None], logits.group, logits.vocabulary_size)
        sums = logits.hidden.new_zeros(len(targets), 8, dtype=torch.float32)
        for chunk in softmax.chunks(len(targets)):
            for own, raw, theirs in softmax.slices(logits.raw(chunk), chunk):
                ours = softmax.tempered(replay(logits.steps, raw))
                sums[own] = _local_sums(ours, theirs, index[own], softmax.has_entropy)
                del ours, raw, theirs  # before the next ones exist
        statistics, ctx.partitions = _combined(sums, is_own[:, 0], logits.group, softmax)
        ctx.index, ctx.is_own, ctx.statistics = index, is_own, statistics.clone()
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, _, softmax = ctx.arguments
        del ctx.arguments  # the graph may outlive the step
        hidden, weight = logits.hidden, logits.weight
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad = logits.group.all_reduce(grad / softmax.temperature) if len(grad) else grad
        chunks = list(softmax.chunks(len(grad)))
        grad_hidden = torch.empty_like(hidden) if needs_hidden else None
        sums_weight = needs_weight and len(chunks) != 1
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if sums_weight else None
        grad_bias = torch.zeros_like(logits.bias, dtype=torch.float32) if needs_bias else None
        for chunk in chunks:
            buffer = logits.raw(chunk)
            for own, raw, theirs in softmax.slices(buffer, chunk):
                with torch.enable_grad():
                    final = replay(logits.steps, leaf := raw.detach().requires_grad_())
                own_grad = _gradient(ctx, softmax, own, softmax.tempered(final), theirs, grad[own])
                raw.copy_(torch.autograd.grad(final, leaf, own_grad.to(final.dtype))[0])
                del raw, theirs, leaf, final, own_grad
            if grad_hidden is not None:
                grad_hidden[chunk] = buffer if weight is None else buffer @ weight
            if grad_weight is not None:
                addmm_(grad_weight, buffer.T, hidden[chunk])
            elif needs_weight:
                grad_weight = buffer.T @ hidden
            if grad_bias is not None:
                grad_bias += buffer.sum(0, dtype=torch.float32)
            del buffer
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _local_sums(ours: Tensor, theirs: Tensor | None, index: Tensor, has_entropy: bool) -> Tensor:
    """Over this rank's part of the vocabulary, relative to its own peaks. It overwrites the logits."""
    chosen, peak = ours.gather(1, index)[:, 0], ours.amax(1)
    zero, ours = torch.zeros_like(peak), ours.sub_(peak[:, None])
    if theirs is None:
        weights = ours.exp() if has_entropy else ours.exp_()
        total = weights.sum(1)
        mean = weights.mul_(ours).sum(1) if has_entropy else zero
        return torch.stack([chosen, peak, total, mean, *[zero] * 4], 1)
    their_peak = theirs.amax(1)
    gaps = theirs.sub_(their_peak[:, None]) - ours
    weights, their_weights = ours.exp(), theirs.exp_()
    sums = [weights.sum(1), ours.mul_(weights).sum(1), weights.mul_(gaps).sum(1)]
    their_sums = [their_weights.sum(1), their_weights.mul_(gaps).sum(1)]
    return torch.stack([chosen, peak, *sums, their_peak, *their_sums], 1)


def _combined(sums: Tensor, is_own: Tensor, group: Group, softmax: ChunkedSoftmax) -> tuple[Tensor, Tensor]:
    """The statistics, and both logarithms of the partition function. Two all-reduces serve all chunks."""
    chosen, peak, total, mean, gap, their_peak, their_total, their_gap = sums.unbind(1)
    zero, group = torch.zeros_like(peak), group if len(sums) else Group(None)
    top, their_top = group.all_reduce_(torch.stack([peak, their_peak]), ReduceOp.MAX)
    below, their_below = peak - top, their_peak - their_top
    ours = torch.stack([total, mean + below * total, gap + (their_below - below) * total]) * below.exp()
    theirs = torch.stack([their_total, their_gap + (their_below - below) * their_total]) * their_below.exp()
    totals = group.all_reduce_(torch.cat([chosen.where(is_own, 0)[None], ours, theirs]))
    chosen, total, mean, gap, their_total, their_gap = totals
    log_total, their_log_total = total.log(), their_total.log()
    statistics = Statistics(
        logprobs=chosen - top - log_total,
        entropy=log_total - mean / total if softmax.has_entropy else zero,
        kl=their_gap / their_total + log_total - their_log_total if softmax.teacher else zero,
        reverse_kl=their_log_total - log_total - gap / total if softmax.teacher else zero,
    )
    return torch.stack(statistics, 1), torch.stack([top + log_total, their_top + their_log_total], 1)


def _gradient(
    ctx: Any, softmax: ChunkedSoftmax, tokens: slice, ours: Tensor, theirs: Tensor | None, grad: Tensor
) -> Tensor:
    """Of some tokens' logits, which it overwrites. Each statistic's is a factor times the probabilities."""
    given, found = (Statistics(*own[:, :, None].unbind(1)) for own in (grad, ctx.statistics[tokens]))
    partition, their_partition = ctx.partitions[tokens, :, None].unbind(1)
    logprobs, factor = ours.sub_(partition), given.kl - given.logprobs
    if softmax.has_entropy:
        factor = (logprobs + found.entropy).mul_(-given.entropy).add_(factor)
    if theirs is not None:
        gaps = logprobs - theirs.sub_(their_partition)
        factor = gaps.sub_(found.reverse_kl).mul_(given.reverse_kl).add_(factor)
    result = logprobs.exp_().mul_(factor)
    if theirs is not None:
        result.sub_(theirs.exp_().mul_(given.kl))
    return result.scatter_add_(1, ctx.index[tokens], given.logprobs * ctx.is_own[tokens])
