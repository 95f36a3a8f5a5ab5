"""What each optimizer keeps for a rank's shards, and the memory and time that an update takes."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fsdp_factory.parallel.placement import Placement
from fsdp_factory.training.optim import adamw_8bit, owners
from fsdp_factory.training.optim.roles import ParameterRole
from .hardware import Hardware

_PASSES = {None: 18, "adamw": 7, "adamw_8bit": 40, "adafactor": 12, "muon": 10}
"""How often an update reads or writes something of a gradient's size. A fused one does so least."""
_NEWTON_SCHULZ_STEPS = 5


class Trained(NamedTuple):
    placement: Placement
    role: ParameterRole
    shard: int
    """Rank 0's entries."""
    copies: int


def state_bytes(optimizer: str | None, trained: Sequence[Trained]) -> int:
    def of_one(own: Trained) -> float:
        shape = own.placement.shape
        if optimizer == "adamw_8bit" and adamw_8bit.is_quantized(shape):
            return 2 * own.shard * (1 + 4 / adamw_8bit.BLOCK)
        if optimizer == "adafactor":
            return 4 * (own.shard if len(shape) < 2 else math.prod(shape[:-2]) * sum(shape[-2:]))
        return 4 * own.shard * (1 if optimizer == "muon" and own.role.is_matrix else 2)

    return round(sum(of_one(own) * own.copies for own in trained))


def scratch_bytes(optimizer: str | None, trained: Sequence[Trained], is_accelerator: bool) -> int:
    shards = [0, *(4 * own.shard for own in trained)]
    if optimizer is None:
        # torch's default AdamW takes the root of all second moments at once on an accelerator. On the CPU it
        # goes parameter by parameter, with two temporaries, and the last one's denominator still alive.
        at_once = sum(4 * own.shard * own.copies for own in trained)
        return (
            at_once
            if is_accelerator
            else max((last + 2 * size for last, size in pairwise(shards)), default=0)
        )
    if optimizer == "muon":
        # In bf16: what an owner has, the batch made of that, and three terms of an iteration.
        matrices = [own for own in trained if own.role.is_matrix]
        share = sum(
            math.prod(own.placement.shape) * own.copies / own.placement.grid.world for own in matrices
        )
        largest = max((math.prod(own.placement.shape[-2:]) for own in matrices), default=0)
        return round(2 * 5 * max(min(share, owners.BUCKET), largest))
    return max(shards) * {"adamw": 0, "adamw_8bit": 5, "adafactor": 2}[optimizer]


def update_seconds(optimizer: str | None, trained: Sequence[Trained], hardware: Hardware) -> float:
    def flops(own: Trained) -> float:
        *stack, short, long = (*own.placement.shape[:-2], *sorted(own.placement.shape[-2:]))
        each = _NEWTON_SCHULZ_STEPS * 2 * short**2 * (2 * long + short)
        return each * math.prod(stack) * own.copies / own.placement.grid.world

    moved = _PASSES[optimizer] * 4 * sum(own.shard * own.copies for own in trained)
    matrices = [own for own in trained if optimizer == "muon" and own.role.is_matrix]
    return moved / hardware.memory_bandwidth + sum(map(flops, matrices)) / hardware.rate("bf16")
