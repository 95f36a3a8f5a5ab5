"""Loading a run, or exporting it. Everything is verified and compared before anything is changed."""

import copy
import json
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdp_factory._base import log
from fsdp_factory._base.compat.hf_models import ORIGIN_KEY
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.config import limits
from fsdp_factory.config.reading import read_json
from fsdp_factory.models.adapters.files import check_same_scale
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.hf_files.files import CONFIG_FILE
from fsdp_factory.models.origin import origin_of
from fsdp_factory.runtime.ranks import from_first_rank, require_agreement, together
from .. import gradients
from ..data.loader import ShardedDataLoader
from . import frozen, store
from .optimizer import OptimizerRestore, regrouped, unwrapped
from .record import CONFIG, MODEL, OPTIMIZER, VALUES, Companions, Record, Run, as_list, rank_file, restore_rng
from .saving import background_saver
from .store import Checkpoint, read_values
from .tensors import StoredTensors

_INCIDENTAL = {"architectures", "dtype", "transformers_version", "use_cache", ORIGIN_KEY}


def newest_whole(path: Path, device: torch.device, with_optimizer: bool) -> Checkpoint:
    """The ranks, if there are any, share the work of verifying."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    with together(device):
        found = store.candidates(path) if rank == 0 else []
    found = from_first_rank(found)

    def verified(checkpoint: Checkpoint) -> Checkpoint:
        names = [n for n in checkpoint.manifest.files if with_optimizer or not n.startswith(f"{OPTIMIZER}/")]
        with together(device):
            checkpoint.verify(names[rank::world])
        return checkpoint

    for checkpoint in found[:-1]:
        try:
            return verified(checkpoint)
        except PlanError as error:
            log.warning(f"Passing over it, since {error}")
    return verified(found[-1])


def find(run: Run, path: Path, with_optimizer: bool) -> Checkpoint:
    background_saver().finish()
    require_agreement({"path": str(path), "optimizer": with_optimizer})
    checkpoint = newest_whole(path, run.mesh.device, with_optimizer)
    background_saver().resumed = checkpoint, time.time_ns()
    return checkpoint


class Restore:
    """Construction checks that the checkpoint fits, on all ranks."""

    def __init__(self, run: Run, checkpoint: Checkpoint, companions: Companions) -> None:
        self._run, self._companions, self._folder = run, companions, checkpoint.folder
        with together(run.mesh.device):
            run.sharded.require_awake()
            record = Record.read(checkpoint)
            self._weights = StoredTensors(checkpoint, MODEL)
            self._check_model(record, self._weights.metas)
            for name, (file, _) in record.adapters().items():
                configs = run.model.peft_config  # an older record does not tell its adapter's name
                check_same_scale(configs.get(name, run.model.active_peft_config), checkpoint.file(file))
            if changed := _changed_settings(inner_model(run.model).config, checkpoint):
                log.warning(f"The model's config differs from the checkpoint's in {abridge(changed)}.")
            self._values = read_values(checkpoint, VALUES)
            own = read_values(checkpoint, rank_file(self._predecessor(record)))
            self._check_companions(record, own.keys())
            self._values |= own
            pairs = zip(as_list(companions.optimizer), as_list(self._values.get("optimizer")), strict=False)
            stored: Any = companions.optimizer is not None and StoredTensors(checkpoint, OPTIMIZER)
            self._optimizers = {
                unwrapped(own): OptimizerRestore(own, saved, stored, run.shards) for own, saved in pairs
            }
            if isinstance(companions.dataloader, ShardedDataLoader):
                copy.copy(companions.dataloader).load_state_dict(self._values["dataloader"])
        self._active_adapter = record.adapter_name if record.other_adapters else None
        self._left_to_source = names = record.left_to_source
        if names and run.frozen.fingerprint(names) != record.source_fingerprint:
            fix = "Create the model from that source, or from a copy of it."
            raise frozen.refusal(
                self._folder, record.source_folder, origin_of(inner_model(run.model)).files, fix
            )

    def left_out(self) -> list[str]:
        return [
            name
            for name, is_given in self._companions.given().items()
            if name in self._values and not is_given
        ]

    def run(self) -> Any:
        """Returns `extra`."""
        run, values, (_, scheduler, dataloader) = self._run, self._values, self._companions
        with together(run.mesh.device):
            run.sharded.reshard()
            gradients.take(run.shards)
            destinations = run.shards.destinations(as_stored=True)
            self._weights.read_into({name: destinations[name] for name in self._weights.metas})
            if self._active_adapter and self._active_adapter != run.model.active_adapter:
                run.model.set_adapter(self._active_adapter)
            if self._left_to_source:
                run.frozen.restore(self._left_to_source)
            for optimizer in self._optimizers.values():
                optimizer.run()
            for own, saved in zip(as_list(scheduler), as_list(values.get("scheduler")), strict=False):
                served = self._optimizers.get(unwrapped(getattr(own, "optimizer", None)))
                served = served or next(iter(self._optimizers.values()), None)
                own.load_state_dict(regrouped(saved["state"], served.origins) if served else saved["state"])
            if dataloader is not None:
                dataloader.load_state_dict(values["dataloader"])
            if run.scaler and values["loss_scaler"]:
                vars(run.scaler).update(values["loss_scaler"])
            restore_rng(values["random"], run.mesh.device)
        log.info(f"Loaded the checkpoint at {self._folder}.")
        return values["extra"]

    def _predecessor(self, record: Record) -> int:
        """Whose own state this rank takes over. On a new layout, ranks that share a batch get the same."""
        mesh, pp = self._run.mesh, record.plan.get("pipeline_parallel_size", 1)
        if (record.world_size, record.dp_size, pp) == (mesh.sizes.world, mesh.dp_size, mesh.sizes.pp):
            return mesh.rank
        return mesh.dp_rank % record.dp_size * (record.world_size // (record.dp_size * pp))

    def _check_model(self, record: Record, stored: Mapping[str, Tensor]) -> None:
        run = self._run
        shapes = {name: run.shards.shape(name) for name in run.shards.parameters}
        shapes |= {name: tuple(buffer.shape) for name, buffer in run.buffers().items()}
        shapes = {name: shape for name, shape in shapes.items() if all(shape)}  # empty ones are not stored
        if (then := record.plan.get("quantize_frozen")) != run.plan.quantize_frozen:
            raise PlanError(
                f"the checkpoint at {self._folder} was trained with quantize_frozen={then!r}, and this "
                f"model has {run.plan.quantize_frozen!r}. Use the same, or export it."
            )
        faults = {
            "lacks": shapes.keys() - stored.keys() - set(record.left_to_source),
            "also has": {*stored, *record.left_to_source} - shapes.keys(),
            "has another shape for": {n for n in shapes.keys() & stored if shapes[n] != stored[n].shape},
        }
        found = [f"{fault} {abridge(sorted(names), 2)}" for fault, names in faults.items() if names]
        if record.model_class != (name := type(inner_model(run.model)).__name__):
            found = [f"is of a {record.model_class}, and this is a {name}"]
        if found:
            raise PlanError(
                f"the checkpoint at {self._folder} is another model's: it {'; '.join(found)}. Create the "
                "model with the model arguments that it had."
            )

    def _check_companions(self, record: Record, by_rank: Collection[str]) -> None:
        optimizer, scheduler, dataloader = self._companions
        for name, is_given in self._companions.given().items():
            if is_given and name not in (*self._values, *by_rank):
                raise PlanError(
                    f"the checkpoint at {self._folder} was saved without a {name}. Leave {name} out."
                )
        for name, given in (("optimizer", optimizer), ("scheduler", scheduler)):
            if given is not None and (count := len(as_list(self._values[name]))) != len(as_list(given)):
                raise PlanError(f"the checkpoint has {count} {name}(s), and {len(as_list(given))} are given.")
        for own, saved in zip(as_list(scheduler), as_list(self._values.get("scheduler")), strict=False):
            if saved["class"] != type(own).__name__:
                raise PlanError(
                    f"the checkpoint's scheduler is {saved['class']}, and this one {type(own).__name__}."
                )
        is_ours = isinstance(dataloader, ShardedDataLoader)
        if dataloader is not None and ("dataloader" in by_rank) == is_ours:
            raise PlanError(
                "the checkpoint's position is that of another kind of data loader. Build it as it was."
            )
        if dataloader is not None and not is_ours and record.dp_size != self._run.mesh.dp_size:
            raise PlanError(
                f"a {type(dataloader).__name__} has a position for each of {record.dp_size} data ranks, and "
                f"there are now {self._run.mesh.dp_size}. engine.dataloader resumes on any number."
            )


def _changed_settings(config: Any, checkpoint: Checkpoint) -> list[str]:
    """Some are changed on purpose, as dropout may be, so this is no reason to refuse."""

    def differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[str]:
        for name in sorted(saved.keys() & own.keys() - _INCIDENTAL):
            if isinstance(saved[name], dict) and isinstance(own[name], dict):
                yield from differences(saved[name], own[name])
            elif saved[name] != own[name]:
                yield f"{name} ({own[name]!r}, was {saved[name]!r})"

    saved = read_json(checkpoint.file(f"{CONFIG}/{CONFIG_FILE}"), limits.SETTINGS_BYTES)
    return list(differences(saved, json.loads(config.to_json_string())))
