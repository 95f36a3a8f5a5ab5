"""A trainer's batches: the samples that one process would get, in its order, each once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import IterableDataset, RandomSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.utils import is_datasets_available

from .._compat.trainers import SFT_LOSS
from ..parallel.randomness import seeded
from ..training.batches import count_candidates
from ..training.data import ShardedDataLoader
from .base import TrainerPart
from .in_order import Cut, InOrderLoader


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
        """accelerate's loaders repeat samples to fill the last step, and know their place in batches only."""
        args, collate, engine, fillers = self.args, self.data_collator, self._engine, self._fillers
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        settings = {
            "num_workers": args.dataloader_num_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "persistent_workers": args.dataloader_persistent_workers and is_training,
            "pin_memory": args.dataloader_pin_memory and engine.device.type != "cpu",
        }
        sampler = sampler_fn(dataset) if sampler_fn and not isinstance(dataset, IterableDataset) else None
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= engine.dp_size
        if sampler is None or not is_training:
            cut = Cut(dataset, batch_size, engine.dp_rank, engine.dp_size, collate, fillers)
            return InOrderLoader(cut, sampler, settings | {"drop_last": args.dataloader_drop_last})
        seed = args.seed if args.data_seed is None else args.data_seed
        return ShardedDataLoader(
            dataset,
            batch_size,
            dp_rank=engine.dp_rank,
            dp_size=engine.dp_size,
            seed=seed,
            shuffle=functools.partial(_order, sampler, seed),
            drop_last=args.dataloader_drop_last,
            collate_fn=collate,
            fillers=fillers if fillers and len(dataset) and fillers.targets(collate([dataset[0]])) else None,
            loader_options=settings,
        )

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """A subclass's own loader may end sooner on one rank, whose epoch then ends everyone's."""
        batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        dist.all_reduce(count := torch.tensor(len(batches), device=device), dist.ReduceOp.MIN)
        return super().get_batch_samples(iter(batches[: int(count)]), num_batches, device)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # Seq2SeqTrainer would gather the last step's fillers too.
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss is that of all ranks' rows."""
        if not ((fillers := self._fillers) and fillers.targets(inputs)):
            return super().prediction_step(model, inputs, *args, **kwargs)
        # TRL's is a mean over this rank's labels. The Trainer's is already weighted for a mean over ranks.
        weight = count_candidates(inputs)[0] if self._loss_owner == SFT_LOSS else 1
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        if loss is not None:
            own = torch.stack([loss * weight, loss.new_tensor(weight)]) if weight else loss.new_zeros(2)
            total, weights = self._sharded_run.mesh.sum_over_data_ranks(own.float())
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
