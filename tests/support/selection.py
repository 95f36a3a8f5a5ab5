"""Which tests a plain `pytest` runs. With `--all`, or with paths, none is left out."""

import zlib
from collections import defaultdict

ONE_IN = 5


def left_out(items):
    """The `slow` tests, and of each `grid` all but a sample in which every parameter takes every value."""
    grids = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow"):
            yield item
        elif item.get_closest_marker("grid"):
            grids[item.function].append(item)
    for cases in grids.values():
        seen = set()
        for turn, case in enumerate(sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))):
            values = {(name, _label(value)) for name, value in case.callspec.params.items()}
            if turn % ONE_IN and values <= seen:
                yield case
            seen |= values


def _label(value):
    return getattr(value, "__name__", None) or repr(value)
