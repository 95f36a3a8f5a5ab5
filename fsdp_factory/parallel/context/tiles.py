"""Covering the pairs of a query and a key that it sees with tiles. What no tile covers costs nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .documents import Spans

MASKED_QUERIES = 256
"""The most that a tile with a mask has. It has at most three times as many keys."""


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: slice
    is_causal: bool = False
    spans: Spans | None = None
    """On the device, and counted from the tile's corner, if it needs a mask."""

    def mask(self) -> Tensor | None:
        if self.spans is None:
            return None
        keys = torch.arange(self.keys.stop - self.keys.start, device=self.spans.start.device)
        return (keys >= self.spans.start[:, None]) & (keys < self.spans.stop[:, None])


def cover(spans: Spans, device: torch.device, offset: int = 0) -> Iterator[Tile]:
    """`offset` is the index of the first query."""
    start, stop = spans
    sees_any = stop > start
    is_cut = (start.diff() > 1) | (stop.diff() > 1) | sees_any.diff()
    is_apart = start[1:] >= stop[:-1]
    is_cut[:-1] |= is_apart[:-1] & ~is_apart[1:]  # after documents of one token, which share a tile
    for first, end in pairwise(F.pad(is_cut, (1, 1), value=True).nonzero().squeeze(1).tolist()):
        if sees_any[first]:
            yield from _cover_run(Spans(start[first:end], stop[first:end]), device, offset + first)


def _cover_run(spans: Spans, device: torch.device, offset: int) -> Iterator[Tile]:
    """For queries that all see a key, and whose bounds rise by at most one from each to the next."""
    start, stop = spans
    count = len(start)
    queries = slice(offset, offset + count)
    anyones, everyones = slice(int(start[0]), int(stop[-1])), slice(int(start[-1]), int(stop[0]))
    if anyones == everyones:
        yield Tile(queries, everyones)
    elif anyones.start == everyones.start and anyones.stop - everyones.stop == count - 1:
        corner = anyones.stop - count
        if corner > anyones.start:
            yield Tile(queries, slice(anyones.start, corner))
        yield Tile(queries, slice(corner, anyones.stop), is_causal=True)
    elif everyones.stop - everyones.start >= MASKED_QUERIES:
        yield from cover(Spans(start, stop.clamp(max=everyones.start)), device, offset)
        yield Tile(queries, everyones)
        yield from cover(Spans(start.clamp(min=everyones.stop), stop), device, offset)
    elif count <= MASKED_QUERIES:
        yield Tile(queries, anyones, spans=Spans(*((bound - anyones.start).to(device) for bound in spans)))
    else:
        half = count // 2
        yield from _cover_run(Spans(start[:half], stop[:half]), device, offset)
        yield from _cover_run(Spans(start[half:], stop[half:]), device, offset + half)
