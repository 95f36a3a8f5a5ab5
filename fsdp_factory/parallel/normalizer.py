"""Turning a mean over one rank's batch into that batch's share of the mean over everyone's.

The convention throughout: the global loss is the plain average of the local losses of all data ranks and
micro-batches. So a local sum counts `parts / total`, with `total` the number of targets in all those parts.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .mesh import Mesh


class TokenNormalizer:
    """Serves one forward pass. A loss may have several terms, each with its own number of targets."""

    def __init__(
        self, mesh: Mesh, total_of_term: Callable[[int], Tensor] | None = None, micro_batches: int = 1
    ) -> None:
        """With no `total_of_term`, this pass is the only one, and the ranks add up their counts at once."""
        self._mesh, self._total_of_term = mesh, total_of_term
        self.parts = mesh.dp_size * micro_batches
        self.counts: list[Tensor] = []

    def weight(self, count: Tensor | int) -> Tensor:
        """What to multiply the next term by, given that it is a sum over `count` targets."""
        count = torch.as_tensor(count, device=self._mesh.device).detach().float()
        if self._total_of_term:
            total = self._total_of_term(len(self.counts))
        else:
            total = self._mesh.sum_over_data_ranks(count)
        self.counts.append(count)
        # With no target anywhere the sum is 0, and so is the loss.
        return self.parts / torch.where(total > 0, total, 1.0)
