"""The stage `dpo`, on TRL's trainer."""

from typing import Any

from trl import DPOConfig, DPOTrainer

from fsdp_factory._base.scoped import overridden
from .data import RunData
from .folder import Settings
from .schedule import StepPlan
from .trainer import RunTrainerMixin, trainer_arguments


class RunDPOTrainer(RunTrainerMixin, DPOTrainer):
    def __init__(self, model: Any, data: RunData, plan: StepPlan, settings: Settings, tokenizer: Any) -> None:
        own = plan.training
        options = {
            "beta": own.pref_beta,
            "loss_type": [own.pref_loss],
            "router_aux_loss_coef": own.router_aux_loss_coef or 0.0,
        }
        settled = {
            "max_length": None,
            "bf16": False,
            "gradient_checkpointing": False,
            "pad_to_multiple_of": None,
        }
        args = trainer_arguments(plan, model, DPOConfig, **options, **settled)
        super().__init__(model, data, plan, settings, args, processing_class=tokenizer)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """It is tokenized already."""
        return dataset

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write it over the folder's README.md at each checkpoint."""

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        assert self._train_loader is not None
        before = self._train_loader.state_dict()["cursor"]
        self._rows = self._rows_left = min(self._plan.batching.rows, self._plan.rows_in_a_pass - before)
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """The loss is a mean over pairs, so an epoch's last micro-batch counts by those that it has."""
        batching = self._plan.batching
        rows = min(batching.micro_batch * batching.dp_size, self._rows_left)
        self._rows_left -= rows
        with overridden(self, "current_gradient_accumulation_steps", self._rows / rows):
            return super().training_step(*args, **kwargs)
