"""The three ways in which queries meet the keys of other peers."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..collectives import Peers
from .blockwise import Operands, Visit, attend_blockwise
from .documents import Documents, Spans
from .sharding import Shares, deal_by_work, deal_in_order
from .tiles import cover_with_bands

_ALONE = Peers(None)


class Exchange(Shares):
    @abstractmethod
    def schedule(self, spans: Spans) -> list[Visit]:
        """Made once for all the layers that have the same mask."""

    @abstractmethod
    def attend(self, operands: Operands, visits: list[Visit]) -> Tensor: ...

    def _deal(self) -> list[Tensor]:
        return deal_by_work(self.documents, self.peers.size)

    def _visit(self, spans: Spans, queries: Tensor, candidates: Tensor) -> Visit:
        keys = candidates[self.documents.is_real[candidates]]
        return Visit(len(keys), list(cover_with_bands(spans.among(queries, keys), self._device)))

    def _real_among(self, tokens: Tensor) -> Tensor:
        return self.documents.is_real[tokens].nonzero().squeeze(1).to(self._device)


class Ring(Exchange):
    """Queries stay, and each peer's keys go round to all the others."""

    def schedule(self, spans: Spans) -> list[Visit]:
        sources = (self._shares[self.peers.rank - turn] for turn in range(self.peers.size))
        return [self._visit(spans, self.own, source) for source in sources]

    def attend(self, operands: Operands, visits: list[Visit]) -> Tensor:
        return attend_blockwise(_with_keys(operands, self._real), visits, self.peers)

    @cached_property
    def _real(self) -> Tensor:
        return self._real_among(self.own)


class GatheredKeys(Exchange):
    """Queries stay, and every peer gathers all the keys."""

    def schedule(self, spans: Spans) -> list[Visit]:
        return [self._visit(spans, self.own, self.documents.tokens)]

    def attend(self, operands: Operands, visits: list[Visit]) -> Tensor:
        key_value = self._gather(operands.key_value).index_select(0, self._real)
        return attend_blockwise(replace(operands, key_value=key_value), visits, _ALONE)

    @cached_property
    def _real(self) -> Tensor:
        return self._slots[self._real_among(self.documents.tokens)]


class Ulysses(Exchange):
    """Peers trade all heads of their own tokens for some heads of all tokens, and back."""

    def schedule(self, spans: Spans) -> list[Visit]:
        return [self._visit(spans, self.documents.tokens, self.documents.tokens)]

    def attend(self, operands: Operands, visits: list[Visit]) -> Tensor:
        query, key_value, sinks = operands.query, operands.key_value, operands.sinks
        heads = [len(own) for own in torch.arange(query.shape[1]).tensor_split(self.peers.size)]
        # Key heads are repeated just enough that no group of query heads spans two peers.
        group = query.shape[1] // key_value.shape[1]
        if (kept := math.gcd(group, *heads)) < group:
            key_value = key_value.repeat_interleave(group // kept, 1)
        traded = Operands(
            self._trade(query, heads),
            self._trade(key_value, [count // kept for count in heads]),
            None if sinks is None else sinks.split(heads)[self.peers.rank],
            operands.scoring,
        )
        return self._trade_back(attend_blockwise(_with_keys(traded, self._real), visits, _ALONE), heads)

    def _deal(self) -> list[Tensor]:
        return deal_in_order(self.documents, self.peers.size)

    @cached_property
    def _real(self) -> Tensor:
        return self._real_among(self.documents.tokens)

    def _trade(self, tensor: Tensor, heads: list[int]) -> Tensor:
        rows = torch.cat([part.flatten(0, 1) for part in tensor.split(heads, 1)])
        rows = self.peers.exchange(rows, *self._row_counts(heads))
        return rows.unflatten(0, (len(self.documents), heads[self.peers.rank]))

    def _trade_back(self, tensor: Tensor, heads: list[int]) -> Tensor:
        own_tokens, own_heads = self._row_counts(heads)
        parts = self.peers.exchange(tensor.flatten(0, 1), own_heads, own_tokens).split(own_tokens)
        return torch.cat(
            [part.unflatten(0, (len(self.own), n)) for part, n in zip(parts, heads, strict=True)], 1
        )

    def _row_counts(self, heads: list[int]) -> tuple[list[int], list[int]]:
        """By peer: this one's tokens with that one's heads, and that one's tokens with this one's heads."""
        return (
            [len(self.own) * count for count in heads],
            [len(share) * heads[self.peers.rank] for share in self._shares],
        )


_TYPES: dict[str, type[Exchange]] = {"ulysses": Ulysses, "ring": Ring, "kvallgather": GatheredKeys}


def exchange_for(kind: str, documents: Documents, peers: Peers, device: torch.device) -> Exchange:
    if peers.size == 1 or len(documents) < peers.size:  # with nothing to share out, each computes it all
        return Ring(documents, _ALONE, device)
    return _TYPES[kind](documents, peers, device)


def _with_keys(operands: Operands, index: Tensor) -> Operands:
    if len(index) == len(operands.key_value):
        return operands
    return replace(operands, key_value=operands.key_value.index_select(0, index))
