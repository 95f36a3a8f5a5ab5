"""Which pieces of a parameter a rank holds, and who else holds them.

Loading, initialising, gathering and clipping all ask this one map. It needs no process group.
"""

from dataclasses import dataclass

from ..boxes import Box, shape_of, whole, with_span


@dataclass(frozen=True)
class Piece:
    in_whole: Box
    in_local: Box


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    shards: int = 1
    """Each run of this many consecutive ranks holds the parameter exactly once."""
    dim: int = 0

    def pieces(self, rank: int) -> list[Piece]:
        box = whole(self.shape)
        if self.shards > 1:
            # As `torch.chunk` cuts: equal shards first, then a short one, then empty ones.
            size = self.shape[self.dim]
            step = -(-size // self.shards)
            start = min(rank % self.shards * step, size)
            box = with_span(box, self.dim, start, min(start + step, size))
        return [] if 0 in shape_of(box) else [Piece(box, whole(shape_of(box)))]

    def is_first_holder(self, rank: int) -> bool:
        """True on one of the ranks that hold the same pieces, so that each element counts once."""
        return rank < self.shards
