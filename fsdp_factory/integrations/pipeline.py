"""A trainer's micro-batches under PP. They fill the pipeline if the engine can make their passes itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from fsdp_factory._base import log
from fsdp_factory.parallel.forward_context import ForwardContext, entered
from .data import TrainerData


class TrainerPipeline(TrainerData):
    _scheduled: Sequence[Any] = ()
    """The step's micro-batches, if they go by the schedule."""
    _taken = 0

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._scheduled, self._taken = (), 0
        if self._stepper.pipeline and len(batches) > 1:
            if obstacle := self._obstacle(items):
                log.warning_once(
                    f"The stages take each micro-batch in turn, and all but one wait: {obstacle}."
                )
            elif all(self._weight_of(batch) is None for batch in batches):
                self._scheduled = list(batches)
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The last of a step does the work of all."""
        if not self._scheduled:
            return super().training_step(model, inputs, num_items_in_batch)
        self._taken += 1
        if self._taken < len(self._scheduled):
            return torch.zeros((), device=self._engine.device)
        model.train()
        with self.compute_loss_context_manager(), entered(ForwardContext()):
            return self._engine.forward_backward(self._scheduled)

    def _obstacle(self, items: object) -> str | None:
        bases = type(self).__mro__[: type(self).__mro__.index(Trainer)]
        own_code = (cls for cls in bases if vars(cls).keys() & {"training_step", "_prepare_inputs"})
        if not self._uses_models_loss or any(
            not cls.__module__.startswith("fsdp_factory.") for cls in own_code
        ):
            return "this trainer has a loss or a step of its own"
        if items is None or not (self.model_accepts_loss_kwargs and self.args.average_tokens_across_devices):
            return "this loss is no mean over a step's tokens"
        return "the trainer scales the loss for fp16" if self._sharded_run.scaler else None
