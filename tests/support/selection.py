"""Which tests run when no path is named: the `quick` tier, the `slow` one, or all."""

import zlib
from collections import defaultdict

QUICK_ONE_IN, SLOW_ONE_IN = 24, 12


def tiers(items):
    """A grid has a few cases in its own tier. With those in the slow one, every parameter has every value."""
    found, grids = {}, defaultdict(list)
    for item in items:
        found[item] = next((tier for tier in ("long", "slow") if item.get_closest_marker(tier)), "quick")
        if found[item] != "long" and item.get_closest_marker("grid"):
            grids[item.function].append(item)
    for cases in grids.values():
        seen = set()
        for turn, case in enumerate(sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))):
            values = {(name, _label(value)) for name, value in case.callspec.params.items()}
            if turn % QUICK_ONE_IN:
                found[case] = "long" if turn % SLOW_ONE_IN and values <= seen else "slow"
            seen |= values
    return found


def _label(value):
    return getattr(value, "__name__", None) or repr(value)
