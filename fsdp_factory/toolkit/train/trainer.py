"""The Trainer of a run file. Its losses depend on the rows of a step, and not on how ranks share them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fsdp_factory.engine.build import parts_of
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.engine.meter import StepMeter
from fsdp_factory.integrations import ParallelTrainerMixin
from fsdp_factory.integrations.optimizers import optimizer_options
from fsdp_factory.runtime.ranks import together
from fsdp_factory.training.data.loader import ShardedDataLoader
from fsdp_factory.training.loss.targets import count_candidates
from .data import RunData
from .folder import Settings, write_state
from .report import Report
from .schedule import StepPlan

_SCHEDULERS = {"cosine": "cosine_with_min_lr", "linear": "linear", "constant": "constant_with_warmup"}


class RunTrainerMixin(ParallelTrainerMixin):
    def __init__(
        self, model: Any, data: RunData, plan: StepPlan, settings: Settings, args: Any, **options: Any
    ) -> None:
        self._plan, self._settings, training = plan, settings, plan.training
        self._intervals = _Intervals(plan, evaluates=bool(data.evaluation))
        super().__init__(
            model,
            args=args,
            train_dataset=data.train,
            eval_dataset=data.evaluation.get("", data.evaluation or None),
            meter=StepMeter(model),
            save_trainable_only=True,
            save_asynchronously=training.save_async,
            **options,
        )
        self.remove_callback(PrinterCallback)
        self.add_callback(self._intervals)  # after the one that saves on SIGTERM
        self.add_callback(Report(Path(args.output_dir), plan.steps))

    @property
    def is_finished(self) -> bool:
        """False after a SIGTERM."""
        return self._intervals.is_last(self.state)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        own = self._plan.training
        name, betas = own.optimizer.removeprefix("fused_"), (own.adam_beta1, own.adam_beta2)
        options = optimizer_options(name, own.lr, own.weight_decay, betas, own.adam_epsilon)
        self.optimizer = self._engine.optimizer(name, decay=bool, **options)
        return self.optimizer

    def get_train_dataloader(self) -> ShardedDataLoader:
        plan, engine = self._plan, self._engine
        return ShardedDataLoader(
            self.train_dataset,
            plan.batching.micro_batch,
            dp_rank=engine.dp_rank,
            dp_size=engine.dp_size,
            seed=plan.training.seed,
            shuffle=False if plan.rows is None else plan.order,
            drop_last=False,
            collate_fn=self.data_collator,
            padding=self._padding,
            loader_options=self._loader_options(is_training=True),
        )

    def _run_epoch(self, **options: Any) -> None:
        """A run may have ended between its last checkpoint and its export."""
        if self.is_finished:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(**options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with together(self._engine.device):
            if self.is_world_process_zero():
                folder = Path(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
                write_state(folder, self._settings)
        super()._save_checkpoint(model, trial)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        plan = self._plan
        if not plan.has_epochs:
            self.state.epoch = plan.rows and self.state.global_step * plan.batching.rows / plan.rows
        super().log(logs, *args, **kwargs)


class RunTrainer(RunTrainerMixin, Trainer):
    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The mean over all targets. The Trainer's is one of the batches' means."""
        self._sums = torch.zeros(2, device=self._engine.device)
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        total, targets = self._sharded_run.mesh.sum_over_data_ranks(self._sums).tolist()
        output.metrics[f"{metric_key_prefix}_loss"] = total / max(targets, 1)
        return output

    def prediction_step(self, model: Any, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self._stepper.lean():
            loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        targets = count_candidates(parts_of(self.model).context.admit(inputs))[0]
        self._sums += torch.stack([loss, torch.ones_like(loss)]) * targets
        return loss, *rest


@dataclass
class _Intervals(TrainerCallback):
    """When to log, evaluate, save and stop."""

    plan: StepPlan
    evaluates: bool

    def is_last(self, state: Any) -> bool:
        is_bounded = self.plan.steps < self.plan.scheduled
        return state.global_step >= (self.plan.steps if is_bounded else state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        own, step, is_last = self.plan.training, state.global_step, self.is_last(state)

        def is_due(count: float, period: int | None) -> bool:
            return bool(period) and count % (period or 1) == 0

        saves = is_due(step, own.save_steps) or (
            self.plan.has_epochs and is_due(state.epoch, own.save_epochs)
        )
        control.should_evaluate = self.evaluates and (
            is_last or (is_due(step, own.eval_steps) if own.eval_steps else saves)
        )
        control.should_save |= saves or (is_last and own.save_steps > 0)
        # No checkpoint is written before its loss is known to be finite.
        control.should_log = is_due(step, own.logging_steps) or control.should_save or is_last
        control.should_training_stop |= is_last


def trainer_arguments(plan: StepPlan, model: Any, cls: type[Any] = TrainingArguments, **further: Any) -> Any:
    own, batching = plan.training, plan.batching
    has_workers = own.dataloader_num_workers > 0
    floor = {"min_lr_rate": min(own.min_lr / own.lr, 1.0) if own.lr else 1.0}
    return cls(
        str(Path(own.output_dir).expanduser()),
        seed=own.seed,
        max_steps=own.max_steps,
        num_train_epochs=plan.epochs if plan.has_epochs else 1,
        per_device_train_batch_size=batching.micro_batch,
        per_device_eval_batch_size=own.per_device_eval_batch_size or batching.micro_batch,
        gradient_accumulation_steps=batching.accumulation,
        learning_rate=own.lr,
        lr_scheduler_type=_SCHEDULERS[own.lr_scheduler_type],
        lr_scheduler_kwargs=floor if own.lr_scheduler_type == "cosine" else {},
        warmup_steps=int(own.warmup_ratio * plan.scheduled),
        max_grad_norm=own.max_grad_norm,
        save_total_limit=own.save_total_limit or None,
        save_only_model=own.save_only_model,
        report_to=own.report_to or "none",
        run_name=own.run_name,
        dataloader_num_workers=own.dataloader_num_workers,
        dataloader_prefetch_factor=own.dataloader_prefetch_factor if has_workers else None,
        dataloader_persistent_workers=own.dataloader_persistent_workers and has_workers,
        dataloader_pin_memory=own.dataloader_pin_memory,
        use_cpu=ParallelEngine.of(model).device.type == "cpu",
        use_cache=getattr(model.config, "use_cache", False),  # it would be saved with the model
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        enable_jit_checkpoint=True,
        prediction_loss_only=True,
        remove_unused_columns=False,
        disable_tqdm=True,
        **further,
    )
