"""CP load balancing: which tokens each rank gets. Every shard is in rising order, and none is empty."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from ..collectives import Peers, padded
from .documents import Documents


class Shares(ABC):
    """Serves one batch. Tensors have the tokens as their first dimension."""

    def __init__(self, documents: Documents, peers: Peers, device: torch.device) -> None:
        self.documents, self.peers, self._device = documents, peers, device
        self._shares = self._deal()
        self.own = self._shares[peers.rank]
        """Where this peer's tokens lie in the stream."""

    def share(self, stream: Tensor) -> Tensor:
        return stream if self.peers.size == 1 else stream.index_select(0, self.own.to(stream.device))

    def join(self, share: Tensor) -> Tensor:
        return share if self.peers.size == 1 else self._gather(share).index_select(0, self._slots)

    @abstractmethod
    def _deal(self) -> list[Tensor]: ...

    def _gather(self, share: Tensor) -> Tensor:
        return self.peers.gather(padded(share, 0, max(map(len, self._shares))), 0)

    @cached_property
    def _slots(self) -> Tensor:
        """Where each token of the stream lies among the gathered shares."""
        slots, longest = torch.empty_like(self.documents.tokens), max(map(len, self._shares))
        for peer, share in enumerate(self._shares):
            slots[share] = torch.arange(len(share)) + peer * longest
        return slots.to(self._device)


_GOOD_ENOUGH = 1.02
"""The busiest peer's work over the mean. More pieces balance better, but make smaller tiles."""
_PIECES_PER_PEER = (1, 2, 4, 8, 16, 32)


def deal_in_order(documents: Documents, peers: int) -> list[Tensor]:
    return list(documents.tokens.tensor_split(peers))


def deal_by_work(documents: Documents, peers: int) -> list[Tensor]:
    """Equally many tokens, and about equally many keys for them to see, wherever documents begin.

    For a single document this comes to the usual zigzag: the first piece with the last, and so on.
    """
    keys = documents.causal().among(documents.tokens, documents.tokens[documents.is_real])
    work = keys.stop - keys.start
    deals = []
    for rounds in _PIECES_PER_PEER:
        if rounds * peers > len(documents):
            break
        deals.append(
            deal := _deal_pieces([int(piece.sum()) for piece in work.tensor_split(rounds * peers)], peers)
        )
        if deal[0] * peers <= _GOOD_ENOUGH * int(work.sum()):
            break
    _, hands = min(deals, key=lambda deal: deal[0])
    pieces = documents.tokens.tensor_split(sum(map(len, hands)))
    return [torch.cat([pieces[index] for index in sorted(hand)]) for hand in hands]


def _deal_pieces(work: list[int], peers: int) -> tuple[int, list[list[int]]]:
    """In each round the heaviest piece goes to the least busy peer. Returns the busiest one's work too."""
    heaviest_first = sorted(range(len(work)), key=work.__getitem__, reverse=True)
    loads, hands = [0] * peers, [list[int]() for _ in range(peers)]
    for start in range(0, len(work), peers):
        for peer, piece in zip(
            sorted(range(peers), key=loads.__getitem__), heaviest_first[start:], strict=False
        ):
            loads[peer] += work[piece]
            hands[peer].append(piece)
    return max(loads), hands
