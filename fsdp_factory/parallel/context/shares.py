"""Which tokens of a batch each peer has."""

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
