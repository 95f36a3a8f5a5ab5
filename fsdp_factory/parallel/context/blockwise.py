"""Attention as a sum over tiles, while the keys go round a ring of ranks. A ring may have a single rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.kept import kept_whole
from fsdp_factory.ops.attention import attend, kernel_for
from fsdp_factory.ops.attention.block import Block, Kernel, Reversed, Scoring, gradient_of_sinks
from ..collectives import Group
from ..rng import draw_seed
from .documents import Tile


@dataclass(frozen=True)
class RingStep:
    """What to do with one rank's keys. This rank's own come first, then its predecessor's, and so on."""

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


def one_launch(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, tiles: Sequence[Tile]
) -> tuple[Kernel, Block] | None:
    """If one launch does it all, which leaves nothing to merge in fp32."""
    everything = [(slice(0, len(query)), slice(0, len(key)))]
    if [(tile.queries, tile.keys) for tile in tiles] != everything or scoring.dropout or not query.numel():
        return None
    block = Block(query, key, value, scoring, tiles[0].is_causal, tiles[0].mask(), band=tiles[0].band)
    return (kernel, block) if (kernel := kernel_for(block)) and not tiles[0].is_reversed else None


def attend_blockwise(operands: Operands, steps: Sequence[RingStep], ring: Group) -> Tensor:
    if len(steps) == 1:
        key, value = operands.key_value.tensor_split([operands.query.shape[-1]], -1)
        if launch := one_launch(operands.query, key, value, operands.scoring, steps[0].tiles):
            return attend(*launch, operands.sinks)
    seed = draw_seed() if operands.scoring.dropout else 0
    schedule = RingSchedule(steps, ring, operands.scoring, seed)
    return _BlockwiseAttention.apply(operands.query, operands.key_value, operands.sinks, schedule)


@dataclass(frozen=True)
class RingSchedule:
    steps: Sequence[RingStep]
    ring: Group
    scoring: Scoring
    seed: int

    def circulate(self, key_value: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's keys in turn. The next are on their way while the caller computes."""
        for index, step in enumerate(self.steps[1:]):
            arrival = self.ring.ring_send_recv(key_value, step.key_count)
            yield index, key_value
            key_value = arrival()
        yield len(self.steps) - 1, key_value

    def attend(self, query: Tensor, key_value: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, heads, features = query.shape
        output = query.new_zeros(tokens, heads, key_value.shape[-1] - features, dtype=torch.float32)
        lse = output.new_full((tokens, heads), -torch.inf)
        if sinks is not None:
            lse.copy_(sinks)
        for index, remote in self.circulate(key_value):
            for tile, kernel, block in self.blocks(index, query, remote):
                _merge_(output[tile.queries], lse[tile.queries], *kernel.forward(block))
        return output.to(query.dtype), lse

    def gradients(
        self,
        query: Tensor,
        key_value: Tensor,
        sinks: Tensor | None,
        output: Tensor,
        lse: Tensor,
        grad: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        grad, features = grad.contiguous(), query.shape[-1]
        grad_query, arrival = torch.zeros_like(query, dtype=torch.float32), None
        for index, remote in self.circulate(key_value):
            grad_remote = torch.zeros_like(remote, dtype=torch.float32)
            for tile, kernel, block in self.blocks(index, query, remote):
                rows = tile.queries
                parts = kernel.backward(block, output[rows], lse[rows], grad[rows])
                totals = (grad_query[rows], *grad_remote[tile.keys].tensor_split([features], -1))
                for total, part in zip(totals, parts, strict=True):
                    total += part
            # The keys' gradient follows them one turn behind, and the last turn brings it home.
            if arrival:
                grad_remote += arrival()
            arrival = self.ring.ring_send_recv(
                grad_remote, self.steps[(index + 1) % len(self.steps)].key_count
            )
        grad_sinks = gradient_of_sinks(sinks, output, lse, grad)
        assert arrival is not None
        return grad_query.to(query.dtype), arrival().to(key_value.dtype), grad_sinks

    def blocks(self, index: int, query: Tensor, key_value: Tensor) -> Iterator[tuple[Tile, Kernel, Block]]:
        (_, heads, features), seeds = query.shape, count(self.seed + index, len(self.steps))

        # Not a recursive closure: that is a cycle, which would keep the keys until a garbage collection.
        waiting = list(reversed(self.steps[index].tiles)) if heads else []
        while waiting:
            tile = waiting.pop()
            own, (key, value) = query[tile.queries], key_value[tile.keys].tensor_split([features], -1)
            block = Block(own, key, value, self.scoring, tile.is_causal, tile.mask(), next(seeds), tile.band)
            if kernel := kernel_for(block):
                yield tile, Reversed(kernel) if tile.is_reversed else kernel, block
            else:
                waiting += reversed(tile.parts())


class _BlockwiseAttention(torch.autograd.Function):
    """Saves only this rank's operands and result. A query that sees no key gets zeros."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key_value: Tensor, sinks: Tensor | None, schedule: RingSchedule
    ) -> Tensor:
        output, lse = kept_whole(lambda: schedule.attend(query, key_value, sinks))
        ctx.schedule = schedule
        ctx.save_for_backward(query, key_value, sinks, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.schedule.gradients(*ctx.saved_tensors, grad), None


def _merge_(output: Tensor, lse: Tensor, new_output: Tensor, new_lse: Tensor) -> None:
    """Merges a tile's [queries, heads, features] into the output so far, weighted by their LSEs."""
    output.lerp_(new_output.float(), (new_lse - lse).sigmoid_().unsqueeze(-1))
    torch.logaddexp(lse, new_lse, out=lse)
