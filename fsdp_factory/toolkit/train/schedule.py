"""How many steps a run takes, and which rows each gets."""

import math
from dataclasses import dataclass
from typing import Any

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.training import DEFAULT_EPOCHS, Batching, TrainArguments
from fsdp_factory.training.data.loader import Order, is_stream, shuffled


@dataclass(frozen=True)
class StepPlan:
    training: TrainArguments
    batching: Batching
    rows: int | None
    """In the data. None for a stream."""

    @classmethod
    def of(cls, training: TrainArguments, dp_size: int, dataset: Any) -> "StepPlan":
        plan = cls(training, training.batching(dp_size), None if is_stream(dataset) else len(dataset))
        if plan.rows is not None and not plan.rows_in_a_pass:
            raise PlanError(
                f"dataloader_drop_last leaves no step: the data has {plan.rows:,} rows, and a step takes "
                f"{plan.batching.rows:,}. Lower the batch size, or turn that off."
            )
        return plan

    @property
    def has_epochs(self) -> bool:
        """Pre-training goes on from one epoch's rows into the next one's, in one pass."""
        return self.rows is not None and self.training.stage != "pt"

    @property
    def epochs(self) -> float:
        return self.training.num_train_epochs or DEFAULT_EPOCHS

    @property
    def rows_in_a_pass(self) -> int:
        assert self.rows is not None
        rows, step, steps = self.rows, self.batching.rows, self.training.max_steps
        if not self.has_epochs:
            rows = steps * step if steps > 0 else math.ceil(self.epochs * rows)
        return rows - rows % step if self.training.dataloader_drop_last else rows

    @property
    def scheduled(self) -> int:
        """The steps over which the learning rate changes."""
        return self.training.max_steps if self.training.max_steps > 0 else self._steps_of_epochs

    @property
    def steps(self) -> int:
        is_bounded = self.has_epochs and self.training.num_train_epochs
        return min(self.scheduled, self._steps_of_epochs) if is_bounded else self.scheduled

    @property
    def _steps_of_epochs(self) -> int:
        return math.ceil(
            math.ceil(self.rows_in_a_pass / self.batching.rows) * (self.epochs if self.has_epochs else 1)
        )

    def order(self, epoch: int) -> Order:
        size = self.rows_in_a_pass
        if not self.has_epochs:
            return range(epoch * size, (epoch + 1) * size)
        if self.training.disable_shuffling:
            return range(size)
        return shuffled(self.rows or 0, self.training.seed, epoch)[:size]

    def __str__(self) -> str:
        own = self.batching
        text = (
            f"{self.steps:,} steps of {own.rows:,} rows: {own.dp_size} data rank(s) x {own.accumulation} "
            f"micro-batch(es) x {own.micro_batch}."
        )
        if self.rows is None:
            return text
        passes = self.steps / math.ceil(self.rows_in_a_pass / own.rows)
        text += f" That is {passes if self.has_epochs else self.rows_in_a_pass / self.rows:,.3g} epochs."
        if self.has_epochs and (left := self.rows - self.rows_in_a_pass):
            text += f" dataloader_drop_last drops {left:,} rows of each."
        return text + f" num_train_epochs ends it before max_steps={self.scheduled}." * (
            self.steps < self.scheduled
        )
