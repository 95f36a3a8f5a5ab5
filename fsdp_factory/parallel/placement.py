"""Which chunks of a parameter a rank holds, and who else holds them.

Loading, initialising, gathering and clipping all ask this one map. It needs no process group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fsdp_factory._base.boxes import Box, full_box, overlap, relative, shape_of, with_span
from fsdp_factory.config.sizes import Grid


def chunk_ranges(size: int, count: int) -> list[range]:
    """As `torch.chunk` cuts: equal chunks first, then a short one, then empty ones."""
    step = -(-size // count)
    return [range(min(index * step, size), min((index + 1) * step, size)) for index in range(count)]


@dataclass(frozen=True)
class Split:
    """How TP or EP cuts one dimension: for each rank of that group (`mp_rank`), the runs that it holds.

    A fused QKV gives each rank three runs. A replicated KV head is a run that several ranks hold.
    """

    dim: int
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def even(cls, dim: int, size: int, degree: int) -> "Split":
        return cls(dim, tuple((run,) for run in chunk_ranges(size, degree)))

    @classmethod
    def of(cls, dim: int, runs: Sequence[Sequence[range]]) -> "Split":
        """Cuts the runs at one another's ends, so that any two are equal or apart."""
        ends = sorted({end for own in runs for run in own for end in (run.start, run.stop)})
        atoms = [range(start, stop) for start, stop in pairwise(ends)]
        return cls(dim, tuple(tuple(a for a in atoms if any(a.start in run for run in own)) for own in runs))

    def size(self, mp_rank: int) -> int:
        return sum(map(len, self.runs[mp_rank]))

    def placed(self, mp_rank: int) -> Iterator[tuple[range, int]]:
        """Each run of a TP or EP rank, with where it starts in the unsharded tensor."""
        offset = 0
        for run in self.runs[mp_rank]:
            yield run, offset
            offset += len(run)

    def take(self, tensor: Tensor, mp_rank: int, dim: int) -> Tensor:
        return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in self.runs[mp_rank]], dim)

    def holders(self, run: range) -> list[int]:
        return [mp_rank for mp_rank, own in enumerate(self.runs) if run in own]

    @property
    def is_even(self) -> bool:
        """Whether DTensor's `Shard` describes it."""
        return self == Split.even(self.dim, max(run.stop for own in self.runs for run in own), len(self.runs))


@dataclass(frozen=True)
class Chunk:
    in_full: Box
    in_local: Box
    is_first_copy: bool = True
    """True on one of the ranks that hold this chunk, so that each element can count once."""


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    grid: Grid
    split: Split | None = None
    """None if every rank holds the full parameter."""
    shard_dim: int = 0
    pp_ranks: tuple[int, ...] = ()
    """Under PP, the indices on that axis of the grids that hold it."""

    @classmethod
    def of(
        cls, shape: tuple[int, ...], grid: Grid, split: Split | None, prefer_second_dim: bool
    ) -> "Placement":
        placement = cls(shape, grid, split)
        # FSDP can cut unevenly only on the first dimension.
        slices = (placement.unsharded_shape(mp_rank) for mp_rank in range(grid.degree))
        if prefer_second_dim and len(shape) > 1 and all(own[1] % grid.shards == 0 for own in slices):
            return cls(shape, grid, split, shard_dim=1)
        return placement

    @property
    def is_whole(self) -> bool:
        return self.grid.shards == 1 and self.split is None and not self.pp_ranks

    @property
    def ranks(self) -> list[int]:
        """Those of the grids that hold it."""
        size = self.grid.world
        return [index * size + place for index in self.pp_ranks or (0,) for place in range(size)]

    def is_on(self, rank: int) -> bool:
        return not self.pp_ranks or rank // self.grid.world in self.pp_ranks

    def unsharded_shape(self, mp_rank: int) -> tuple[int, ...]:
        """What a TP or EP rank computes with, once FSDP has gathered it."""
        if self.split is None:
            return self.shape
        return shape_of(with_span(full_box(self.shape), self.split.dim, 0, self.split.size(mp_rank)))

    def unsharded_chunks(self, mp_rank: int) -> list[Chunk]:
        """Where a TP or EP rank's unsharded tensor lies in the full one."""
        box = full_box(self.shape)
        if (split := self.split) is None:
            return [Chunk(box, box, mp_rank == 0)]
        return [
            Chunk(
                with_span(box, split.dim, run.start, run.stop),
                with_span(box, split.dim, offset, offset + len(run)),
                mp_rank == split.holders(run)[0],
            )
            for run, offset in split.placed(mp_rank)
        ]

    def shard_box(self, mp_rank: int, shard: int) -> Box:
        """Where a shard lies in its unsharded tensor."""
        box = full_box(self.unsharded_shape(mp_rank))
        if self.grid.shards == 1:
            return box
        run = chunk_ranges(box[self.shard_dim].stop, self.grid.shards)[shard]
        return with_span(box, self.shard_dim, run.start, run.stop)

    def chunks(self, rank: int) -> list[Chunk]:
        if not self.is_on(rank):
            return []
        replica, shard, mp_rank = self.grid.coordinates(rank)
        is_copy = replica or (self.pp_ranks and rank // self.grid.world != self.pp_ranks[0])
        held, chunks = self.shard_box(mp_rank, shard), []
        for chunk in self.unsharded_chunks(mp_rank):
            if (common := overlap(chunk.in_local, held)) is not None:
                # The corner of the full tensor, counted from that of the unsharded one.
                corner = relative(chunk.in_local, chunk.in_full)
                chunks.append(
                    Chunk(
                        relative(common, corner), relative(common, held), chunk.is_first_copy and not is_copy
                    )
                )
        return chunks
