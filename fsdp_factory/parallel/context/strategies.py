"""Which tokens each CP rank gets, and how its queries meet the others' keys: Ulysses, ring, KV all-gather."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fsdp_factory.runtime.transfer import to_device
from ..collectives import Group, padded
from .blockwise import Operands, RingStep, attend_blockwise
from .documents import Documents, Spans, cover_levels
from .exchange import NO_TOKEN


class TokenSharding(ABC):
    """Serves one batch. Tensors have the tokens as their first dimension."""

    def __init__(self, documents: Documents, group: Group, device: torch.device) -> None:
        self.documents, self.group, self.device = documents, group, device
        self.shards = self._assign()
        self.own = self.shards[group.rank]
        """Where this rank's tokens lie in the flattened sequence."""
        self._has_all = group.size == 1 and not documents.tree

    def shard(self, flat: Tensor) -> Tensor:
        if self._has_all:
            return flat
        return flat.index_select(0, self.own if flat.is_cpu else self._own_on_device)

    def join(self, shard: Tensor) -> Tensor:
        return shard if self._has_all else self._gather(shard).index_select(0, self._slots)

    def rows(self) -> Tensor:
        """On the host, where each token of the flattened sequence lies among this rank's, if it does."""
        rows = torch.full((len(self.documents) + 1,), NO_TOKEN)
        rows[self.own] = torch.arange(len(self.own))
        return rows[self.documents.original(self.documents.tokens)]

    @cached_property
    def copies(self) -> Tensor:
        """For how many tokens of the flattened sequence each of this rank's stands."""
        rows = self.rows()
        return to_device(rows[rows != NO_TOKEN].bincount(minlength=len(self.own)), self.device)

    @cached_property
    def originals(self) -> tuple[Tensor, Tensor]:
        """The computed tokens of all ranks, and where each token lies among those."""
        documents = self.documents
        slots = torch.searchsorted(documents.computed, documents.original(documents.tokens))
        return to_device(documents.computed, self.device), to_device(slots, self.device)

    @abstractmethod
    def _assign(self) -> list[Tensor]: ...

    def _gather(self, shard: Tensor) -> Tensor:
        return self.group.all_gather(padded(shard, 0, max(map(len, self.shards))), 0)

    @cached_property
    def _own_on_device(self) -> Tensor:
        return to_device(self.own, self.device)

    @cached_property
    def _slots(self) -> Tensor:
        """Where each token of the flattened sequence lies among the gathered shares."""
        slots, longest = torch.zeros_like(self.documents.tokens), max(map(len, self.shards))
        for rank, shard in enumerate(self.shards):
            slots[shard] = torch.arange(len(shard)) + rank * longest
        return to_device(slots[self.documents.original(self.documents.tokens)], self.device)


def _by_token(
    tensor: Tensor, dims: tuple[int, ...], convert: Callable[[Tensor], Tensor], shape: tuple[int, int]
) -> Tensor:
    if len(dims) == 1:
        return convert(tensor)
    return convert(tensor.movedim(dims, (0, 1)).flatten(0, 1)).unflatten(0, shape).movedim((0, 1), dims)


_GOOD_ENOUGH = 1.02
"""The busiest rank's work over the mean. More chunks balance better, but make smaller tiles."""
_PIECES_PER_PEER = (1, 2, 4, 8, 16, 32)


def shard_in_order(documents: Documents, degree: int) -> list[Tensor]:
    return list(documents.computed.tensor_split(degree))


def shard_by_work(documents: Documents, degree: int) -> list[Tensor]:
    """Equally many tokens, and about equally many keys for them to see, wherever documents begin.

    For a single document this comes to the usual zigzag: the first chunk with the last, and so on.
    """
    keys = documents.causal().among(documents.computed, documents.tokens[documents.is_key])
    work = keys.stop - keys.start
    attempts = []
    for rounds in _PIECES_PER_PEER:
        if rounds * degree > len(work):
            break
        attempts.append(
            attempt := _assign_chunks(
                [int(chunk.sum()) for chunk in work.tensor_split(rounds * degree)], degree
            )
        )
        if attempt[0] * degree <= _GOOD_ENOUGH * int(work.sum()):
            break
    _, assigned = min(attempts, key=lambda attempt: attempt[0])
    chunks = documents.computed.tensor_split(sum(map(len, assigned)))
    return [torch.cat([chunks[index] for index in sorted(own)]) for own in assigned]


def _assign_chunks(work: list[int], degree: int) -> tuple[int, list[list[int]]]:
    """In each round the heaviest chunk goes to the least busy rank. Returns the busiest one's work too."""
    heaviest_first = sorted(range(len(work)), key=work.__getitem__, reverse=True)
    loads, assigned = [0] * degree, [list[int]() for _ in range(degree)]
    for start in range(0, len(work), degree):
        for rank, chunk in zip(
            sorted(range(degree), key=loads.__getitem__), heaviest_first[start:], strict=False
        ):
            loads[rank] += work[chunk]
            assigned[rank].append(chunk)
    return max(loads), assigned


_ALONE = Group(None)


class CPStrategy(TokenSharding):
    @abstractmethod
    def schedule(self, spans: Spans) -> list[RingStep]:
        """Made once for all the layers that have the same mask."""

    @abstractmethod
    def attend(self, operands: Operands, steps: list[RingStep]) -> Tensor: ...

    def heads_by_rank(self, count: int) -> list[int]:
        return [len(own) for own in torch.arange(count).tensor_split(self.group.size)]

    def to_heads(self, tensor: Tensor, heads: list[int]) -> Tensor:
        """From [own tokens, heads, ...] to [each rank's tokens in turn, own heads, ...].

        Heads that each serve several, as keys do, are repeated just enough that none spans two ranks.
        """
        served = sum(heads) // tensor.shape[1]
        if (kept := math.gcd(served, *heads)) < served:
            tensor = tensor.repeat_interleave(served // kept, 1)
        heads = [count // kept for count in heads]
        rows = torch.cat([part.flatten(0, 1) for part in tensor.split(heads, 1)])
        rows = self.group.all_to_all(rows, *self._row_counts(heads))
        return rows.unflatten(0, (sum(map(len, self.shards)), heads[self.group.rank]))

    def to_tokens(self, tensor: Tensor, heads: list[int]) -> Tensor:
        own_tokens, own_heads = self._row_counts(heads)
        parts = self.group.all_to_all(tensor.flatten(0, 1), own_heads, own_tokens).split(own_tokens)
        return torch.cat(
            [part.unflatten(0, (len(self.own), n)) for part, n in zip(parts, heads, strict=True)], 1
        )

    def as_full(self, tensor: Tensor) -> Tensor:
        """An activation in the shape that it has in one process, or itself if it shows no tokens."""
        if (dims := self._token_dims(tensor, (1, len(self.own)))) is None:
            return tensor
        return _by_token(tensor, dims, self.join, self.documents.shape)

    def as_shard(self, tensor: Tensor) -> Tensor:
        if (dims := self._token_dims(tensor, self.documents.shape)) is None:
            return tensor
        return _by_token(tensor, dims, self.shard, (1, len(self.own)))

    def is_full(self, tensor: Tensor) -> bool:
        return self._token_dims(tensor, self.documents.shape) is not None

    def _row_counts(self, heads: list[int]) -> tuple[list[int], list[int]]:
        """For each other rank: our tokens with its heads, and its tokens with our heads."""
        return (
            [len(self.own) * count for count in heads],
            [len(shard) * heads[self.group.rank] for shard in self.shards],
        )

    def _token_dims(self, tensor: Tensor, shape: tuple[int, int]) -> tuple[int, ...] | None:
        """Those of its rows and tokens: of hidden states, of heads, of positions with axes, or flattened."""
        for dims, ndim in (((0, 1), max(tensor.ndim, 2)), ((0, 2), 4), ((1, 2), 3)):
            if tensor.ndim == ndim and tuple(tensor.shape[dim] for dim in dims) == shape:
                return dims
        return (0,) if tensor.ndim == 2 and len(tensor) == math.prod(shape) else None

    def _assign(self) -> list[Tensor]:
        return shard_by_work(self.documents, self.group.size)

    def _step(self, spans: Spans, queries: Tensor, candidates: Tensor) -> RingStep:
        keys = candidates[self.documents.is_key[candidates]]
        levels = [own.among(queries, keys) for own in self.documents.levels(spans)]
        return RingStep(len(keys), cover_levels(levels, self.device))

    def _real_among(self, tokens: Tensor) -> Tensor:
        return to_device(self.documents.is_key[tokens].nonzero().squeeze(1), self.device)


class Ring(CPStrategy):
    """Queries stay, and each rank's keys go round the CP group. In backward their gradients follow them."""

    def schedule(self, spans: Spans) -> list[RingStep]:
        sources = (self.shards[self.group.rank - turn] for turn in range(self.group.size))
        return [self._step(spans, self.own, source) for source in sources]

    def attend(self, operands: Operands, steps: list[RingStep]) -> Tensor:
        return attend_blockwise(_with_keys(operands, self._real), steps, self.group)

    @cached_property
    def _real(self) -> Tensor:
        return self._real_among(self.own)


class KVAllGather(CPStrategy):
    """Queries stay, and keys and values are all-gathered over the CP group. Backward reduce-scatters."""

    def schedule(self, spans: Spans) -> list[RingStep]:
        return [self._step(spans, self.own, self.documents.computed)]

    def attend(self, operands: Operands, steps: list[RingStep]) -> Tensor:
        key_value = self._gather(operands.key_value).index_select(0, self._real)
        return attend_blockwise(replace(operands, key_value=key_value), steps, _ALONE)

    @cached_property
    def _real(self) -> Tensor:
        computed = self.documents.computed
        return self._slots[to_device(computed[self.documents.is_key[computed]], self.device)]


class Ulysses(CPStrategy):
    """In both passes, all-to-alls over the CP group take [tokens / cp, heads] to [tokens, heads / cp]."""

    def schedule(self, spans: Spans) -> list[RingStep]:
        return [self._step(spans, self.documents.computed, self.documents.computed)]

    def attend(self, operands: Operands, steps: list[RingStep]) -> Tensor:
        heads, sinks = self.heads_by_rank(operands.query.shape[1]), operands.sinks
        traded = Operands(
            self.to_heads(operands.query, heads),
            self.to_heads(operands.key_value, heads),
            None if sinks is None else sinks.split(heads)[self.group.rank],
            operands.scoring,
        )
        return self.to_tokens(attend_blockwise(_with_keys(traded, self._real), steps, _ALONE), heads)

    def _assign(self) -> list[Tensor]:
        return shard_in_order(self.documents, self.group.size)

    @cached_property
    def _real(self) -> Tensor:
        return self._real_among(self.documents.computed)


_TYPES: dict[str, type[CPStrategy]] = {"ulysses": Ulysses, "ring": Ring, "kvallgather": KVAllGather}


def strategy_for(kind: str, documents: Documents, group: Group, device: torch.device) -> CPStrategy:
    # With nothing to share out, each computes it all. A model would take one token for a step of decoding.
    if group.size == 1 or len(documents.computed) < 2 * group.size:
        return Ring(documents, _ALONE, device)
    return _TYPES[kind](documents, group, device)


def _with_keys(operands: Operands, index: Tensor) -> Operands:
    if len(index) == len(operands.key_value):
        return operands
    return replace(operands, key_value=operands.key_value.index_select(0, index))
