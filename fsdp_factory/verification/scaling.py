"""Fitting a layout on this machine, with every axis that it has."""

import itertools
import math

from ..config.sizes import Grid, Sizes, divisors


def axes_of(sizes: Sizes) -> dict[str, int]:
    dense, experts = sizes.dense, sizes.experts or Grid(1, 1)
    return {
        "ranks": sizes.world,
        "dp": sizes.dp,
        "fsdp": dense.shards,
        "replicas": dense.replicas,
        "tp": sizes.tp,
        "cp": sizes.cp,
        "ep": experts.ways,
        "ep_fsdp": experts.shards,
        "ep_replicas": experts.replicas,
    }


def scaled_down(sizes: Sizes, most_ranks: int) -> Sizes:
    """The layout itself if it has no more ranks than that, and otherwise its smallest likeness."""
    if sizes.world <= most_ranks:
        return sizes
    wanted = axes_of(sizes)
    for world in range(1, sizes.world):
        # Divisors of the real sizes divide whatever those did.
        for tp, ep in itertools.product(*(divisors(math.gcd(wanted[axis], world)) for axis in ("tp", "ep"))):
            for cp, shards, expert_shards in itertools.product(
                divisors(world // tp), divisors(world // tp), divisors(world // ep)
            ):
                experts = Grid(world // ep // expert_shards, expert_shards, ep) if ep > 1 else None
                small = Sizes(Grid(world // tp // shards, shards, tp), experts, cp)
                if all((size > 1) == (wanted[axis] > 1) for axis, size in axes_of(small).items()):
                    return small
    return sizes
