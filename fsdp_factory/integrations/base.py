"""What the parts of the mixin share."""

from dataclasses import replace
from typing import TYPE_CHECKING

from fsdp_factory._base.compat.trainers import SFT_LOSS, TRAINER_LOSS
from fsdp_factory.engine.build import parts_of
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.training.checkpoint.record import Run
from fsdp_factory.training.data.loader import PaddingSamples
from fsdp_factory.training.step import Stepper

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class TrainerPart(_Trainer):
    @property
    def _engine(self) -> ParallelEngine:
        return ParallelEngine.of(self.model)

    @property
    def _sharded_run(self) -> Run:
        return parts_of(self.model).run

    @property
    def _stepper(self) -> Stepper:
        return parts_of(self.model).stepper

    @property
    def _loss_owner(self) -> str | None:
        """The method that computes the loss, or None if a user's function does."""
        method = self.compute_loss
        return None if self.compute_loss_func else f"{method.__module__}.{method.__qualname__}"

    @property
    def _uses_models_loss(self) -> bool:
        return self._loss_owner == TRAINER_LOSS and self.label_smoother is None

    @property
    def _padding(self) -> PaddingSamples | None:
        """None unless this trainer's loss is known to pass over rows that have no label."""
        is_counted = self.model_accepts_loss_kwargs and self.args.average_tokens_across_devices
        if not (self._uses_models_loss or (is_counted and self._loss_owner in (TRAINER_LOSS, SFT_LOSS))):
            return None
        padding = PaddingSamples.of(self.model)
        # TRL asks for the routers' logits in each call.
        return (
            replace(padding, balances_routers=True) if getattr(self, "aux_loss_enabled", False) else padding
        )
