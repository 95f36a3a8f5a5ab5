"""Check that a model and layout, or this machine's fused ops, give the numbers of one process."""

import argparse
import contextlib
import sys
from pathlib import Path

from fsdp_factory._base.errors import PlanError

_OPTIONS = ("nproc", "full", "device", "max_ranks", "tolerance", "timeout")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = (
        "Any argument of create can follow, as in --parallel.tp_size 2 or --model.trust_remote_code True. "
        "The exit status is 0 only with parity."
    )
    add = parser.add_argument
    add("model", nargs="?", help="a Hub id, or a folder with a config.json (default: that of --config)")
    add("--nproc", type=int, metavar="N", help="the ranks of the layout (default: 2)")
    add("--config", type=Path, metavar="FILE", help="arguments in YAML, JSON or TOML")
    add("--full", action="store_true", default=None, help="use the real sizes and weights")
    add("--json", action="store_true", help="print the result as JSON")
    add("--device", metavar="NAME", help="cpu, cuda or npu (default: cpu)")
    add("--max-ranks", type=int, metavar="N", help="scale down a layout with more (default: by the machine)")
    add("--tolerance", type=float, metavar="X", help="of a tensor's largest entry (default: 1e-4)")
    add("--timeout", type=float, metavar="S", help="seconds for each stage (default: 600)")
    add("--kernels", action="store_true", help="instead, compare each fused op with its plain reference")
    parser.set_defaults(run=run, overrides=[])


def run(flags: argparse.Namespace) -> None:
    options = {name: value for name in _OPTIONS if (value := getattr(flags, name)) is not None}
    if flags.kernels:
        if flags.model or flags.config or flags.overrides or flags.json or options:
            raise PlanError("--kernels checks this machine, and takes no model and no other option.")
        _run_kernels()
        return
    if not (flags.model or flags.config):
        raise PlanError("name a model, or give --config or --kernels.")

    from fsdp_factory.config.files import load_arguments

    named = [f"--model.model_name_or_path={flags.model}"] if flags.model else []
    arguments = load_arguments(flags.config, [*flags.overrides, *named])

    from ..verify.api import verify

    with contextlib.redirect_stdout(sys.stderr):  # a model's own code may print
        result = verify(*arguments, **options)
    print(result.to_json() if flags.json else result, flush=True)
    if not result:
        sys.exit(1)


def _run_kernels() -> None:
    import torch
    import torch.distributed as dist

    from fsdp_factory.runtime.ranks import join_ranks
    from ..verify.kernels import check_kernels

    device = join_ranks()

    def show(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    chip = "" if device.type == "cpu" else f" ({torch.get_device_module(device).get_device_name()})"
    show(
        f"torch {torch.__version__} on {device.type}{chip}. Errors are relative to a tensor's largest entry."
    )
    show(f"{'op':<34}{'dtype':<7}{'forward':<9}{'backward':<10}{'result':<9}ran")
    statuses = []
    for result in check_kernels(device):
        forward, backward = (
            "" if error is None else f"{error:.1e}" for error in (result.forward, result.backward)
        )
        show(f"{result.case:<34}{result.dtype:<7}{forward:<9}{backward:<10}{result.status:<9}{result.detail}")
        statuses.append(result.status)
    show(", ".join(f"{statuses.count(status)} {status.lower()}" for status in ("ok", "FAILED", "skipped")))
    if "FAILED" in statuses:
        sys.exit(1)
