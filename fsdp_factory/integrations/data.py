"""A trainer's batches: the samples that one process would get, in its order, each once."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.utils import is_datasets_available

from fsdp_factory._base.compat.trainers import SFT_LOSS, TRAINER_LOSS
from fsdp_factory._base.scoped import overridden
from fsdp_factory.engine.build import parts_of
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.parallel.rng import seeded
from fsdp_factory.training.data.loader import PaddingSamples, ShardedDataLoader
from fsdp_factory.training.loss.targets import count_candidates
from .base import TrainerPart


@dataclass(frozen=True)
class RankCollator:
    """Collates one data rank's rows of a global batch. Returns them, the number of all, and a weight."""

    dataset: Any
    size: int
    dp_rank: int
    dp_size: int
    collate: Callable[[list[Any]], Any]
    padding: PaddingSamples | None
    repeats: bool
    """For a trainer that needs equally many rows on all ranks."""

    def __call__(self, rows: Sequence[Any]) -> tuple[Any, int, float | None]:
        own = list(rows[self.dp_rank * self.size :][: self.size])
        if len(rows) == self.size * self.dp_size or self.dp_size == 1:
            return self._collated(own), len(rows), None
        batch = self._collated(own + [(own or rows)[0]] * (self.size - len(own)))
        if self.padding and self.padding.targets(batch):
            is_filled = self.padding.fill(batch, len(own), self.size)
            return batch if is_filled else self._collated(own), len(rows), None
        if self.repeats:
            return batch, len(rows), None
        return self._collated(own or list(rows[:1])), len(rows), len(own) * self.dp_size / len(rows)

    def _collated(self, rows: list[Any]) -> Any:
        is_stream = isinstance(self.dataset, IterableDataset)
        return self.collate(rows if is_stream else [self.dataset[row] for row in rows])


class InOrderLoader(DataLoaderStateMixin):
    """Tells accelerate how many rows of the last step are real, so that it gathers only those."""

    def __init__(self, collator: RankCollator, sampler: Any, options: Mapping[str, Any]) -> None:
        self.dataset, self.gradient_state = collator.dataset, GradientState()
        self._skipped = 0
        self.row_weight: float | None = None
        self._rows = collator.size * collator.dp_size
        source: Any = (
            collator.dataset
            if isinstance(collator.dataset, IterableDataset)
            else range(len(collator.dataset))
        )
        self._loader: DataLoader[Any] = DataLoader(
            source, self._rows, sampler=sampler, collate_fn=collator, **options
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        skipped, self._skipped = self._skipped, 0
        self.begin()
        try:
            for (batch, count, weight), (_, following, _) in pairwise(
                chain(islice(self._loader, skipped, None), [(None, 0, None)])
            ):
                self.end_of_dataloader, self.remainder = not following, count % self._rows
                self.row_weight = weight
                yield batch
        finally:
            self.row_weight = None
            self.end()

    def skip(self, batches: int) -> "InOrderLoader":
        """In the next pass."""
        self._skipped = batches
        return self

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)


class TrainerData(TrainerPart):
    """Where a last step cannot be filled with padding samples, each rank's loss is weighted by its rows.

    The weights' mean is 1. A rank with no row gets another's, to keep in step, and the weight 0.
    """

    _train_loader: Any = None
    _weighted: tuple[Any, float] | None = None
    """The latest training batch that has a weight."""

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        **options: Any,
    ) -> Any:
        """accelerate's loaders repeat samples to fill the last step, and know their place in batches only."""
        args, collate, engine, padding = self.args, self.data_collator, self._engine, self._padding
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        settings = self._loader_options(is_training)
        sampler = sampler_fn(dataset) if sampler_fn and not isinstance(dataset, IterableDataset) else None
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= engine.dp_size
        if sampler is None or not is_training:
            repeats = hasattr(args, "generation_batch_size")
            collator = RankCollator(
                dataset, batch_size, engine.dp_rank, engine.dp_size, collate, padding, repeats
            )
            loader = InOrderLoader(collator, sampler, settings | {"drop_last": args.dataloader_drop_last})
            self._train_loader = loader if is_training else self._train_loader
            return loader
        seed = args.seed if args.data_seed is None else args.data_seed
        self._train_loader = ShardedDataLoader(
            dataset,
            batch_size,
            dp_rank=engine.dp_rank,
            dp_size=engine.dp_size,
            seed=seed,
            shuffle=_EpochOrders(sampler, seed),
            drop_last=args.dataloader_drop_last,
            collate_fn=collate,
            padding=padding if padding and len(dataset) and padding.targets(collate([dataset[0]])) else None,
            loader_options=settings,
        )
        return self._train_loader

    def _loader_options(self, is_training: bool) -> dict[str, Any]:
        args = self.args
        return {
            "num_workers": args.dataloader_num_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "persistent_workers": args.dataloader_persistent_workers and is_training,
            "pin_memory": args.dataloader_pin_memory and self._engine.device.type != "cpu",
        }

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """A subclass's own loader may end sooner on one rank, whose epoch then ends everyone's."""
        batches = []
        for batch in islice(epoch_iterator, num_batches):
            batches.append(batch)
            if (weight := getattr(self._train_loader, "row_weight", None)) is not None:
                self._weighted = batch, weight
        count = self._sharded_run.mesh.world.all_reduce_(
            torch.tensor(len(batches), device=device), dist.ReduceOp.MIN
        )
        return super().get_batch_samples(iter(batches[: int(count)]), num_batches, device)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        def counted(batch: Any) -> Any:
            if not isinstance(batch, Mapping):
                return batch
            if self._weight_of(batch) != 0:  # a packed document's first token is no target
                is_packed = "position_ids" in batch and self._loss_owner in (TRAINER_LOSS, SFT_LOSS)
                return parts_of(self.model).context.admit(batch) if is_packed else batch
            labels = (name for name in ("labels", "shift_labels") if isinstance(batch.get(name), Tensor))
            return {**batch, **{name: torch.full_like(batch[name], IGNORE_INDEX) for name in labels}}

        items = super()._get_num_items_in_batch(list(map(counted, batch_samples)), device)
        return _undoing(self.accelerator.row_weight, items)

    def _weight_of(self, batch: Any) -> float | None:
        return self._weighted[1] if self._weighted and self._weighted[0] is batch else None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if (weight := self._weight_of(inputs)) is None:
            return super().training_step(model, inputs, num_items_in_batch)
        with overridden(self.accelerator, "in_training", weight), self._stepper.rows_weighted(weight):
            return weight * super().training_step(model, inputs, _undoing(weight, num_items_in_batch))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        # Seq2SeqTrainer would gather the last step's padding samples too.
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        with overridden(self.accelerator, "evaluated", dataloader):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss is that of all ranks' rows."""
        if (weight := self.accelerator.row_weight) is not None:
            with self._stepper.rows_weighted(weight):
                loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
            mesh = self._sharded_run.mesh
            return (None if loss is None else mesh.sum_over_data_ranks(loss * weight) / mesh.dp_size, *rest)
        if not ((padding := self._padding) and padding.targets(inputs)):
            return super().prediction_step(model, inputs, *args, **kwargs)
        # TRL's is a mean over this rank's labels. The Trainer's is already weighted for a mean over ranks.
        weight = count_candidates(inputs)[0] if self._loss_owner == SFT_LOSS else 1
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            own = torch.stack([loss * weight, loss.new_tensor(weight)]) if weight else loss.new_zeros(2)
            total, weights = self._sharded_run.mesh.sum_over_data_ranks(own.float())
            loss = total / weights.clamp(min=1)
        return (loss, *rest)


def _undoing(weight: float | None, items: Any) -> Any:
    """A loss that is divided by the number of all targets needs no weight."""
    return items * weight if weight and items is not None else items


class _EpochOrders:
    """A sampler's order in each epoch, however often and in whatever turn it is asked for."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self._sampler, self._seed = sampler, seed
        own = getattr(sampler, "generator", None)
        self._states = [own.get_state()] if isinstance(own, torch.Generator) else []
        """Of a generator that the sampler has of its own, at the start of each epoch."""

    def __call__(self, epoch: int) -> Tensor:
        sampler, states = self._sampler, self._states
        if type(sampler) is RandomSampler:  # as accelerate seeds it
            sampler.generator = torch.Generator().manual_seed(self._seed + epoch)
        elif states:
            while len(states) <= epoch:
                self(len(states) - 1)
                states.append(sampler.generator.get_state())
            sampler.generator.set_state(states[epoch])
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        with seeded(self._seed + epoch, torch.device("cpu")):
            return torch.tensor(list(sampler))


def _is_table(dataset: Any) -> bool:
    if not is_datasets_available():
        return False
    from datasets import Dataset

    return isinstance(dataset, Dataset)
