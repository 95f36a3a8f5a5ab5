"""Which pieces of a parameter a rank holds, and who else holds them.

Loading, initialising, gathering and clipping all ask this one map. It needs no process group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fsdp_factory._base.boxes import Box, overlap, relative, shape_of, whole, with_span
from fsdp_factory.config.sizes import Grid


def chunks(size: int, count: int) -> list[range]:
    """As `torch.chunk` cuts: equal chunks first, then a short one, then empty ones."""
    step = -(-size // count)
    return [range(min(index * step, size), min((index + 1) * step, size)) for index in range(count)]


@dataclass(frozen=True)
class Split:
    """How tensor or expert parallelism slices one dimension: for each way, the runs that it holds, in order.

    A fused QKV gives each way three runs. A replicated KV head is a run that several ways hold.
    """

    dim: int
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def even(cls, dim: int, size: int, ways: int) -> "Split":
        return cls(dim, tuple((run,) for run in chunks(size, ways)))

    @classmethod
    def of(cls, dim: int, runs: Sequence[Sequence[range]]) -> "Split":
        """Cuts the runs at one another's ends, so that any two are equal or apart."""
        ends = sorted({end for own in runs for run in own for end in (run.start, run.stop)})
        atoms = [range(start, stop) for start, stop in pairwise(ends)]
        return cls(dim, tuple(tuple(a for a in atoms if any(a.start in run for run in own)) for own in runs))

    def size(self, way: int) -> int:
        return sum(map(len, self.runs[way]))

    def placed(self, way: int) -> Iterator[tuple[range, int]]:
        """Each run of a way, with where it starts in the way's slice."""
        offset = 0
        for run in self.runs[way]:
            yield run, offset
            offset += len(run)

    def take(self, tensor: Tensor, way: int, dim: int) -> Tensor:
        return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in self.runs[way]], dim)

    def holders(self, run: range) -> list[int]:
        return [way for way, own in enumerate(self.runs) if run in own]

    @property
    def is_even(self) -> bool:
        """Whether DTensor's `Shard` describes it."""
        return self == Split.even(self.dim, max(run.stop for own in self.runs for run in own), len(self.runs))


@dataclass(frozen=True)
class Piece:
    in_whole: Box
    in_local: Box
    is_first_copy: bool = True
    """True on one of the ranks that hold this piece, so that each element can count once."""


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    grid: Grid
    split: Split | None = None
    """None if every way holds the whole parameter."""
    shard_dim: int = 0

    @classmethod
    def of(
        cls, shape: tuple[int, ...], grid: Grid, split: Split | None, prefer_second_dim: bool
    ) -> "Placement":
        placement = cls(shape, grid, split)
        # FSDP can cut unevenly only on the first dimension.
        slices = (placement.slice_shape(way) for way in range(grid.ways))
        if prefer_second_dim and len(shape) > 1 and all(own[1] % grid.shards == 0 for own in slices):
            return cls(shape, grid, split, shard_dim=1)
        return placement

    def slice_shape(self, way: int) -> tuple[int, ...]:
        """What a way computes with, once FSDP has gathered it."""
        if self.split is None:
            return self.shape
        return shape_of(with_span(whole(self.shape), self.split.dim, 0, self.split.size(way)))

    def slice_pieces(self, way: int) -> list[Piece]:
        """Where a way's slice lies in the whole."""
        box = whole(self.shape)
        if (split := self.split) is None:
            return [Piece(box, box, way == 0)]
        return [
            Piece(
                with_span(box, split.dim, run.start, run.stop),
                with_span(box, split.dim, offset, offset + len(run)),
                way == split.holders(run)[0],
            )
            for run, offset in split.placed(way)
        ]

    def shard_box(self, way: int, shard: int) -> Box:
        """Where a shard lies in its way's slice."""
        box = whole(self.slice_shape(way))
        if self.grid.shards == 1:
            return box
        run = chunks(box[self.shard_dim].stop, self.grid.shards)[shard]
        return with_span(box, self.shard_dim, run.start, run.stop)

    def pieces(self, rank: int) -> list[Piece]:
        replica, shard, way = self.grid.coordinates(rank)
        held, pieces = self.shard_box(way, shard), []
        for piece in self.slice_pieces(way):
            if (common := overlap(piece.in_local, held)) is not None:
                # The corner of the whole, counted from that of the slice.
                corner = relative(piece.in_local, piece.in_whole)
                pieces.append(
                    Piece(
                        relative(common, corner), relative(common, held), piece.is_first_copy and not replica
                    )
                )
        return pieces
