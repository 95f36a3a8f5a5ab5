"""What the parts of the mixin share, and the accelerator that it gives the trainer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdp_factory._base.compat.torch_internals import leaves_in
from fsdp_factory._base.compat.trainers import SFT_LOSS, TRAINER_LOSS
from fsdp_factory._base.phases import phase
from fsdp_factory.engine.build import parts_of
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.parallel.collectives import padded
from fsdp_factory.training.checkpoint.record import Run
from fsdp_factory.training.data.loader import PaddingSamples
from fsdp_factory.training.step import Stepper


class DataRanksAccelerator(Accelerator):
    """Ranks that share a batch are one process to it.

    Trainers split data, count tokens, scale losses and gather predictions through it, so these come out
    right in any subclass, with no word of TP or CP.
    """

    in_training: float | None = None
    evaluated: Any = None
    deferred: list[Tensor] | None = None
    """Takes the scaled loss, if a pipeline is to run its backward."""

    @property
    def row_weight(self) -> float | None:
        """This rank's, while the ranks have unequally many rows."""
        return getattr(self.evaluated, "row_weight", self.in_training)

    @classmethod
    def adopt(cls, accelerator: Any, model: nn.Module) -> None:
        accelerator.__class__ = cls
        accelerator.follow(model)

    def follow(self, model: nn.Module) -> None:
        mesh = parts_of(model).run.mesh
        self._mesh, self._group, self._sharded_model = mesh, mesh.group("dp"), model
        if mesh.sizes.ranks_per_batch > 1:  # a dispatcher sends rows to every rank
            self.dataloader_config.dispatch_batches = False

    @property
    def _stepper(self) -> Stepper:
        return parts_of(self._sharded_model).stepper

    @property
    def num_processes(self) -> int:
        return self._mesh.dp_size

    @property
    def process_index(self) -> int:
        return self._mesh.dp_rank

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._stepper.overflowed

    @phase("backward")
    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        weight = 1.0 if self.row_weight is None else self.row_weight
        scaled = loss * (self._stepper.loss_scale * weight)
        if self.deferred is not None:
            self.deferred.append(scaled / self.gradient_accumulation_steps)
            return
        with self._stepper.loss_scaled():
            super().backward(scaled, **kwargs)

    def gather(self, tensor: Any) -> Any:
        def gather_one(own: Tensor) -> Tensor:
            own = torch.atleast_1d(own.detach())
            if self.row_weight is None:
                return self._group.all_gather(own, 0)
            own = own if self.row_weight else own[:0]
            sizes = self._group.all_gather(torch.tensor([len(own)], device=own.device), 0).tolist()
            stacked = self._group.all_gather(padded(own, 0, max(sizes))[None], 0)
            return torch.cat([rows[:size] for rows, size in zip(stacked, sizes, strict=True)])

        return recursively_apply(gather_one, tensor, error_on_other_type=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction not in ("sum", "mean"):
            return super().reduce(tensor, reduction, scale)

        def reduce_one(own: Tensor) -> Tensor:
            total = own.detach().clone()
            if (weight := self.row_weight) is not None:
                total = total * (weight if reduction == "mean" else weight > 0)
            total = self._group.all_reduce_(total)
            return total / self._group.size if reduction == "mean" else total

        return recursively_apply(reduce_one, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if use_gather_object or not all(isinstance(leaf, Tensor) for leaf in leaves_in(input_data)):
            # Lists are joined over all ranks.
            return super().gather_for_metrics(input_data if self._mesh.peers.rank == 0 else [], True)
        return super().gather_for_metrics(input_data)

    def prepare_model(self, model: nn.Module, device_placement: bool | None = None, **options: Any) -> Any:
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            return super().prepare_model(model, device_placement=False, evaluation_mode=True)
        return super().prepare_model(model, device_placement, **options)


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
