"""A run, on each of its ranks."""

import datetime
import logging
import os
import signal
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import torch
import torch.distributed as dist
from transformers.integrations import get_available_reporting_integrations

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.run import RunArguments
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.factory import ModelFactory
from fsdp_factory.models.configuration import read_settings
from fsdp_factory.models.hf_files.files import open_weights
from fsdp_factory.models.hf_files.source import digests
from fsdp_factory.models.hf_files.writer import ADAPTER
from fsdp_factory.planner.auto import choose_layout
from fsdp_factory.runtime.device import device_type
from fsdp_factory.runtime.ranks import (
    downloading,
    from_first_rank,
    join_local_ranks,
    join_ranks,
    require_agreement,
    together,
)
from .cache import digest
from .data import RunData, data_settings, load_data
from .folder import SAMPLES, WEIGHTS, RunFolder, Settings, write_state
from .layout import for_the_planner, with_layout
from .schedule import StepPlan
from .setup import Setup, export_settings, set_up
from .trainer import RunTrainer, trainer_arguments

_MODEL_SETTINGS = """model_name_or_path model_id task train_from_scratch seed config_overrides
vocab_size peft_config freeze_modules quantize_frozen""".split()  # noqa: SIM905
_TRAINING_SETTINGS = """stage seed num_train_epochs max_steps disable_shuffling dataloader_drop_last optimizer
lr min_lr lr_scheduler_type warmup_ratio weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm
pref_beta pref_loss""".split()  # noqa: SIM905


def train(run: RunArguments, meeting_folder: str | None = None) -> None:
    """`meeting_folder` is that of `LocalRanks`, if it has started the ranks."""
    if run.training.deterministic:
        _ask_for_repeatable_kernels()
    # It takes a single rank for a DDP run that was launched wrongly.
    logging.getLogger("transformers.training_args").addFilter(lambda own: "Torch DDP" not in str(own.msg))
    if meeting_folder:
        join_local_ranks(meeting_folder, device_type())
    with together(device := join_ranks(run.parallel.timeout)):
        check_beforehand(run, dist.get_world_size())
        folder = RunFolder(run)
    with closing(folder):
        _train(run, folder, device)


def _train(run: RunArguments, folder: RunFolder, device: torch.device) -> None:
    (setup, data), is_first = _prepare(run, device), dist.get_rank() == 0
    if run.parallel.auto:
        chosen = choose_layout(for_the_planner(setup.arguments, data.longest), device).parallel
        run, setup = with_layout(run, chosen), replace(setup, arguments=with_layout(setup.arguments, chosen))
    with together(device):
        plan = StepPlan.of(run.training, run.parallel.dp_size(dist.get_world_size()), data.train)
        settings = settings_of(setup, data, plan)
    require_agreement(settings, "settings and data", "Give each host the same files.")
    with together(device):
        start: Path | bool = True
        if is_first:  # it alone writes them
            folder.lock()
            start = folder.start(settings := settings | weights_of(setup))
    if not (start := from_first_rank(start)):
        log.info(f"{folder.path} holds this run, which is finished. Nothing is changed.")
        return
    for note in (*data.notes, plan):
        log.info(log.printable(str(note)))

    model = ModelFactory.create(*setup.arguments[:3])
    trainer = _trainer(model, setup, data, plan, settings)
    with together(device):
        if is_first:
            folder.begin(settings, run._replace(data=setup.arguments.data).as_yaml())
    if start is not True:
        log.info(f"Resuming from the newest whole checkpoint in {start}.")
    _profile(ParallelEngine.of(model), plan)
    trainer.train(None if start is True else str(start))
    if not trainer.is_finished:
        log.warning(f"Stopped after step {trainer.state.global_step}. Run the same command to go on.")
        dist.barrier()
        sys.exit(128 + signal.SIGTERM)

    if run.training.save_hf_weights:
        _export(trainer.model, setup, folder.path)
    with together(device):
        if is_first:
            write_state(folder.path, settings, finished=True)
    log.info(f"Finished {trainer.state.global_step:,} steps. The results are in {folder.path}.")


def check_beforehand(run: RunArguments, world_size: int) -> None:
    training = run.training
    run.check_batching(world_size)
    installed = [*get_available_reporting_integrations(), "none"]
    if missing := [name for name in training.report_to or [] if name not in installed]:
        raise PlanError(
            f"report_to={missing[0]!r} is no tracker, or its package is missing. Install it, or choose from: "
            f"{', '.join(installed)}."
        )
    if training.disable_shuffling and run.data.data_manager_type == "mg":
        log.warning(
            "disable_shuffling keeps the documents in order here. MindSpeed-LLM's mg pipeline ignores it."
        )


def settings_of(setup: Setup, data: RunData, plan: StepPlan) -> Settings:
    model = setup.arguments.model.model_dump(mode="json", include={*_MODEL_SETTINGS})
    if (source := Path(model["model_name_or_path"]).expanduser()).exists():
        model["model_name_or_path"] = str(source.resolve())
    training = setup.arguments.training.model_dump(mode="json", include={*_TRAINING_SETTINGS})
    sections = {"model": model, "data": data_settings(setup), "training": training}
    named = {f"{section}.{name}": value for section, own in sections.items() for name, value in own.items()}
    return named | {SAMPLES: data.digest, "rows in a step": plan.batching.rows}


def weights_of(setup: Setup) -> Settings:
    """A name can come to mean others, and DPO's reference and frozen layers are read anew in each rerun."""
    model, source = setup.arguments.model, setup.source
    places = [source.folder] * (source.is_local and not model.train_from_scratch)
    if isinstance(model.peft_config, str):
        places += filter(Path.is_file, map(Path(model.peft_config).expanduser().joinpath, ADAPTER.entries))
    found = {} if source.is_local else {"model.model_revision": source.revision}
    with suppress(PlanError):  # `create` refuses them, and a dry run needs none
        found[WEIGHTS] = digest(read_settings(source), [digests(open_weights(own)) for own in places])
    return found


def _ask_for_repeatable_kernels() -> None:
    """Before the devices' libraries read their variables."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _prepare(run: RunArguments, device: torch.device) -> tuple[Setup, RunData]:
    """One rank of each host downloads and tokenizes. The others then find that done."""
    date, goes_first = from_first_rank(datetime.date.today()), os.environ.get("LOCAL_RANK", "0") == "0"
    if dist.get_rank() or not sys.stderr.isatty():
        datasets.disable_progress_bars()
    for turn in (True, False):
        with downloading(device):
            if turn == goes_first:
                data = load_data(setup := set_up(run, date))
    return setup, data


def _trainer(model: Any, setup: Setup, data: RunData, plan: StepPlan, settings: Settings) -> Any:
    if plan.training.stage != "dpo":
        return RunTrainer(
            model, data, plan, settings, trainer_arguments(plan, model), data_collator=data.collate
        )
    from .dpo import RunDPOTrainer

    return RunDPOTrainer(model, data, plan, settings, setup.collator.tokenizer)


def _profile(engine: ParallelEngine, plan: StepPlan) -> None:
    if (own := plan.training).profile:
        end = plan.steps if own.profile_step_end < 0 else own.profile_step_end
        ranks = range(dist.get_world_size()) if -1 in own.profile_ranks else own.profile_ranks
        engine.profile(
            own.profile_save_path,
            skip=own.profile_step_start,
            steps=end - own.profile_step_start,
            ranks=ranks,
        )


def _export(model: Any, setup: Setup, folder: Path) -> None:
    engine = ParallelEngine.of(model)
    if "ref" in getattr(model, "peft_config", ()) and setup.arguments.training.stage == "dpo":
        engine.delete_adapter("ref")  # TRL's copy of where the adapter began
    export_settings(setup, model)
    with together(engine.device):
        if dist.get_rank() == 0:
            setup.collator.tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
