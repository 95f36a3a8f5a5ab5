"""Context parallelism for a model whose attention, or whose positions, are its own business.

Every causal model can go on from a key-value cache. So each rank takes one chunk of every row, and is given
a cache that stands for the chunks before it. It stores nothing: a layer's keys are gathered as they come.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, cache_utils

from fsdp_factory._base.chain import Forward
from fsdp_factory._base.compat.torch_internals import map_leaves, map_tensors
from fsdp_factory._base.errors import PlanError
from ..collectives import padded
from .strategies import TokenSharding

Gather = Callable[[Tensor, int], list[Tensor]]
"""From a tensor of this chunk and its dimension of tokens, those of all chunks up to this one."""

CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True)
class KVCacheCP:
    """What a dry run found out."""

    why: str
    """The reason, as a clause, that the tokens cannot be flattened."""
    updates: int = 0
    """How often one pass writes to the cache."""
    positions_from: int | None = None
    """If set, positions count the tokens other than this padding token, and start after its id."""


def sequence_chunks(length: int, count: int) -> list[range]:
    return [
        range(*ends) for ends in itertools.pairwise(length * index // count for index in range(count + 1))
    ]


class KVCacheSharding(TokenSharding):
    """The first rank has the last chunk, so rank 0, which reports and is planned for, has the most keys."""

    def cache(self) -> "GatheringCache":
        return GatheringCache(self._ranges[self.group.rank], self._gather_earlier)

    def _assign(self) -> list[Tensor]:
        self._ranges = sequence_chunks(self.documents.shape[1], self.group.size)[::-1]
        tokens = self.documents.tokens.view(self.documents.shape)
        return [tokens[:, own.start : own.stop].flatten() for own in self._ranges]

    def _gather_earlier(self, tensor: Tensor, dim: int) -> list[Tensor]:
        gathered = self.group.all_gather(padded(tensor, dim, max(map(len, self._ranges)))[None], 0)
        chunks = [own.narrow(dim, 0, len(run)) for own, run in zip(gathered, self._ranges, strict=True)]
        return chunks[self.group.rank :][::-1]


class GatheringCache(Cache):
    """A layer that is recomputed may write to it again."""

    def __init__(self, chunk: range, gather: Gather) -> None:
        super().__init__(layers=[])
        self.chunk, self._gather, self.updates = chunk, gather, 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = (torch.cat(self._chunks(states, -2), -2) for states in (key_states, value_states))
        return keys, values

    def update_compressed_states(
        self, states: Tensor, layer_idx: int, attention_mask: Tensor, query_length: int
    ) -> Tensor:
        """An indexer's keys. transformers' own layer knows how padding moves them."""
        layer, stop = cache_utils.DynamicCompressedLayer(), attention_mask.shape[1] - self.chunk.stop
        for chunk in self._chunks(states, 1):
            stop += chunk.shape[1]
            states = layer.update_compressed_states(chunk, attention_mask[:, :stop], chunk.shape[1])
        return states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.chunk.start

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.chunk.stop, 0

    def _chunks(self, states: Tensor, dim: int) -> list[Tensor]:
        if states.shape[dim] != len(self.chunk):
            raise PlanError("it caches something other than an entry for each token")
        self.updates += 1
        return self._gather(states, dim % states.ndim)


def run_chunk(
    forward: Forward, inputs: Mapping[str, Any], shape: tuple[int, int], cache: GatheringCache, how: KVCacheCP
) -> Any:
    """Runs a backbone on its inputs' chunk. Tensors in the output are shaped [1, tokens, ...]."""
    declared, own = inspect.signature(forward).parameters, slice(cache.chunk.start, cache.chunk.stop)
    if not (cache_name := next((name for name in CACHE_NAMES if name in declared), None)):
        raise PlanError("it takes no key-value cache")
    if how.positions_from is not None and inputs.get("position_ids") is None:
        inputs = {**inputs, "position_ids": _counted_positions(inputs, shape, how.positions_from)}

    def cut(name: str, tensor: Tensor) -> Tensor:
        if name == "position_ids":
            return tensor[..., own].contiguous()
        if tensor.shape[:2] == shape:
            return (tensor[:, : own.stop] if name == "attention_mask" else tensor[:, own]).contiguous()
        if name in declared:
            raise PlanError(
                f"{name} of shape {list(tensor.shape)} has no entry for each token, so it cannot be split "
                "among ranks. Use cp_size=1."
            )
        return tensor

    inputs = {
        name: map_tensors(lambda tensor, name=name: cut(name, tensor), value)  # type: ignore[misc]
        for name, value in inputs.items()
        if name not in CACHE_NAMES
    }
    output = forward(**inputs | {cache_name: cache, "use_cache": True})
    if how.updates and cache.updates != how.updates:
        raise PlanError(
            "under cp_size, this model's layers get each other's keys through its cache, and in this call "
            "they did not use it as they did in the dry run. Leave out encoder states, or use cp_size=1."
        )

    def as_varlen(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.shape[:2] == (shape[0], len(cache.chunk)) and leaf.ndim > 2:
            return leaf.flatten(0, 1)[None]
        return None if isinstance(leaf, Cache) else leaf

    return map_leaves(as_varlen, output)


def _counted_positions(inputs: Mapping[str, Any], shape: tuple[int, int], padding: int) -> Tensor:
    """As RoBERTa has them. From a cache it would count the padding of earlier chunks too."""
    if (tokens := inputs.get("input_ids")) is None:
        return torch.arange(shape[1], device=inputs["inputs_embeds"].device).expand(shape) + padding + 1
    return (tokens != padding).cumsum(1) * (tokens != padding) + padding
