"""Reading a checkpoint's embeddings into a vocabulary of another size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..boxes import Box, shape_of, with_span
from ..checkpoint.files import Stored

_ROWS_AT_A_TIME = 1024


@dataclass(frozen=True)
class Resized:
    """Old entries as they are. New ones are their mean, which gives new tokens an ordinary probability."""

    stored: Stored
    shape: torch.Size
    dim: int

    @classmethod
    def if_vocabulary(cls, stored: Stored, shape: torch.Size, change: tuple[int, int]) -> "Resized | None":
        pairs = list(zip(stored.shape, shape, strict=False))
        differing = [dim for dim, (old, new) in enumerate(pairs) if old != new]
        if len(stored.shape) == len(shape) and [pairs[dim] for dim in differing] == [change]:
            return cls(stored, shape, differing[0])
        return None

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def __getitem__(self, box: Box, /) -> Tensor:
        span, old_size = box[self.dim], self.stored.shape[self.dim]
        if span.stop <= old_size:
            return self.stored[box]
        total = torch.zeros(shape_of(with_span(box, self.dim, 0, 1)))
        for start in range(0, old_size, _ROWS_AT_A_TIME):
            rows = self.stored[with_span(box, self.dim, start, min(start + _ROWS_AT_A_TIME, old_size))]
            total += rows.double().sum(self.dim, keepdim=True)  # exact enough not to depend on the box
        kept = self.stored[with_span(box, self.dim, min(span.start, old_size), old_size)]
        added = with_span(box, self.dim, max(span.start, old_size), span.stop)
        return torch.cat((kept.float(), (total / old_size).expand(shape_of(added))), self.dim)
