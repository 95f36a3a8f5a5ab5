"""Which keys each token sees, and tiles that cover those pairs. What no tile covers costs nothing."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.errors import PlanError
from fsdp_factory.ops.attention.block import Band
from fsdp_factory.runtime.transfer import to_device, to_host
from .exchange import NO_TOKEN
from .prefix_tree import PrefixTree

POSITIONS = "position_ids"


class Spans(NamedTuple):
    """For each query, the keys from `start` up to `stop`."""

    start: Tensor
    stop: Tensor

    def among(self, queries: Tensor, keys: Tensor) -> "Spans":
        """For some of the queries, counted within some of the keys. Both are in rising order."""
        return Spans(*(torch.searchsorted(keys, bound[queries]) for bound in self))


class DocumentSegment(NamedTuple):
    """A stretch of a document that no other branches off from, but at its end."""

    tokens: Tensor
    after: int
    """The token before its first, if there is one."""
    is_continued: bool


@dataclass(frozen=True)
class Documents:
    """Each tensor has an entry for every token of the flattened sequence, and is on the host.

    Padding belongs to the document before it, or else to the row's first. It looks, but is not seen.
    """

    shape: tuple[int, int]
    is_real: Tensor
    spans: Spans
    first_real: Tensor
    is_packed: bool
    apart: Spans | None = None
    """If set, attention goes by these in place of `spans`."""
    tree: PrefixTree | None = None

    @classmethod
    def of(cls, shape: tuple[int, int], mask: Tensor | None, positions: Tensor | None) -> Self:
        is_real = torch.ones(shape, dtype=torch.bool) if mask is None else to_host(mask).bool()
        is_first = torch.zeros(shape, dtype=torch.bool)
        if positions is not None:
            is_first = restarts(positions := to_host(positions), is_real)
            _refuse_other_restarts(positions, is_real)
        is_packed = bool(is_first.any())
        is_first[:, 0] = True
        spans = _spans_from(is_first.flatten())
        real = F.pad(is_real.flatten().nonzero().squeeze(1), (0, 1), value=is_real.numel())
        first_real = real[torch.searchsorted(real, spans.start)]
        return cls(shape, is_real.flatten(), spans, first_real, is_packed)

    def __len__(self) -> int:
        return len(self.is_real)

    @property
    def tokens(self) -> Tensor:
        return torch.arange(len(self))

    @functools.cached_property
    def computed(self) -> Tensor:
        """The tokens that go through the model."""
        return self.tokens[self.tree.originals == self.tokens] if self.tree else self.tokens

    def original(self, tokens: Tensor) -> Tensor:
        """Those that are computed in their place."""
        return self.tree.originals[tokens].where(tokens != NO_TOKEN, NO_TOKEN) if self.tree else tokens

    @property
    def is_key(self) -> Tensor:
        return torch.ones_like(self.is_real) if self.apart else self.is_real

    @functools.cached_property
    def members(self) -> list[Tensor]:
        """Each document's tokens. Beside packed ones, a row's padding is a document too."""
        tokens, numbers = self.tokens, self.tree.path_starts if self.tree else self.spans.start
        if self.is_packed:
            numbers = numbers.where(self.is_real, len(self) + tokens // self.shape[1])
        if self.tree:
            is_loose = self.tree.is_copy & ~self.is_real & self.is_packed
            tokens = tokens[(self.tree.originals != NO_TOKEN) & ~is_loose]
        numbers, order = numbers[tokens].sort(stable=True)
        members = tokens[order].split(numbers.unique_consecutive(return_counts=True)[1].tolist())
        return sorted(
            (own for own in members if self.original(own[-1]) == own[-1]), key=lambda own: int(own[0])
        )

    @functools.cached_property
    def segments(self) -> list[DocumentSegment]:
        """The computed tokens of the `members`. Each comes after the one that it continues."""
        if not self.tree:
            return [DocumentSegment(own, NO_TOKEN, False) for own in self.members]
        own_parts = [own[self.original(own) == own] for own in self.members]
        forks = [
            int(self.original(whole[-len(own) - 1])) if len(own) < len(whole) else NO_TOKEN
            for whole, own in zip(self.members, own_parts, strict=True)
        ]
        is_fork, segments = torch.isin(self.tokens, torch.tensor(forks)), []
        for own, after in zip(own_parts, forks, strict=True):
            for tokens in own.tensor_split(is_fork[own[:-1]].nonzero().squeeze(1) + 1):
                segments.append(DocumentSegment(tokens, after, bool(is_fork[tokens[-1]])))
                after = int(tokens[-1])
        return segments

    def levels(self, spans: Spans) -> list[Spans]:
        """The same keys, as spans of computed tokens."""
        if not self.tree:
            return [spans]
        self.tree.require_same_view(spans.stop, self.is_real)
        return [Spans(*own) for own in self.tree.levels(*spans)]

    def with_padding_apart(self) -> Self:
        """Each run of padding as a document, so that one varlen call serves. Its outputs are then others."""
        is_real, is_first = self.is_real, self.spans.start == self.tokens
        changes = F.pad(is_real.diff(), (1, 0))
        if (changes & is_real & (self.first_real != self.tokens)).any():  # a gap within a document
            return self
        return replace(self, apart=_spans_from(is_first | changes))

    def causal(self, window: int | None = None, chunk: int | None = None) -> Spans:
        tokens, start = self.tokens, (self.apart or self.spans).start
        if window:
            start = start.maximum(tokens - window + 1)
        if chunk:
            start = start.maximum(tokens - (tokens - self.first_real) % chunk)
        return Spans(start, tokens + 1)

    def bidirectional(self, window: int | None = None) -> Spans:
        return self.clip(Spans(self.tokens - window, self.tokens + window + 1) if window else self.spans)

    def clip(self, spans: Spans) -> Spans:
        start, stop = self.apart or self.spans
        return Spans(spans.start.maximum(start), spans.stop.minimum(stop))

    def indices(self) -> Tensor:
        """Each token's index in the row that plain transformers would run it in."""
        return (self.tokens - (self.first_real if self.is_packed else self.spans.start)).clamp(min=0)


def _spans_from(is_first: Tensor) -> Spans:
    starts, document = is_first.nonzero().squeeze(1), is_first.cumsum(0) - 1
    return Spans(starts[document], F.pad(starts[1:], (0, 1), value=len(is_first))[document])


def openings(positions: Tensor, is_real: Tensor) -> Tensor:
    """The real tokens at position 0, which positions with several axes must be on all of them."""
    return (positions == 0).reshape(-1, *positions.shape[-2:]).all(0) & is_real


def restarts(positions: Tensor, is_real: Tensor) -> Tensor:
    """The first tokens of all documents but each row's first."""
    return openings(positions, is_real) & (is_real.cumsum(1) > 1)


def _refuse_other_restarts(positions: Tensor, is_real: Tensor) -> None:
    if positions.ndim != 2:  # an image's positions fall as a matter of course
        return
    rows, real = is_real.nonzero()[:, 0], positions.expand(is_real.shape)[is_real]
    if len(fallen := real[1:][(real.diff() < 0) & (rows.diff() == 0) & (real[1:] != 0)]):
        raise PlanError(
            f"position_ids fall back to {int(fallen[0])} within a row, which may or may not mean a new "
            "document. Start each packed document at 0."
        )


MASKED_QUERIES = 256
"""The most that a tile with a mask has. It has at most three times as many keys."""


@dataclass(frozen=True)
class Tile:
    queries: slice
    keys: slice
    is_causal: bool = False
    spans: Spans | None = None
    """On the device, and counted from the tile's corner, if it needs a mask."""
    band: Band | None = None
    parts: Callable[[], Sequence["Tile"]] = tuple
    """Tiles without a band that cover the same pairs, for the kernels that take none."""
    is_reversed: bool = False
    """Causal from the end, as a window's far edge is: query i sees the keys from i on."""

    def mask(self) -> Tensor | None:
        if self.spans is None:
            return None
        keys = torch.arange(self.keys.stop - self.keys.start, device=self.spans.start.device)
        return (keys >= self.spans.start[:, None]) & (keys < self.spans.stop[:, None])


def cover_levels(levels: Sequence[Spans], device: torch.device) -> list[Tile]:
    own, *ancestors = levels
    return [*cover_with_bands(own, device), *(tile for spans in ancestors for tile in cover(spans, device))]


def cover_with_bands(spans: Spans, device: torch.device) -> Iterator[Tile]:
    """As `cover`, but a stretch of whole causal documents is one tile, and so one launch."""
    start, stop = spans
    opens = stop - start == 1
    goes_on = F.pad(stop.diff() == 1, (1, 0))
    done = 0
    for first, end in pairwise(F.pad(~goes_on, (0, 1), value=True).nonzero().squeeze(1).tolist()):
        if opens[first] and (tile := _band(Spans(start[first:end], stop[first:end]), device, first)):
            yield from cover(Spans(start[done:first], stop[done:first]), device, done) if done < first else ()
            yield tile
            done = end
    if done < len(start):
        yield from cover(Spans(start[done:], stop[done:]), device, done)


def _band(spans: Spans, device: torch.device, offset: int) -> Tile | None:
    """For queries that each see one key further than the last. None if a band is not exact, or no help."""
    start, stop = spans
    opens, window = stop - start == 1, int((stop - start).max())
    document_start = start.where(opens, 0).cummax(0).values
    has_window = not start.equal(document_start)
    if not (start.equal(document_start.maximum(stop - window)) and (has_window or opens[1:].any())):
        return None
    ends = F.pad(opens[1:], (0, 1), value=True).nonzero().squeeze(1) + 1
    return Tile(
        slice(offset, offset + len(start)),
        slice(int(start[0]), int(stop[-1])),
        is_causal=True,
        band=Band(ends.tolist(), window if has_window else None, device),
        parts=functools.cache(lambda: list(cover(spans, device, offset))),
    )


def cover(spans: Spans, device: torch.device, offset: int = 0) -> Iterator[Tile]:
    """`offset` is the index of the first query."""
    start, stop = spans
    sees_any = stop > start
    steps = torch.stack([start.diff(), stop.diff()])
    is_cut = ((steps < 0) | (steps > 1)).any(0) | sees_any.diff()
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
    elif anyones.stop == everyones.stop and everyones.start - anyones.start == count - 1 >= MASKED_QUERIES:
        corner = anyones.start + count
        yield Tile(queries, slice(anyones.start, corner), is_causal=True, is_reversed=True)
        if corner < anyones.stop:
            yield Tile(queries, slice(corner, anyones.stop))
    elif everyones.stop - everyones.start >= MASKED_QUERIES:
        yield from cover(Spans(start, stop.clamp(max=everyones.start)), device, offset)
        yield Tile(queries, everyones)
        yield from cover(Spans(start.clamp(min=everyones.stop), stop), device, offset)
    elif count <= MASKED_QUERIES:
        yield Tile(queries, anyones, spans=Spans(*to_device(torch.stack(spans) - anyones.start, device)))
    else:
        half = count // 2
        yield from _cover_run(Spans(start[:half], stop[:half]), device, offset)
        yield from _cover_run(Spans(start[half:], stop[half:]), device, offset + half)
