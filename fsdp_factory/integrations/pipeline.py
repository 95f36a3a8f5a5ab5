"""A trainer's micro-batches under PP. They go by the schedule if its loss is known to call the model once."""

from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base import log
from fsdp_factory._base.compat.trainers import SFT_LOSS, SFT_TALLIES, TRAINER_LOSS
from fsdp_factory._base.scoped import overridden
from fsdp_factory.engine.build import parts_of
from .data import TrainerData

_LIBRARIES = ("fsdp_factory.", "transformers.", "trl.")


class TrainerPipeline(TrainerData):
    _scheduled = 0
    """How many micro-batches the step has, if they go by the schedule."""

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._scheduled, self._waiting = 0, list[Any]()
        if self._stepper.pipeline and len(batches) > 1:
            steps = (cls for cls in type(self).__mro__ if "training_step" in vars(cls))
            is_stock = all(cls.__module__.startswith(_LIBRARIES) for cls in steps)
            is_stock &= parts_of(self.model).layout.head.is_transformers_own
            if is_stock and self._loss_owner in (TRAINER_LOSS, SFT_LOSS):
                self._scheduled = len(batches)
            else:
                log.warning_once(
                    "This trainer or model has a loss or a step of its own, so each micro-batch passes all "
                    "stages before the next begins. pp_size then saves memory, and no time."
                )
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The last of a step does the work of all."""
        own_step, pipeline = super().training_step, self._stepper.pipeline
        if not (pipeline and self._scheduled):
            return own_step(model, inputs, num_items_in_batch)
        self._waiting.append(inputs)
        if len(self._waiting) < self._scheduled:
            return torch.zeros((), device=self._engine.device)
        batches, self._waiting, logged = self._waiting, [], list[Tensor]()

        def scaled_loss(turn: int) -> Tensor:
            with overridden(self.accelerator, "deferred", losses := list[Tensor]()):
                logged.append(own_step(model, batches[turn], num_items_in_batch))
            return losses[0]

        model.train()
        self._stepper.by_schedule(batches, scaled_loss)
        tallies = {name: vars(self)[name] for name in SFT_TALLIES if name in vars(self)}
        logged, tallies = pipeline.from_last_stage((logged, tallies))
        for name, tally in tallies.items():
            setattr(self, name, tally)
        return torch.stack(logged).sum()
