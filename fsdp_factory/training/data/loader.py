"""A data loader whose order depends on the seed and the epoch alone, never on the layout."""

import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate
from transformers import PreTrainedModel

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


class ShardedDataLoader:
    """Each step takes the next `batch_size * dp_size` samples of one global order, rank 0's rows first.

    A finished pass moves on to the next epoch. A new pass starts its epoch from the top, unless a state was
    just loaded.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        dp_rank: int,
        dp_size: int,
        seed: int,
        shuffle: bool | Callable[[int], Tensor],
        drop_last: bool,
        collate_fn: Callable[[list[Any]], Any] | None,
        padding: PaddingSamples | None,
        loader_options: Mapping[str, Any],
    ) -> None:
        """`shuffle` may give each epoch's order. With no `padding`, see `row_weight`."""
        _check(dataset, batch_size, batch_size * dp_size if drop_last else 1, loader_options)
        self.dataset, self.batch_size, self.epoch = dataset, batch_size, 0
        self._dp_rank, self._dp_size = dp_rank, dp_size
        self._seed, self._shuffle, self._drop_last = seed, shuffle, drop_last
        self._cursor = self._start = 0
        self.row_weight: float | None = None
        """Of the batch that came last, if the ranks got unequally many rows and no padding samples."""
        if callable(shuffle):  # a trainer's sampler may draw more or fewer samples than the dataset has
            first = shuffle(0)
            self._size, self._order_id = len(first), zlib.crc32(first.numpy().data)
        else:
            self._size, self._order_id = len(dataset), shuffle
        self._batches = _Batches(dataset, batch_size, collate_fn or default_collate, padding)
        if padding and not drop_last and 0 < len(dataset) % (batch_size * dp_size) < dp_size:
            self._batches[[]]  # some rank will get padding only: refuse now, not at the end of the epoch
        # Its own generator, or starting a pass would draw from the one that dropout uses.
        self._loader = DataLoader(
            self._batches,
            batch_size=None,
            sampler=_Replayed(self._rows),
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed + dp_rank),
            **loader_options,
        )

    def __len__(self) -> int:
        return len(self._step_starts(0))

    def __iter__(self) -> Iterator[Any]:
        self._cursor, self._start = self._start, 0
        for batch in self._loader:
            before_batch()
            rows = min(self.batch_size * self._dp_size, self._size - self._cursor)
            self._cursor += rows
            own = rows // self._dp_size + (self._dp_rank < rows % self._dp_size)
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
        return {"seed": self._seed, "samples": len(self.dataset), "shuffle": self._order_id}

    def _order(self, epoch: int) -> Tensor:
        if callable(self._shuffle):
            return self._shuffle(epoch)
        generator, size = torch.Generator().manual_seed(derive_seed(self._seed, epoch)), len(self.dataset)
        return torch.randperm(size, generator=generator) if self._shuffle else torch.arange(size)

    def _step_starts(self, cursor: int) -> range:
        step = self.batch_size * self._dp_size
        return range(cursor, self._size - (step - 1 if self._drop_last else 0), step)

    def _rows(self) -> Iterator[list[int]]:
        order = self._order(self.epoch)
        for start in self._step_starts(self._cursor):
            step = order[start : start + self.batch_size * self._dp_size]
            own = step.tensor_split(self._dp_size)[self._dp_rank]
            yield (own if len(own) or self._batches.padding else step[:1]).tolist()


@dataclass(frozen=True)
class _Replayed:
    """A sampler that asks anew at the start of every pass."""

    rows: Callable[[], Iterator[list[int]]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.rows()


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    """Collates rows, and fills a short batch with rows that carry no loss."""

    dataset: Any
    batch_size: int
    collate: Callable[[list[Any]], Any]
    padding: PaddingSamples | None

    def __getitem__(self, rows: list[int]) -> Any:
        if len(rows) == self.batch_size or self.padding is None:
            return self._collated(rows)
        # Copies of a row that is there anyway do not change how far the batch is padded.
        batch = self._collated(rows + (rows[:1] or [0]) * (self.batch_size - len(rows)))
        if self.padding.fill(batch, len(rows), self.batch_size):
            return batch
        if not rows:
            raise PlanError(
                "the last step has fewer samples than there are ranks, and a padding sample cannot be "
                "marked as carrying no loss without token or class labels. Pass drop_last=True."
            )
        return self._collated(rows)

    def _collated(self, rows: list[int]) -> Any:
        return self.collate([self.dataset[row] for row in rows])


def _unchanged(batch: Any) -> Any:
    return batch


def _check(dataset: Any, batch_size: int, least_samples: int, options: Mapping[str, Any]) -> None:
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, n) for n in ("__len__", "__getitem__")
    ):
        raise PlanError(
            "the dataset needs a length and indexing. Split a stream yourself, by engine.dp_rank and "
            "engine.dp_size."
        )
    if not isinstance(batch_size, int) or batch_size < 1:
        raise PlanError(f"batch_size={batch_size!r} must be a whole number of at least 1.")
    if len(dataset) < least_samples:
        raise PlanError(f"the dataset has {len(dataset)} samples, and one step needs {least_samples}.")
    if refused := options.keys() & {"sampler", "batch_sampler", "generator", "in_order"}:
        raise PlanError(f"{min(refused)} cannot be given: the order comes from shuffle and seed.")
