"""A data loader whose order depends on the seed and the epoch alone, never on the layout."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Set as AbstractSet
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.initialize import derive_seed
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.runtime.watchdog import before_batch


@dataclass(frozen=True)
class PaddingSamples:
    """What a model allows: -100 means "no target" for tokens and classes, but not for pixels or scores."""

    generates: bool = False
    classifies: bool = False
    balances_routers: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel) -> "PaddingSamples":
        config = model.config
        return cls(
            generates=model.can_generate(),
            classifies=config.num_labels > 1 and config.problem_type in (None, "single_label_classification"),
            balances_routers=getattr(config.get_text_config(), "output_router_logits", False),
        )

    def targets(self, batch: Any) -> list[str]:
        """The batch's fields of labels, if every one of them can be blanked."""
        if not isinstance(batch, MutableMapping):
            return []
        names = [name for name in batch if "label" in str(name)]
        return names if all(self._can_blank(batch[name], batch.get("input_ids")) for name in names) else []

    def fill(self, batch: Any, real_rows: int, rows: int) -> bool:
        """Blanks all rows after the real ones. False if they cannot be, or the collator has joined them."""
        targets = self.targets(batch)
        if can_fill := bool(targets) and (not real_rows or all(len(batch[name]) == rows for name in targets)):
            self.blank(batch, first_padding=real_rows)
        return can_fill

    def blank(self, batch: MutableMapping[str, Any], first_padding: int) -> None:
        blanks = dict.fromkeys(self.targets(batch), IGNORE_INDEX)
        if self.balances_routers and "input_ids" in batch:
            batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
            blanks["attention_mask"] = 0  # the balance loss counts every token that is attended to
        for name, blank in blanks.items():
            batch[name] = batch[name].clone()  # labels are often the very tensor of the inputs
            batch[name][first_padding:] = blank

    def _can_blank(self, labels: Any, tokens: Any) -> bool:
        if not isinstance(labels, Tensor) or labels.dtype not in (torch.int32, torch.int64):
            return False
        is_per_token = isinstance(tokens, Tensor) and labels.shape == tokens.shape
        return self.generates or is_per_token or (labels.ndim == 1 and self.classifies)


STATE_VERSION = 1
Order = Tensor | range


class ShardedDataLoader:
    """Each step takes the next `batch_size * dp_size` samples of one global order, rank 0's rows first.

    A finished pass moves on to the next epoch. A new pass starts its epoch from the top, unless a state was
    just loaded. Every rank reads all of a stream, and collates its own rows alone.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        dp_rank: int,
        dp_size: int,
        seed: int,
        shuffle: bool | Callable[[int], Order],
        drop_last: bool,
        collate_fn: Callable[[list[Any]], Any] | None,
        padding: PaddingSamples | None,
        loader_options: Mapping[str, Any],
    ) -> None:
        """`shuffle` may give each epoch's order. With no `padding`, see `row_weight`."""
        self.is_stream = is_stream(dataset)
        _check(dataset, batch_size, batch_size * dp_size if drop_last else 1, shuffle, loader_options)
        self.dataset, self.batch_size, self.epoch = dataset, batch_size, 0
        self._dp_rank, self._dp_size, self._step = dp_rank, dp_size, batch_size * dp_size
        self._seed, self._drop_last = seed, drop_last
        self._shuffle = False if self.is_stream else shuffle
        self._cursor = self._start = 0
        self.row_weight: float | None = None
        """Of the batch that came last, if the ranks got unequally many rows and no padding samples."""
        self._size: int | None
        if callable(self._shuffle):  # a trainer's sampler may draw more or fewer samples than the dataset has
            first = self._shuffle(0)
            self._size = len(first)
            self._order_id = zlib.crc32(first.numpy().data) if isinstance(first, Tensor) else 0
        else:
            self._size, self._order_id = len(dataset) if hasattr(dataset, "__len__") else None, self._shuffle
        samples = None if self.is_stream else dataset
        self._batches = _Batches(samples, batch_size, collate_fn or default_collate, padding)
        if padding and not (drop_last or self.is_stream) and 0 < len(dataset) % self._step < dp_size:
            self._batches[_Share([0], 0, 1)]  # some rank will get padding only: refuse now, not at the end
        # Its own generator, or starting a pass would draw from the one that dropout uses.
        self._loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=_Replayed(self._shares),
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed + dp_rank),
            **loader_options,
        )

    def __len__(self) -> int:
        return len(self._step_starts(0))

    def __bool__(self) -> bool:
        return True  # or Python would ask for a stream's length

    def __iter__(self) -> Iterator[Any]:
        self._cursor, self._start = self._start, 0
        for batch, own, rows in self._loader:
            before_batch()
            self._cursor += rows
            is_uneven = rows % self._dp_size and self._batches.padding is None
            self.row_weight = own * self._dp_size / rows if is_uneven else None
            yield batch
        self.epoch, self._cursor = self.epoch + 1, 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self._cursor, self._start = epoch, 0, 0

    def batches_left(self) -> int:
        """In this epoch."""
        return len(self._step_starts(self._cursor))

    def state_dict(self) -> dict[str, int]:
        """The same on every rank, and valid for any other number of ranks or batch size."""
        return {
            "version": STATE_VERSION,
            "epoch": self.epoch,
            "cursor": self._cursor,
            **self._order_settings(),
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        for name, value in {"version": STATE_VERSION, **self._order_settings()}.items():
            if state.get(name) != value:
                raise PlanError(
                    f"the data loader's state has {name}={state.get(name)!r}, and this loader {value!r}: "
                    "its position would mean other samples. Build the loader as it was."
                )
        self.epoch, self._cursor, self._start = state["epoch"], state["cursor"], state["cursor"]

    def _order_settings(self) -> dict[str, int]:
        samples = 0 if self.is_stream else len(self.dataset)
        return {"seed": self._seed, "samples": samples, "shuffle": self._order_id}

    def _order(self, epoch: int) -> Order:
        if callable(self._shuffle):
            return self._shuffle(epoch)
        size = len(self.dataset)
        return shuffled(size, self._seed, epoch) if self._shuffle else range(size)

    def _step_starts(self, cursor: int) -> range:
        if self._size is None:
            raise TypeError("the loader of a stream has no length.")
        return range(cursor, self._size - (self._step - 1 if self._drop_last else 0), self._step)

    def _shares(self) -> Iterator["_Share"]:
        for step in self._streamed_steps() if self.is_stream else self._indexed_steps():
            least, more = divmod(len(step), self._dp_size)
            start, own = self._dp_rank * least + min(self._dp_rank, more), least + (self._dp_rank < more)
            yield _Share(step[start : start + own] or step[:1], own, len(step))

    def _indexed_steps(self) -> Iterator[list[int]]:
        order = self._order(self.epoch)
        for start in self._step_starts(self._cursor):
            yield torch.as_tensor(order[start : start + self._step]).tolist()

    def _streamed_steps(self) -> Iterator[list[Any]]:
        """It is read in this process: in a worker, many streams would split themselves."""
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        samples, cursor, least = iter(self.dataset), self._cursor, self._step if self._drop_last else 1
        skipped, step = sum(1 for _ in islice(samples, cursor)), list(islice(samples, self._step))
        if skipped < cursor or (not cursor and len(step) < least):
            raise PlanError(
                f"the stream ended after {skipped + len(step)} samples, and the loader needs "
                f"{cursor or least}. "
                "It must give the same samples in each run, and start again in each epoch."
            )
        while len(step) >= least:
            yield step
            step = list(islice(samples, self._step))


def shuffled(size: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive_seed(seed, epoch)))


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    )


class _Share(NamedTuple):
    """A rank's part of a step."""

    rows: list[Any]
    """Indices, or a stream's samples. A rank that has none gets the step's first."""
    own: int
    of_all: int


@dataclass(frozen=True)
class _Replayed:
    """A sampler that asks anew at the start of every pass."""

    shares: Callable[[], Iterator[_Share]]

    def __iter__(self) -> Iterator[_Share]:
        return self.shares()


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    """Collates rows, and fills a short batch with rows that carry no loss."""

    dataset: Any
    """None for a stream."""
    batch_size: int
    collate: Callable[[list[Any]], Any]
    padding: PaddingSamples | None

    def __getitem__(self, share: _Share) -> tuple[Any, int, int]:
        return self._filled(share.rows, share.own), share.own, share.of_all

    def _filled(self, rows: list[Any], real: int) -> Any:
        if real == self.batch_size or self.padding is None:
            return self._collated(rows)
        # Copies of a row that is there anyway do not change how far the batch is padded.
        batch = self._collated(rows + rows[:1] * (self.batch_size - len(rows)))
        if self.padding.fill(batch, real, self.batch_size):
            return batch
        if not real:
            raise PlanError(
                "the last step has fewer samples than there are ranks, and a padding sample cannot be "
                "marked as carrying no loss without token or class labels. Pass drop_last=True."
            )
        return self._collated(rows)

    def _collated(self, rows: list[Any]) -> Any:
        """A collator may change its samples, and a row may come several times."""
        return self.collate([copy.copy(row) if self.dataset is None else self.dataset[row] for row in rows])


def _unchanged(batch: Any) -> Any:
    return batch


def _check(dataset: Any, batch_size: int, least: int, shuffle: object, options: Mapping[str, Any]) -> None:
    if not isinstance(batch_size, int) or batch_size < 1:
        raise PlanError(f"batch_size={batch_size!r} must be a whole number of at least 1.")
    if not is_stream(dataset):
        if len(dataset) < least:
            raise PlanError(f"the dataset has {len(dataset)} samples, and one step needs {least}.")
    elif not isinstance(dataset, Iterable) or isinstance(dataset, AbstractSet):
        raise PlanError("the dataset needs a length and indexing, or must be a stream with an order.")
    elif shuffle:
        log.info("A stream keeps its own order. To shuffle it, use a seed, as in stream.shuffle(seed=0).")
    if refused := options.keys() & {"sampler", "batch_sampler", "generator", "in_order"}:
        raise PlanError(f"{min(refused)} cannot be given: the order comes from shuffle and seed.")
