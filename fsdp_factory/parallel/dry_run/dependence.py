"""Asking autograd which entries of an input each rank's share of an output depends on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..placement import Split, chunk_ranges


def split_by_need(needs: Sequence[Tensor], dim: int) -> Split | None:
    """From each way's mask of the entries that it needs. None unless that divides all entries among them."""
    stacked = torch.stack(list(needs))
    if not stacked.any(0).all() or not stacked.any(1).all() or stacked.all():
        return None
    edges = (
        torch.nn.functional.pad(need.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist() for need in needs
    )
    return Split.of(dim, [[range(start, stop) for start, stop in own] for own in edges])


def gradients_by_rank(output: Tensor, sources: Sequence[Tensor], degree: int) -> list[tuple[Tensor, ...]]:
    """For each way's share of the output's features, a gradient that is nonzero where that share depends."""
    noise = torch.rand(output.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    results = []
    for run in chunk_ranges(output.shape[-1], degree):
        seed = torch.zeros_like(noise)
        seed[..., run.start : run.stop] = noise[..., run.start : run.stop]
        results.append(torch.autograd.grad(output, sources, seed, retain_graph=True, allow_unused=True))
    return results


def needed_along(gradient: Tensor, dim: int) -> Tensor:
    return (gradient != 0).movedim(dim, 0).reshape(gradient.shape[dim], -1).any(1)
