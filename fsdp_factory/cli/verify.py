"""Check that this machine gives the right numbers."""

import argparse
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels",
        action="store_true",
        required=True,
        help="compare each fused op, forward and backward, with its plain reference",
    )
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    from ..devices.ranks import join_ranks
    from ..verification.kernels import check_kernels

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
