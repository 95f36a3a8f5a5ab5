"""Bringing each rank the tokens that it wants, from the ranks that hold them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdp_factory.runtime.transfer import to_device
from ..collectives import Group

NO_TOKEN = -1


class TokenExchange:
    """One all-to-all, and its adjoint in backward. Made once for all the layers of a micro-batch.

    `held` and `wanted` have each rank's indices into the flattened sequence, on the host. A token may be
    wanted many times. `NO_TOKEN`, and a token that nobody holds, come as zeros.
    """

    def __init__(
        self, held: Sequence[Tensor], wanted: Sequence[Tensor], count: int, group: Group, device: torch.device
    ) -> None:
        holders, slots = torch.full((count + 1,), -1), torch.zeros(count + 1, dtype=torch.long)
        for rank, tokens in enumerate(held):
            holders[tokens], slots[tokens] = rank, torch.arange(len(tokens))
        holders[NO_TOKEN] = -1
        own, here = wanted[group.rank], len(held[group.rank])
        sent = [
            slots[tokens[(holders[tokens] == group.rank) & (rank != group.rank)]]
            for rank, tokens in enumerate(wanted)
        ]
        sources, index = holders[own], slots[own]
        is_remote = (sources >= 0) & (sources != group.rank)
        index[is_remote] = here + sources[is_remote].argsort(stable=True).argsort()
        index[sources < 0] = here + int(is_remote.sum())

        self._group, self._has_zeros = group, bool((sources < 0).any())
        self._counts = list(map(len, sent)), sources[is_remote].bincount(minlength=group.size).tolist()
        self._is_identity = group.size == 1 and index.equal(torch.arange(here))
        self._sent, self._index = to_device(torch.cat(sent), device), to_device(index, device)

    def __call__(self, rows: Tensor) -> Tensor:
        """From a row for each token that this rank holds, to one for each that it wants."""
        if self._is_identity:
            return rows
        parts = [rows]
        if self._group.size > 1:
            parts.append(self._group.all_to_all(rows.index_select(0, self._sent), *self._counts))
        if self._has_zeros:
            parts.append(rows.new_zeros(1, *rows.shape[1:]))
        return (torch.cat(parts) if len(parts) > 1 else rows).index_select(0, self._index)
