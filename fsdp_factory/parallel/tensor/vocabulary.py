"""Embeddings, and tokens, where each peer holds a slice of the vocabulary."""

from typing import Any

from torch import Tensor

from ..collectives import Peers
from ..placement import chunks


def localize(tokens: Tensor, peers: Peers, vocabulary_size: int) -> tuple[Tensor, Tensor]:
    """Each token's index in this peer's slice, or 0, and whether it is there.

    A token that is nobody's stays out of range, so that it fails as it does in one process.
    """
    own = chunks(vocabulary_size, peers.size)[peers.rank]
    is_elsewhere = (tokens >= 0) & (tokens < own.start) | (tokens >= own.stop) & (tokens < vocabulary_size)
    return (tokens - own.start).masked_fill_(is_elsewhere, 0), ~is_elsewhere


def apply_split_embedding(embedding: Any, peers: Peers) -> None:
    forward, size, padding = embedding.forward, len(embedding.weight), embedding.padding_idx
    own = chunks(size, peers.size)[peers.rank]
    embedding.padding_idx = padding - own.start if padding is not None and padding in own else None

    def look_up(tokens: Tensor) -> Tensor:
        index, is_own = localize(tokens, peers, size)
        return peers.sum(forward(index).where(is_own.unsqueeze(-1), 0))

    embedding.forward = look_up
