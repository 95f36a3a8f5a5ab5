"""A trainer's step checkpoints, and its place in the data when it resumes on another layout."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length, rotate_checkpoints

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.engine.build import parts_of
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.engine.root_module import ENGINE
from fsdp_factory.models.adapters.wrappers import is_peft_model
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.runtime.process_groups import host_group
from fsdp_factory.runtime.ranks import from_first_rank, together
from fsdp_factory.training.checkpoint import loading
from fsdp_factory.training.checkpoint.record import VALUES, Companions, capture_rng, restore_rng
from fsdp_factory.training.checkpoint.saving import background_saver
from fsdp_factory.training.checkpoint.store import Checkpoint, read_values
from fsdp_factory.training.data.loader import ShardedDataLoader
from .base import TrainerPart
from .data import InOrderLoader

_REFERENCE = "reference/model"


@dataclass
class _Resumption:
    checkpoint: Checkpoint
    extra: dict[str, Any]
    epoch: int = 0
    batches_done: int = 0
    """Of that epoch, counted at the present batch size."""
    batches_left: int | None = None
    random: dict[str, Any] | None = None


class _SaveOnSigterm(TrainerCallback):
    """transformers' own saves in the middle of a step, and only on the ranks that have had the signal."""

    def __init__(self, own: Any, hosts: Group) -> None:
        self.own, self._hosts = own, hosts

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        manager = self.own.jit_manager
        if self._hosts.all_reduce_(torch.tensor(int(manager.is_checkpoint_requested), device="cpu")):
            manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.own.on_train_end(*args, **kwargs)


class TrainerCheckpoints(TrainerPart):
    _resumption: _Resumption | None = None
    _train_loader: ShardedDataLoader | None = None
    _is_saving = save_trainable_only = save_asynchronously = False

    def _stop_together(self) -> None:
        if own := self.pop_callback(JITCheckpointCallback):
            self.add_callback(_SaveOnSigterm(own, Group(host_group(self._engine.device))))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._resumption = self._resumption_from(resume_from_checkpoint) if resume_from_checkpoint else None
        output = super().train(self._resumption and str(self._resumption.checkpoint.folder), *args, **kwargs)
        self._finish_saving(self.args.output_dir)
        return output

    def _resumption_from(self, resume_from_checkpoint: Any) -> _Resumption:
        path = self.args.output_dir if resume_from_checkpoint is True else resume_from_checkpoint
        try:
            checkpoint = loading.find(self._sharded_run, Path(path).expanduser(), with_optimizer=True)
        except PlanError as error:
            raise PlanError(
                f"there is nothing to resume from: {error} Only this trainer's step checkpoints can be "
                "resumed, and not those of save_only_model."
            ) from None
        with together(self._engine.device):
            extra = read_values(checkpoint, VALUES)["extra"]
            if not isinstance(extra, dict) or "trainer_state" not in extra:
                raise PlanError(
                    f"no trainer wrote {checkpoint.folder}. Use engine.load_checkpoint for its weights."
                )
            if self.is_world_process_zero():
                _restore_text(checkpoint.folder / TRAINER_STATE_NAME, extra["trainer_state"])
        return _Resumption(checkpoint, extra)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The Trainer takes its place from the step number, which holds only while the global batch does."""
        epochs, per_epoch, *rest, max_steps = super().set_initial_training_values(args, dataloader)
        self._train_loader = dataloader if isinstance(dataloader, ShardedDataLoader) else None
        if (resumption := self._resumption) is None or args.ignore_data_skip:
            return epochs, per_epoch, *rest, max_steps
        if self._train_loader is None or resumption.extra["data"] is None:
            if resumption.extra["batching"] != self._batching():
                raise PlanError(
                    "this data loader can only skip batches, and the checkpoint's were of "
                    f"{resumption.extra['batching']}. Use those again, or set ignore_data_skip=True."
                )
            return epochs, per_epoch, *rest, max_steps
        loader, accumulation = self._train_loader, args.gradient_accumulation_steps
        loader.load_state_dict(resumption.extra["data"])
        if not has_length(loader):
            resumption.epoch, resumption.batches_left = loader.epoch, max_steps * accumulation
            return epochs, per_epoch, *rest, max_steps
        if not loader.batches_left():
            loader.set_epoch(loader.epoch + 1)
        resumption.epoch, resumption.batches_left = loader.epoch, loader.batches_left()
        steps_done = per_epoch - math.ceil(resumption.batches_left / accumulation)
        resumption.batches_done = steps_done * accumulation
        surplus = resumption.extra["step"] - (loader.epoch * per_epoch + steps_done)
        if args.max_steps > 0:
            return math.ceil((max_steps - surplus) / per_epoch), per_epoch, *rest, max_steps
        return epochs, per_epoch, *rest, max_steps + surplus

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        place = super()._init_training_state(*args, **kwargs)
        if (resumption := self._resumption) is None or resumption.batches_left is None:
            return place
        return resumption.epoch, resumption.batches_done

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._resumption and self._resumption.batches_left is not None:
            return dataloader
        if isinstance(dataloader, InOrderLoader):
            return dataloader.skip(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, **options: Any) -> None:
        if (resumption := self._resumption) and resumption.random:
            if resumption.batches_left is not None:
                options["steps_in_epoch"] = resumption.batches_done + resumption.batches_left
            restore_rng(resumption.random, self._engine.device)  # an evaluation may have drawn since
        super()._run_epoch(**options)
        self._resumption = None

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        assert self._resumption is not None
        folder = self._resumption.checkpoint.folder / _REFERENCE
        if (reference := self._averaged_reference()) and from_first_rank(folder.exists()):
            own = loading.newest_whole(folder, self._engine.device, with_optimizer=False)
            loading.Restore(parts_of(reference).run, own, Companions()).run()
        companions = Companions(self.optimizer, self.lr_scheduler)
        loading.Restore(self._sharded_run, self._resumption.checkpoint, companions).run()
        self._resumption.random = capture_rng(self._engine.device)

    def _load_rng_state(self, checkpoint: str) -> None:
        """After skipping batches, which draws random numbers."""
        if (resumption := self._resumption) and resumption.random and resumption.batches_left is None:
            restore_rng(resumption.random, self._engine.device)

    def _load_best_model(self) -> None:
        checkpoint = loading.find(
            self._sharded_run, Path(self.state.best_model_checkpoint), with_optimizer=False
        )
        loading.Restore(self._sharded_run, checkpoint, Companions()).run()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The Trainer writes its own files first. Ours make the folder whole, and then old ones go."""
        args, run_folder = self.args, self._get_output_dir(trial=trial)
        folder = Path(run_folder, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        self._finish_saving(run_folder)
        # A whole model's files would take the time or the room that these two options are to save.
        is_lean = (self.save_trainable_only or self.save_asynchronously) and not args.save_only_model
        save_model = self.save_model if is_peft_model(self.model) or not is_lean else self._save_tokenizer
        with overridden(args, "save_total_limit", None), overridden(self, "save_model", save_model):
            super()._save_checkpoint(model, trial)
        if not args.save_only_model or args.load_best_model_at_end:
            with together(self._engine.device):
                text = (
                    (folder / TRAINER_STATE_NAME).read_text("utf-8") if self.is_world_process_zero() else ""
                )
            extra = {
                "trainer_state": text,
                "step": self.state.global_step,
                "data": self._train_loader.state_dict() if self._train_loader else None,
                "batching": self._batching(),
            }
            optimizer, scheduler = (
                (None, None) if args.save_only_model else (self.optimizer, self.lr_scheduler)
            )
            if (reference := self._averaged_reference()) and not args.save_only_model:
                ParallelEngine.of(reference).save_checkpoint(folder / _REFERENCE)
            is_last = self.control.should_training_stop  # the Trainer then tidies its folders
            self._is_saving = self.save_asynchronously and not is_last
            options = {"asynchronous": self._is_saving, "trainable_only": self.save_trainable_only}
            self._engine.save_checkpoint(folder, optimizer, scheduler, extra=extra, **options)
        if not self._is_saving:
            self._rotate(run_folder)

    def _save_tokenizer(self, folder: str, **_: Any) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        if self.args.should_save and (
            own := self.processing_class or getattr(self.data_collator, "tokenizer", None)
        ):
            own.save_pretrained(folder)

    def _averaged_reference(self) -> Any:
        """TRL's, if it follows the model, and so cannot be made again from the source."""
        reference = getattr(self, "ref_model", None)
        return (
            reference if getattr(self.args, "sync_ref_model", False) and hasattr(reference, ENGINE) else None
        )

    def _finish_saving(self, run_folder: str) -> None:
        """Old checkpoints go only once the new one is whole."""
        if self._is_saving:
            self._is_saving = False
            background_saver().finish()
            self._rotate(run_folder)

    def _rotate(self, run_folder: str) -> None:
        if self.args.should_save:
            rotate_checkpoints(
                run_folder, self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True
            )

    def _batching(self) -> dict[str, int]:
        return {
            "per_device_train_batch_size x dp_size": self.args.per_device_train_batch_size
            * self._engine.dp_size,
            "gradient_accumulation_steps": self.args.gradient_accumulation_steps,
        }

    def _in_our_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """For the Trainer's own files of what our checkpoint holds."""

    _save_optimizer_and_scheduler = _save_scaler = _save_rng_state = _in_our_checkpoint
    _load_from_checkpoint = _load_scaler = _in_our_checkpoint


def _restore_text(file: Path, text: str) -> None:
    """The Trainer writes its state in place, so a kill during a second save of the step may have cut it."""
    if not file.is_file() or file.read_bytes() != text.encode():
        file.write_text(text, "utf-8")
