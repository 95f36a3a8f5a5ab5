"""Rank the layouts of a model on a cluster by memory and speed, from its config alone."""

import argparse
import os
from pathlib import Path

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.writing import write_whole
from .flags import add_device_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = (
        "Any argument of create can follow, as in --parallel.tp_size 2 or --model.attn_implementation eager. "
        "Sizes and switches are searched unless they are given."
    )
    parser.add_argument("model", help="a Hub id, or a folder with a config.json")
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks (default: those that run this)")
    add_device_flags(parser)
    parser.add_argument("--seq-len", type=int, metavar="S", help="tokens in a row")
    parser.add_argument(
        "--batch-size", type=int, metavar="G", help="rows in a step (default: B for each rank)"
    )
    parser.add_argument(
        "--micro-batch", type=int, metavar="B", help="rows in one (default: searched, with G; else 1)"
    )
    parser.add_argument("--micro-batches", type=int, metavar="M", help="in a step, on each data rank")
    parser.add_argument("--images", type=int, metavar="I", help="in each row")
    parser.add_argument(
        "--image-size", type=int, metavar="P", help="pixels on a side, where any size is taken"
    )
    parser.add_argument("--devices-per-node", type=int, metavar="K", help="(default: 8, or the report's)")
    parser.add_argument("--cluster", type=Path, metavar="FILE", help="a report of doctor --out")
    parser.add_argument("--optimizer", metavar="NAME", help="of engine.optimizer (default: torch's AdamW)")
    parser.add_argument("--reference", action="store_true", help="count a frozen copy of the model too")
    parser.add_argument("--json", action="store_true", help="print all layouts as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the best layout, for from_file")
    parser.set_defaults(run=run, overrides=[])


def run(flags: argparse.Namespace) -> None:
    from fsdp_factory.config.files import check_savable, load_arguments

    arguments = load_arguments(None, [*flags.overrides, f"--model.model_name_or_path={flags.model}"])
    if flags.out:
        check_savable(flags.out)
    for path in filter(None, (flags.out, flags.html)):
        if path.expanduser().is_dir():
            raise PlanError(f"{path} is a folder. Name a file.")

    from fsdp_factory.planner.api import plan

    found = plan(
        *arguments,
        world_size=flags.world_size,
        memory=flags.memory,
        seq_len=flags.seq_len,
        batch_size=flags.batch_size,
        images=flags.images,
        image_size=flags.image_size,
        micro_batch=flags.micro_batch,
        micro_batches=flags.micro_batches,
        devices_per_node=flags.devices_per_node,
        device=flags.device,
        cluster=flags.cluster,
        optimizer=flags.optimizer,
        reference=flags.reference,
    )
    if os.environ.get("RANK", "0") == "0":
        print(found.to_json() if flags.json else found, flush=True)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        if flags.html:
            write_whole(flags.html.expanduser(), found.to_html())
        if flags.out:
            found.save(flags.out)
