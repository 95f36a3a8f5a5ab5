"""The tree of common prefixes among documents. A token that repeats an earlier document's is a copy of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fsdp_factory._base.errors import PlanError
from .exchange import NO_TOKEN


class Copies(NamedTuple):
    """The tokens from `start` up to `stop` repeat those from `source` on, which are no copies."""

    start: int
    stop: int
    source: int


@dataclass(frozen=True)
class PrefixTree:
    """Tensors have an entry for every token of the flattened sequence, and are on the host."""

    originals: Tensor
    """The token that is computed in each one's place: itself, an earlier one, or none."""
    path_of: Tensor
    paths: Sequence[range]
    copies: Sequence[Sequence[Copies]]
    """With which each path begins, from the root down."""
    is_shifted: bool = False
    """Whether a copy lies at another position than its original, so that all paths must start at 0."""

    @classmethod
    def of(cls, keys: Tensor, paths: Sequence[range]) -> Self:
        """Tokens are alike if their rows of `keys` are. Those on no path are left out."""
        copies = list(_find_copies(keys.numpy(), paths))
        originals, path_of = torch.full((len(keys),), NO_TOKEN), torch.zeros(len(keys), dtype=torch.long)
        for number, (path, own) in enumerate(zip(paths, copies, strict=True)):
            path_of[path.start : path.stop] = number
            for start, stop, source in (Copies(path.start, path.stop, path.start), *own):
                torch.arange(source, source + stop - start, out=originals[start:stop])
        return cls(originals, path_of, paths, copies)

    @property
    def is_copy(self) -> Tensor:
        return (self.originals != torch.arange(len(self.originals))) & (self.originals != NO_TOKEN)

    @property
    def path_starts(self) -> Tensor:
        return torch.tensor([path.start for path in self.paths])[self.path_of]

    def levels(self, start: Tensor, stop: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """A span of keys for each token as several spans of originals: its own path's, then its ancestors'.

        Those go from the root down, so that siblings have the same keys on a level, and share a tile.
        """
        firsts = [
            own[-1].stop if own else path.start for path, own in zip(self.paths, self.copies, strict=True)
        ]
        yield start.maximum(torch.tensor(firsts)[self.path_of]).minimum(stop), stop
        for depth in range(max(map(len, self.copies))):
            table = torch.tensor([own[depth] if depth < len(own) else (0, 0, 0) for own in self.copies])
            first, end, source = table[self.path_of].T
            yield start.clamp(first, end) + source - first, stop.clamp(first, end) + source - first

    def require_same_view(self, stop: Tensor, is_real: Tensor) -> None:
        """A copy must see up to the same token as its original does."""
        last = self.originals[stop - 1]
        copies = self.is_copy & is_real
        if ((last[copies] != last[self.originals[copies]]) | (last[copies] == NO_TOKEN)).any():
            raise PlanError(
                "in this call, tokens of a shared prefix attend to later ones, which differ from row to row. "
                "Set share_prefixes=False."
            )


def _find_copies(keys: Any, paths: Sequence[range]) -> Iterator[list[Copies]]:
    """Inserts each path into a radix tree, whose edges are stretches of earlier paths."""
    edges: dict[tuple[int, bytes], range] = {}  # by the token before the edge, and its own first one
    for path in paths:
        copies, start, before = [], path.start, NO_TOKEN
        while start < path.stop:
            edge = edges.setdefault((before, keys[start].tobytes()), range(start, path.stop))
            if edge.start == start:
                break
            count = _common_length(keys[start : path.stop], keys[edge.start : edge.stop])
            copies.append(Copies(start, start + count, edge.start))
            start, before = start + count, edge.start + count - 1
        yield copies


def _common_length(ours: Any, theirs: Any) -> int:
    """In doubling steps, so that it costs no more than twice what it finds."""
    most, done = min(len(ours), len(theirs)), 0
    while done < most:
        step = slice(done, min(2 * done + 64, most))
        if (differs := (ours[step] != theirs[step]).any(1)).any():
            return done + int(differs.argmax())
        done = step.stop
    return most
