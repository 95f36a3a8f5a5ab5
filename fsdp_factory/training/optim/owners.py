"""Which rank orthogonalises which matrix, and the pieces that travel there and back. It needs no ranks."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from fsdp_factory._base.boxes import Box, full_box, overlap, relative, shape_of, with_span
from fsdp_factory.parallel.placement import Chunk, Placement, chunk_ranges

BUCKET = 2**26
"""Entries that an owner holds at a time, unless one matrix has more."""


class MatrixPiece(NamedTuple):
    rank: int
    in_task: Box
    in_shard: Box
    is_source: bool
    """Whether the owner gets it from this rank. The result goes to all that hold it."""


@dataclass(frozen=True)
class OwnedMatrices:
    """One matrix, or some of a stack."""

    parameter: int
    shape: tuple[int, ...]
    owner: int
    pieces: tuple[MatrixPiece, ...]

    @property
    def cost(self) -> int:
        return _cost(self.shape)


def assign(placements: Sequence[Placement]) -> list[list[OwnedMatrices]]:
    """In buckets, each for one all-to-all there and one back. The costliest goes to the least busy holder."""
    parts = [(index, box, own) for index, own in enumerate(placements) for box in _boxes(own)]
    parts.sort(key=lambda part: (len(_holders(part[2], _ends(part[1]))) > 1, -_cost(shape_of(part[1]))))
    buckets, loads, held = [list[OwnedMatrices]()], dict[int, int](), dict[int, int]()
    for index, box, placement in parts:
        shape, owner = (
            shape_of(box),
            min(_holders(placement, _ends(box)), key=lambda rank: loads.get(rank, 0)),
        )
        if held.get(owner) and held[owner] + math.prod(shape) > BUCKET:
            buckets.append([])
            held.clear()
        loads[owner], held[owner] = loads.get(owner, 0) + _cost(shape), held.get(owner, 0) + math.prod(shape)
        buckets[-1].append(OwnedMatrices(index, shape, owner, _pieces(placement, _ends(box), owner)))
    return [bucket for bucket in buckets if bucket]


def _cost(shape: Sequence[int]) -> int:
    """Of a Newton-Schulz step: three matmuls."""
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * short * short * (2 * long + short)


def _ends(box: Box) -> tuple[int, int]:
    return box[0].start, box[0].stop


@functools.cache
def _chunks(placement: Placement) -> list[tuple[int, Chunk]]:
    return [(rank, chunk) for rank in placement.ranks for chunk in placement.chunks(rank)]


@functools.cache
def _holders(placement: Placement, ends: tuple[int, int]) -> list[int]:
    """Any rank may own a single matrix, even if its shard of that is empty."""
    if len(placement.shape) == 2:
        return placement.ranks
    box = with_span(full_box(placement.shape), 0, *ends)
    return sorted({rank for rank, chunk in _chunks(placement) if overlap(chunk.in_full, box)})


def _boxes(placement: Placement) -> Iterator[Box]:
    """A stack is cut where its holders change, and then among those, and to the size of a bucket."""
    box = full_box(placement.shape)
    if len(box) == 2:
        yield box
        return
    for start, stop in pairwise(sorted({end for _, own in _chunks(placement) for end in _ends(own.in_full)})):
        entries = (stop - start) * math.prod(placement.shape[1:])
        count = max(len(_holders(placement, (start, stop))), -(-entries // BUCKET))
        yield from (
            with_span(box, 0, start + own.start, start + own.stop)
            for own in chunk_ranges(stop - start, count)
            if own
        )


@functools.lru_cache(maxsize=2**14)
def _pieces(placement: Placement, ends: tuple[int, int], owner: int) -> tuple[MatrixPiece, ...]:
    box, chunks = with_span(full_box(placement.shape), 0, *ends), _chunks(placement)
    at_hand = [chunk.in_full for rank, chunk in chunks if rank == owner]
    return tuple(
        MatrixPiece(
            rank,
            relative(common, box),
            relative(common, relative(chunk.in_full, chunk.in_local)),
            rank == owner if chunk.in_full in at_hand else chunk.is_first_copy,
        )
        for rank, chunk in chunks
        if (common := overlap(chunk.in_full, box)) is not None
    )
