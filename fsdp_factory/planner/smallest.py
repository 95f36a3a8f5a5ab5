"""The smallest cluster on which some layout fits."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import PlanError
from .search import Search
from .study import Choice, Study

MOST_RANKS = 16384
_MOST_STEPS = 16
"""Up to this many sizes are tried in turn. More are bisected, which can miss a size that divides well."""


def smallest_cluster(
    study: Study, world: int, given: Mapping[str, Any], memory: int
) -> tuple[int, Choice] | None:
    """Larger than `world`, on which none fits, and of whole nodes unless one node is enough."""

    def fitting(ranks: int) -> Choice | None:
        try:
            best = Search(study, ranks, given, memory).run(only_leanest=True)[0]
        except PlanError:
            return None
        return best.choice if best.peak <= memory else None

    low, high = world, 2 * world
    while not (best := fitting(high)):
        if high >= MOST_RANKS:
            return None
        low, high = high, 2 * high
    per_node = study.hardware.devices_per_node
    step = math.lcm(*(given.get(field, 1) for field in ("fsdp_size", "tp_size", "cp_size", "ep_size")))
    sizes = [
        n for n in range(low + 1, high + per_node) if n % step == 0 and (n < per_node or n % per_node == 0)
    ]
    while len(sizes) > _MOST_STEPS:
        middle = len(sizes) // 2
        if found := fitting(sizes[middle]):
            high, best, sizes = sizes[middle], found, sizes[:middle]
        else:
            sizes = sizes[middle + 1 :]
    return next(((n, found) for n in sizes if (found := fitting(n))), (high, best))
