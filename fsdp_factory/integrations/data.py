"""A trainer's batches: the samples that one process would get, in its order, each once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import IterableDataset, RandomSampler
from transformers.utils import is_datasets_available

from .._compat.trainers import SFT_LOSS
from ..parallel.randomness import seeded
from ..training.batches import count_candidates
from ..training.data import ShardedDataLoader
from .base import TrainerPart


class TrainerData(TrainerPart):
    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        **options: Any,
    ) -> Any:
        """accelerate's loader repeats samples to fill the last step, and knows its place in batches only."""
        if not is_training or sampler_fn is None or isinstance(dataset, IterableDataset):
            return super()._get_dataloader(
                dataset, description, batch_size, sampler_fn, is_training, **options
            )
        args, collate = self.args, self.data_collator
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        seed = args.seed if args.data_seed is None else args.data_seed
        settings = ("num_workers", "persistent_workers", "multiprocessing_context", "prefetch_factor")
        loader_options = {name: getattr(args, f"dataloader_{name}") for name in settings}
        return ShardedDataLoader(
            dataset,
            batch_size,
            dp_rank=self._engine.dp_rank,
            dp_size=self._engine.dp_size,
            seed=seed,
            shuffle=functools.partial(_order, sampler_fn(dataset), seed),
            drop_last=args.dataloader_drop_last,
            collate_fn=collate,
            fillers=self._fillers_for(collate([dataset[0]])) if len(dataset) else None,
            loader_options=loader_options
            | {"pin_memory": args.dataloader_pin_memory and self._engine.device.type != "cpu"},
        )

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """A stream may end sooner on one rank, whose epoch then ends everyone's."""
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        dist.all_reduce(count := torch.tensor(len(batches), device=device), dist.ReduceOp.MIN)
        return super().get_batch_samples(iter(batches[: int(count)]), num_batches, device)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss is that of all ranks' rows, without those that accelerate repeats in the last step."""
        state, mesh, size = self.accelerator.gradient_state, self._sharded_run.mesh, self.args.eval_batch_size
        if (fillers := self._fillers_for(inputs)) is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        if state.end_of_dataloader and state.remainder > 0:
            fillers.blank(inputs := dict(inputs), max(state.remainder - mesh.dp_rank * size, 0))
        # TRL's is a mean over this rank's labels. The Trainer's is already weighted for a mean over ranks.
        weight = count_candidates(inputs)[0] if self._loss_owner == SFT_LOSS else 1
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            own = torch.stack([loss * weight, loss.new_tensor(weight)]) if weight else loss.new_zeros(2)
            total, weights = mesh.sum_over_data_ranks(own.float())
            loss = total / weights.clamp(min=1)
        return (loss, *rest)


def _order(sampler: Any, seed: int, epoch: int) -> Tensor:
    if type(sampler) is RandomSampler:  # as accelerate seeds it
        sampler.generator = torch.Generator().manual_seed(seed + epoch)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    with seeded(seed + epoch, torch.device("cpu")):
        return torch.tensor(list(sampler))


def _is_table(dataset: Any) -> bool:
    if not is_datasets_available():
        return False
    from datasets import Dataset

    return isinstance(dataset, Dataset)
