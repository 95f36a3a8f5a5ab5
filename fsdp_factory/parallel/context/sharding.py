"""CP load balancing: which tokens each rank gets. Every shard is in rising order, and none is empty."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from ..collectives import Group, padded
from .documents import Documents


class TokenSharding(ABC):
    """Serves one batch. Tensors have the tokens as their first dimension."""

    def __init__(self, documents: Documents, group: Group, device: torch.device) -> None:
        self.documents, self.group, self._device = documents, group, device
        self._shards = self._assign()
        self.own = self._shards[group.rank]
        """Where this peer's tokens lie in the stream."""

    def shard(self, flat: Tensor) -> Tensor:
        return flat if self.group.size == 1 else flat.index_select(0, self.own.to(flat.device))

    def join(self, shard: Tensor) -> Tensor:
        return shard if self.group.size == 1 else self._gather(shard).index_select(0, self._slots)

    @abstractmethod
    def _assign(self) -> list[Tensor]: ...

    def _gather(self, shard: Tensor) -> Tensor:
        return self.group.all_gather(padded(shard, 0, max(map(len, self._shards))), 0)

    @cached_property
    def _slots(self) -> Tensor:
        """Where each token of the stream lies among the gathered shares."""
        slots, longest = torch.empty_like(self.documents.tokens), max(map(len, self._shards))
        for rank, shard in enumerate(self._shards):
            slots[shard] = torch.arange(len(shard)) + rank * longest
        return slots.to(self._device)


_GOOD_ENOUGH = 1.02
"""The busiest peer's work over the mean. More pieces balance better, but make smaller tiles."""
_PIECES_PER_PEER = (1, 2, 4, 8, 16, 32)


def shard_in_order(documents: Documents, degree: int) -> list[Tensor]:
    return list(documents.tokens.tensor_split(degree))


def shard_by_work(documents: Documents, degree: int) -> list[Tensor]:
    """Equally many tokens, and about equally many keys for them to see, wherever documents begin.

    For a single document this comes to the usual zigzag: the first piece with the last, and so on.
    """
    keys = documents.causal().among(documents.tokens, documents.tokens[documents.is_real])
    work = keys.stop - keys.start
    attempts = []
    for rounds in _PIECES_PER_PEER:
        if rounds * degree > len(documents):
            break
        attempts.append(
            attempt := _assign_chunks(
                [int(chunk.sum()) for chunk in work.tensor_split(rounds * degree)], degree
            )
        )
        if attempt[0] * degree <= _GOOD_ENOUGH * int(work.sum()):
            break
    _, assigned = min(attempts, key=lambda attempt: attempt[0])
    chunks = documents.tokens.tensor_split(sum(map(len, assigned)))
    return [torch.cat([chunks[index] for index in sorted(own)]) for own in assigned]


def _assign_chunks(work: list[int], degree: int) -> tuple[int, list[list[int]]]:
    """In each round the heaviest piece goes to the least busy peer. Returns the busiest one's work too."""
    heaviest_first = sorted(range(len(work)), key=work.__getitem__, reverse=True)
    loads, assigned = [0] * degree, [list[int]() for _ in range(degree)]
    for start in range(0, len(work), degree):
        for rank, chunk in zip(
            sorted(range(degree), key=loads.__getitem__), heaviest_first[start:], strict=False
        ):
            loads[rank] += work[chunk]
            assigned[rank].append(chunk)
    return max(loads), assigned
