"""Attention as a sum over tiles, while the keys go round a ring of peers. A ring may have a single peer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fsdp_factory.ops.attention import attend, kernel_for
from fsdp_factory.ops.attention.block import Block, Kernel, Scoring, gradient_of_sinks

from ..collectives import Peers
from ..rng import draw_seed
from .tiles import Tile


@dataclass(frozen=True)
class Visit:
    """What to do with one peer's keys. This peer's own come first, then its predecessor's, and so on."""

    key_count: int
    tiles: Sequence[Tile]


@dataclass(frozen=True)
class Operands:
    query: Tensor
    """[tokens, heads, features]"""
    key_value: Tensor
    """Joined along the features, so that they travel as one."""
    sinks: Tensor | None
    """For each head, a score that takes weight and adds nothing."""
    scoring: Scoring


def attend_at_once(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring, tiles: Sequence[Tile]
) -> Tensor | None:
    """If one launch does it all, which leaves nothing to merge in fp32."""
    everything = [(slice(0, len(query)), slice(0, len(key)))]
    if [(tile.queries, tile.keys) for tile in tiles] != everything or scoring.dropout or not query.numel():
        return None
    block = Block(query, key, value, scoring, tiles[0].is_causal, tiles[0].mask(), band=tiles[0].band)
    return attend(kernel, block, sinks) if (kernel := kernel_for(block)) else None


def attend_blockwise(operands: Operands, visits: Sequence[Visit], ring: Peers) -> Tensor:
    if len(visits) == 1:
        key, value = operands.key_value.tensor_split([operands.query.shape[-1]], -1)
        output = attend_at_once(operands.query, key, value, operands.sinks, operands.scoring, visits[0].tiles)
        if output is not None:
            return output
    seed = draw_seed() if operands.scoring.dropout else 0
    walk = _Walk(visits, ring, operands.scoring, seed)
    return _BlockwiseAttention.apply(operands.query, operands.key_value, operands.sinks, walk)


@dataclass(frozen=True)
class _Walk:
    visits: Sequence[Visit]
    ring: Peers
    scoring: Scoring
    seed: int

    def circulate(self, key_value: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each peer's keys in turn. The next are on their way while the caller computes."""
        for turn, visit in enumerate(self.visits[1:]):
            arrival = self.ring.pass_on(key_value, visit.key_count)
            yield turn, key_value
            key_value = arrival()
        yield len(self.visits) - 1, key_value

    def blocks(self, turn: int, query: Tensor, key_value: Tensor) -> Iterator[tuple[Tile, Kernel, Block]]:
        (_, heads, features), seeds = query.shape, count(self.seed + turn, len(self.visits))

        # Not a recursive closure: that is a cycle, which would keep the keys until a garbage collection.
        waiting = list(reversed(self.visits[turn].tiles)) if heads else []
        while waiting:
            tile = waiting.pop()
            own, (key, value) = query[tile.queries], key_value[tile.keys].tensor_split([features], -1)
            block = Block(own, key, value, self.scoring, tile.is_causal, tile.mask(), next(seeds), tile.band)
            if kernel := kernel_for(block):
                yield tile, kernel, block
            else:
                waiting += reversed(tile.parts())


class _BlockwiseAttention(torch.autograd.Function):
    """Saves only this peer's operands and result. A query that sees no key gets zeros."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key_value: Tensor, sinks: Tensor | None, walk: _Walk) -> Tensor:
        tokens, heads, features = query.shape
        output = query.new_zeros(tokens, heads, key_value.shape[-1] - features, dtype=torch.float32)
        log_total = output.new_full((tokens, heads), -torch.inf)
        if sinks is not None:
            log_total.copy_(sinks)
        for turn, visiting in walk.circulate(key_value):
            for tile, kernel, block in walk.blocks(turn, query, visiting):
                _merge_(output[tile.queries], log_total[tile.queries], *kernel.forward(block))
        output, ctx.walk = output.to(query.dtype), walk
        ctx.save_for_backward(query, key_value, sinks, output, log_total)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key_value, sinks, output, log_total = ctx.saved_tensors
        walk, grad, features = ctx.walk, grad.contiguous(), query.shape[-1]
        grad_query, arrival = torch.zeros_like(query, dtype=torch.float32), None
        for turn, visiting in walk.circulate(key_value):
            grad_visiting = torch.zeros_like(visiting, dtype=torch.float32)
            for tile, kernel, block in walk.blocks(turn, query, visiting):
                rows = tile.queries
                parts = kernel.backward(block, output[rows], log_total[rows], grad[rows])
                totals = (grad_query[rows], *grad_visiting[tile.keys].tensor_split([features], -1))
                for total, part in zip(totals, parts, strict=True):
                    total += part
            # The keys' gradient follows them one turn behind, and the last turn brings it home.
            if arrival:
                grad_visiting += arrival()
            arrival = walk.ring.pass_on(grad_visiting, walk.visits[(turn + 1) % len(walk.visits)].key_count)
        grad_sinks = gradient_of_sinks(sinks, output, log_total, grad)
        assert arrival is not None
        return grad_query.to(query.dtype), arrival().to(key_value.dtype), grad_sinks, None


def _merge_(output: Tensor, log_total: Tensor, new_output: Tensor, new_log_total: Tensor) -> None:
    output.lerp_(new_output.float(), (new_log_total - log_total).sigmoid_().unsqueeze(-1))
    torch.logaddexp(log_total, new_log_total, out=log_total)
