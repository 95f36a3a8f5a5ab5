"""The reference, on any device. It alone has soft-capping and dropout."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .block import Block, Gradients

_SCORES_AT_ONCE = {"cpu": 2**21}
_SCORES_AT_ONCE_ON_ACCELERATORS = 2**26


def accepts(block: Block) -> bool:
    return not block.band


def forward(block: Block) -> tuple[Tensor, Tensor]:
    outputs, log_totals = [], []
    for strip in _strips(block):
        lse = strip.scores.logsumexp(-1)
        weights = (strip.scores - lse[..., None]).exp_().mul_(strip.dropout).to(block.value.dtype)
        outputs.append(torch.einsum("hgqk,khe->qhge", weights, block.value[strip.keys]).flatten(1, 2))
        log_totals.append(lse.flatten(0, 1).T)
    return torch.cat(outputs), torch.cat(log_totals)


def backward(block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
    dtype, scoring = block.query.dtype, block.scoring
    grad_query, grad_key, grad_value = (
        torch.zeros_like(tensor, dtype=torch.float32) for tensor in (block.query, block.key, block.value)
    )
    for strip in _strips(block):
        query, own_grad, own_output, own_total = (
            _grouped(block, tensor[strip.queries]) for tensor in (block.query, grad, output, lse[..., None])
        )
        weights = (strip.scores - own_total.permute(1, 2, 0, 3)).exp_()
        grad_value[strip.keys] += torch.einsum(
            "hgqk,qhge->khe", (weights * strip.dropout).to(dtype), own_grad
        )
        grad_weights = torch.einsum("qhge,khe->hgqk", own_grad, block.value[strip.keys]).float()
        mean = (own_grad.float() * own_output).sum(-1, keepdim=True).permute(1, 2, 0, 3)
        grad_scores = weights.mul_(grad_weights.mul_(strip.dropout).sub_(mean)).mul_(scoring.scale)
        if scoring.softcap:  # masked scores are -inf, and their weight is 0 whatever the slope
            grad_scores *= (1 - (strip.scores / scoring.softcap).square_()).clamp_(min=0)
        grad_scores = grad_scores.to(dtype)
        grad_query[strip.queries] = torch.einsum(
            "hgqk,khd->qhgd", grad_scores, block.key[strip.keys]
        ).flatten(1, 2)
        grad_key[strip.keys] += torch.einsum("hgqk,qhgd->khd", grad_scores, query)
    return grad_query, grad_key, grad_value


@dataclass(frozen=True)
class _Strip:
    """As many of a block's queries as keep the scores small."""

    queries: slice
    keys: slice
    scores: Tensor
    """[key heads, query heads of each, queries, keys], in fp32."""
    dropout: Tensor | float
    """What the weights are multiplied by."""


def _strips(block: Block) -> Iterator[_Strip]:
    (count, heads, _), scoring, device = block.query.shape, block.scoring, block.query.device
    at_once = _SCORES_AT_ONCE.get(device.type, _SCORES_AT_ONCE_ON_ACCELERATORS)
    step = max(at_once // (heads * len(block.key)), 16)
    generator = torch.Generator(device).manual_seed(block.seed) if scoring.dropout else None
    for start in range(0, count, step):
        queries = slice(start, start + step)
        keys = slice(0, queries.stop if block.is_causal else None)
        scores = torch.einsum("qhgd,khd->hgqk", _grouped(block, block.query[queries]), block.key[keys])
        scores = scores.float().mul_(scoring.scale)
        if scoring.softcap:
            scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
        if block.is_causal:
            later = torch.ones(scores.shape[2:], dtype=torch.bool, device=device).triu_(start + 1)
            scores.masked_fill_(later, -torch.inf)
        elif block.mask is not None:
            scores.masked_fill_(~block.mask[queries], -torch.inf)
        dropout: Tensor | float = 1.0
        if generator is not None:
            is_kept = torch.rand(scores.shape, generator=generator, device=device) >= scoring.dropout
            dropout = is_kept / ((1 - scoring.dropout) or 1)
        yield _Strip(queries, keys, scores, dropout)


def _grouped(block: Block, tensor: Tensor) -> Tensor:
    return tensor.unflatten(1, (block.key.shape[1], -1))
