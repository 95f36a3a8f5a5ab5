"""`transformers.Trainer` and its subclasses, on any layout."""

import inspect
import math
import os
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from fsdp_factory._base import log
from fsdp_factory._base.compat.hf_models import has_stock_causal_loss
from fsdp_factory._base.compat.torch_internals import tensors_in
from fsdp_factory._base.compat.trainers import (
    SFT_LOSS,
    SHARDED_FLAG,
    TRAINER_LOSS,
    accumulate_within,
    hashing_shards,
    trl_trainer_of,
)
from fsdp_factory._base.errors import PlanError
from fsdp_factory.engine.engine import ParallelEngine, store_in_fp32
from fsdp_factory.engine.meter import StepMeter
from fsdp_factory.engine.root_module import check_trainer
from fsdp_factory.models.adapters.wrappers import inner_model
from .base import DataRanksAccelerator
from .checkpoints import TrainerCheckpoints
from .models import TrainerModels
from .optimizers import TrainerOptimizers
from .pipeline import TrainerPipeline
from .trl import TRLTrainers

_LOGGED = ("tokens_per_second", "tflops", "utilization", "peak_memory")


class ParallelTrainerMixin(TRLTrainers, TrainerPipeline, TrainerOptimizers, TrainerCheckpoints):
    """Goes before the trainer's class: `class Mine(ParallelTrainerMixin, SFTTrainer)`."""

    follows_any_layout = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(ParallelTrainerMixin)]:
            raise PlanError(
                f"in the bases of {cls.__name__}, ParallelTrainerMixin must come before the trainer."
            )

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        parallel_args: object = None,
        optimization_args: object = None,
        meter: StepMeter | None = None,
        save_trainable_only: bool = False,
        save_asynchronously: bool = False,
        **kwargs: Any,
    ) -> None:
        """`model` is a sharded model, or a name to create with `parallel_args` and `optimization_args`.

        A `meter`'s readings join the training logs. The last two are for step checkpoints, as in
        `engine.save_checkpoint`.
        """
        if not isinstance(meter, StepMeter | None):
            raise PlanError(f"meter={meter!r} is no StepMeter. Pass meter=StepMeter(model).")
        self._meter = meter
        self.save_trainable_only, self.save_asynchronously = save_trainable_only, save_asynchronously
        model = os.fspath(model) if isinstance(model, os.PathLike) else model
        training_args = next(
            (own for own in (kwargs.get("args"), *args) if isinstance(own, TrainingArguments)), None
        )
        models = TrainerModels(
            self, model, parallel_args, optimization_args, kwargs.get("peft_config"), training_args
        )
        if isinstance(model, str) and not trl_trainer_of(self):
            model = models.created()
        with hashing_shards(), models.in_trl():
            # A subclass's constructor may have its model by name only.
            super().__init__(*[model, *args] if args else [], **kwargs if args else kwargs | {"model": model})
        if meter and ParallelEngine.of(meter.model) is not self._engine:
            raise PlanError("the meter is another model's. Pass meter=StepMeter(model) for this one.")
        if reference := self._averaged_reference():
            store_in_fp32(reference)  # a small step of an average is lost in the rounding of bf16
        setattr(self, SHARDED_FLAG, True)
        self._adapt_to_layout()
        self._count_targets()
        self._stop_together()
        # Callbacks run between micro-batches, and expect shards.
        accumulate_within(self, lambda: self._sharded_run.sharded.micro_batch_follows(False))

    def _count_targets(self) -> None:
        """Many vision-language models decline the step's count of targets, which our loss can use anyway."""
        model = inner_model(self.model)
        is_declined = getattr(model, "accepts_loss_kwargs", None) is False and has_stock_causal_loss(model)
        if is_declined and self._loss_owner in (TRAINER_LOSS, SFT_LOSS):
            forward = inspect.getfullargspec(inspect.unwrap(type(model).forward))
            self.model_accepts_loss_kwargs = forward.varkw is not None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._meter:
            self._meter.read()  # what came before is no part of this run
        try:
            return super().train(*args, **kwargs)
        finally:
            self._sharded_run.sharded.recover()  # a step that was cut short must not join the next

    def create_accelerator_and_postprocess(self) -> None:
        if self.model is None:
            raise PlanError("model_init cannot be used. Pass the model that ModelFactory.create returns.")
        mesh, args = self._sharded_run.mesh, self.args
        problems = check_trainer(self, mesh)
        if args.train_sampling_strategy == "batch_rebalance":
            problems.append("train_sampling_strategy='batch_rebalance' goes by rank. Use 'group_by_length'.")
        if args.accelerator_config.split_batches:
            problems.append(
                "split_batches cannot be used. per_device_train_batch_size is for each data rank."
            )
        if args.neftune_noise_alpha and mesh.sizes.cp > 1:
            problems.append("neftune_noise_alpha scales by the length of a rank's share. Use cp_size=1.")
        self._follow_auto()
        self._count_data_ranks(problems)
        problems.raise_if_any()
        super().create_accelerator_and_postprocess()
        DataRanksAccelerator.adopt(self.accelerator, self.model)

    def _follow_auto(self) -> None:
        """The layout fits with its own micro-batches, and gives its own number of data ranks."""
        args, auto = self.args, self._engine.auto
        before = args.per_device_train_batch_size, args.gradient_accumulation_steps
        if auto is None or before == (auto.micro_batch, auto.micro_batches):
            return
        args.per_device_train_batch_size, args.gradient_accumulation_steps = (
            auto.micro_batch,
            auto.micro_batches,
        )
        rows, asked = (
            auto.micro_batch * auto.micro_batches * self._engine.dp_size,
            math.prod(before) * args.world_size,
        )
        (log.info if rows == asked else log.warning)(
            f"auto sets per_device_train_batch_size={auto.micro_batch} and gradient_accumulation_steps="
            f"{auto.micro_batches}. A step has its batch_size of {rows} rows"
            + ("." if rows == asked else f", and not the {asked} of the training arguments.")
        )
        if getattr(args, "generation_batch_size", None):  # it stays as many optimizer steps
            args.steps_per_generation = auto.micro_batches * max(args.steps_per_generation // before[1], 1)
            args.generation_batch_size = auto.micro_batch * self._engine.dp_size * args.steps_per_generation

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._stepper.lean() if self._uses_models_loss else nullcontext():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """The trainer gathers the outputs one by one, so all ranks must have as many."""
        loss, outputs, labels = super().prediction_step(*args, **kwargs)
        if outputs is not None:
            mesh = self._sharded_run.mesh
            own = torch.tensor([len(list(tensors_in(outputs)))], device=mesh.device)
            if len(mesh.group("dp").all_gather(own, 0).unique()) > 1:
                raise PlanError(
                    "the model returns more outputs on some data ranks than on others, as when only some "
                    "have images. Add those outputs, such as 'image_outputs' or 'image_hidden_states', to "
                    "model.config.keys_to_ignore_at_inference."
                )
        return loss, outputs, labels

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._meter and "loss" in logs:
            reading = self._meter.read()
            logs.update({name: value for name in _LOGGED if (value := getattr(reading, name)) is not None})
        super().log(logs, *args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self._sharded_run.mesh.sizes.ranks_per_batch

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self._sharded_run.mesh.sizes.ranks_per_batch

    def _clip_grad_norm(self, model: Any) -> Tensor:
        self._stepper.unscale()
        return self._engine.clip_grad_norm_(
            self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        )

    def _get_grad_norm(self, model: Any, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip_grad_norm(model) if grad_norm is None else grad_norm

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """It is there, or is offloaded on purpose."""


class ParallelTrainer(ParallelTrainerMixin, Trainer):
    """A drop-in `Trainer` for a model from `ModelFactory.create`."""
