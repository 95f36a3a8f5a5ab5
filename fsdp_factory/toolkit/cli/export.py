"""Write a checkpoint as Hugging Face files, in one process."""

import argparse
import importlib
import re
from pathlib import Path

from fsdp_factory._base.errors import PlanError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, help="a checkpoint, or a run's folder for its newest whole one"
    )
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--dtype", help="bf16, fp16 or fp32 (default: that of the run's source)")
    parser.add_argument("--max-shard-size", type=_size, default="5GB", help="of one file (default: 5GB)")
    parser.add_argument(
        "--merge", action="store_true", help="write a model with its adapter, not the adapter"
    )
    parser.add_argument(
        "--source", type=Path, help="the folder that the model was read from, if it has moved"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's model code")
    parser.add_argument("--model-id", help="the ModelRegistry id of a class of your own")
    parser.add_argument("--import", dest="module", help="a module that registers that class")
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    from fsdp_factory.training.checkpoint.export import checkpoint_saver

    if flags.module:
        try:
            importlib.import_module(flags.module)
        except ImportError as error:
            raise PlanError(f"--import {flags.module} failed: {error}. Put it on PYTHONPATH.") from None
    source = flags.source and flags.source.expanduser()
    saver = checkpoint_saver(flags.checkpoint.expanduser(), flags.model_id, flags.trust_remote_code, source)
    saver.save_pretrained(
        flags.out, dtype=flags.dtype, max_shard_size=flags.max_shard_size, merge=flags.merge
    )


def _size(text: str) -> int | str:
    if not re.fullmatch(r"[0-9]+|[0-9]+(\.[0-9]+)?[KMGT]B", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError("give bytes, or a size such as 500MB")
    return int(text) if text.isdigit() else text
