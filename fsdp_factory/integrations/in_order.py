"""A loader for evaluation and for streams, which cuts each of one process's batches among the data ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from torch.utils.data import DataLoader, IterableDataset

from ..training.fillers import Fillers


@dataclass(frozen=True)
class Cut:
    """Collates one data rank's rows of a global batch. Returns them with the number of all real rows."""

    dataset: Any
    size: int
    dp_rank: int
    dp_size: int
    collate: Callable[[list[Any]], Any]
    fillers: Fillers | None

    def __call__(self, rows: Sequence[Any]) -> tuple[Any, int]:
        own = list(rows[self.dp_rank * self.size :][: self.size])
        if len(own) == self.size or self.dp_size == 1:
            return self._collated(own), len(rows)
        batch = self._collated(own + [(own or rows)[0]] * (self.size - len(own)))
        if self.fillers and self.fillers.targets(batch) and not self.fillers.fill(batch, len(own), self.size):
            batch = self._collated(own)
        return batch, len(rows)

    def _collated(self, rows: list[Any]) -> Any:
        is_stream = isinstance(self.dataset, IterableDataset)
        return self.collate(rows if is_stream else [self.dataset[row] for row in rows])


class InOrderLoader(DataLoaderStateMixin):
    """Tells accelerate how many rows of the last step are real, so that it gathers only those."""

    def __init__(self, cut: Cut, sampler: Any, options: Mapping[str, Any]) -> None:
        self.dataset, self.gradient_state = cut.dataset, GradientState()
        self._skipped = 0
        self._rows = cut.size * cut.dp_size
        source: Any = cut.dataset if isinstance(cut.dataset, IterableDataset) else range(len(cut.dataset))
        self._loader: DataLoader[Any] = DataLoader(
            source, self._rows, sampler=sampler, collate_fn=cut, **options
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        skipped, self._skipped = self._skipped, 0
        self.begin()
        try:
            for (batch, count), (_, following) in pairwise(
                chain(islice(self._loader, skipped, None), [(None, 0)])
            ):
                self.end_of_dataloader, self.remainder = not following, count % self._rows
                yield batch
        finally:
            self.end()

    def skip(self, batches: int) -> "InOrderLoader":
        """In the next pass."""
        self._skipped = batches
        return self

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
