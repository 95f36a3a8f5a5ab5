"""Train a model as a run file says: pre-training, fine-tuning or DPO."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from fsdp_factory._base.errors import PlanError
from .flags import add_device_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = (
        "Any key of the file can follow, as in --training.lr 1e-4 or --parallel.tp_size 2. Run the same "
        "command again to go on after an interruption. On several hosts: torchrun ... -m fsdp_factory train."
    )
    parser.add_argument("file", type=Path, nargs="?", help="YAML, JSON or TOML")
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start on this host (default: 1)")
    trial = parser.add_argument_group("without training")
    trial.add_argument(
        "--dry-run", action="store_true", help="show a sample with its loss mask, the counts, and what fits"
    )
    trial.add_argument("--world-size", type=int, metavar="N", help="ranks on all hosts (default: --nproc)")
    add_device_flags(trial)
    parser.set_defaults(run=run, overrides=[])


def run(flags: argparse.Namespace) -> None:
    from fsdp_factory.config.run import load_run

    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    _check(flags, is_launched)
    arguments = load_run(flags.file, flags.overrides)
    needed = ["accelerate", "datasets", "matplotlib", *["trl"] * (arguments.training.stage == "dpo")]
    if missing := [name for name in needed if not find_spec(name)]:
        extras = "train" + ",trl" * ("trl" in missing)
        raise PlanError(f"train needs {', '.join(missing)}. Run: pip install 'fsdp-factory[{extras}]'")
    if flags.dry_run:
        if os.environ.get("RANK", "0") == "0":
            from ..train.dry_run import dry_run

            world_size = flags.world_size or flags.nproc or int(os.environ.get("WORLD_SIZE", 1))
            dry_run(arguments, world_size, flags.device, flags.memory)
    elif (flags.nproc or 1) > 1:
        from ..train.launch import launch

        launch(arguments, flags.nproc)
    else:
        from ..train.api import train

        train(arguments)


def _check(flags: argparse.Namespace, is_launched: bool) -> None:
    if not (flags.file or flags.overrides):
        raise PlanError(
            "name a run file, as in: fsdp-factory train run.yaml. It goes before any --section.key."
        )
    if any(count is not None and count < 1 for count in (flags.nproc, flags.world_size)):
        raise PlanError("--nproc and --world-size must be at least 1.")
    if flags.nproc and is_launched:
        raise PlanError("a launcher has started the ranks already. Leave --nproc out.")
    if not flags.dry_run and (flags.world_size or flags.device or flags.memory):
        raise PlanError("--world-size, --device and --memory describe the cluster of a --dry-run.")
