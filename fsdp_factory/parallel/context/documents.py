"""Which tokens of a batch belong together, and which of them each one sees."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fsdp_factory._base.errors import PlanError

POSITIONS = "position_ids"


class Spans(NamedTuple):
    """For each query, the keys from `start` up to `stop`. Neither ever falls from one query to the next."""

    start: Tensor
    stop: Tensor

    def among(self, queries: Tensor, keys: Tensor) -> "Spans":
        """For some of the queries, counted within some of the keys. Both are in rising order."""
        return Spans(*(torch.searchsorted(keys, bound[queries]) for bound in self))


@dataclass(frozen=True)
class Documents:
    """Each tensor has an entry for every token of the stream, and is on the host.

    Padding belongs to the document before it, or else to the row's first. It looks, but is not seen.
    """

    shape: tuple[int, int]
    is_real: Tensor
    spans: Spans
    first_real: Tensor
    is_packed: bool

    @classmethod
    def of(cls, shape: tuple[int, int], mask: Tensor | None, positions: Tensor | None) -> Self:
        is_real = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
        is_first = torch.zeros(shape, dtype=torch.bool)
        if positions is not None:
            is_first = restarts(positions.cpu(), is_real)
            _refuse_other_restarts(positions.cpu(), is_real)
        is_packed = bool(is_first.any())
        is_first[:, 0] = True
        starts, document = is_first.flatten().nonzero().squeeze(1), is_first.flatten().cumsum(0) - 1
        end = torch.tensor([len(document)])
        spans = Spans(starts[document], torch.cat([starts[1:], end])[document])
        real = torch.cat([is_real.flatten().nonzero().squeeze(1), end])
        first_real = real[torch.searchsorted(real, starts)][document]
        return cls(shape, is_real.flatten(), spans, first_real, is_packed)

    def __len__(self) -> int:
        return len(self.is_real)

    @property
    def tokens(self) -> Tensor:
        return torch.arange(len(self))

    def causal(self, window: int | None = None, chunk: int | None = None) -> Spans:
        tokens, start = self.tokens, self.spans.start
        if window:
            start = start.maximum(tokens - window + 1)
        if chunk:
            start = start.maximum(tokens - (tokens - self.first_real) % chunk)
        return Spans(start, tokens + 1)

    def bidirectional(self, window: int | None = None) -> Spans:
        return self.clip(Spans(self.tokens - window, self.tokens + window + 1)) if window else self.spans

    def clip(self, spans: Spans) -> Spans:
        return Spans(spans.start.maximum(self.spans.start), spans.stop.minimum(self.spans.stop))

    def indices(self) -> Tensor:
        """Each token's index in the row that plain transformers would run it in."""
        return (self.tokens - (self.first_real if self.is_packed else self.spans.start)).clamp(min=0)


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
