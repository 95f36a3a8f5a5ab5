"""Report this machine's or cluster's devices, versions and speeds, and what is wrong with them."""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

from fsdp_factory.runtime.backends import BrokenTorchNpu, explaining_torch_npu


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write it on each node, for plan --cluster")
    parser.add_argument("--model", help="count this model's parameters by module; only its config is read")
    parser.add_argument("--no-measure", action="store_true", help="leave out the speeds")
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    if fault := _why_torch_fails():
        _answer_without_torch(flags, fault)
        sys.exit(1)

    import torch.distributed as dist

    from fsdp_factory.cluster.probing import probe
    from fsdp_factory.cluster.report import describe

    report = probe(flags.model, measure=not flags.no_measure, out=flags.out)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(report.to_json() if flags.json else describe(report), flush=True)


def _why_torch_fails() -> str | None:
    try:
        with explaining_torch_npu():
            import_module("torch")
    except BrokenTorchNpu as error:
        return f"`import torch` fails: {error}"
    except Exception as error:  # a damaged install can raise anything
        return (
            f"`import torch` fails: {type(error).__name__}: {' '.join(str(error).split())}. Install the "
            "build for this machine again, as in `pip install --force-reinstall 'torch>=2.13,<2.14'`. "
            "An Ascend NPU needs the CPU build, and torch-npu of the same version."
        )
    return None


def _answer_without_torch(flags: argparse.Namespace, fault: str) -> None:
    from fsdp_factory.cluster.host import environment_problems, versions, write_private
    from fsdp_factory.cluster.report import as_json, describe_host

    # Without torch the ranks cannot talk, so each node answers for itself.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        sys.exit(0)  # on a failure, the launcher would end the rank that is still answering
    found, problems = versions(), [fault, *environment_problems()]
    stored = as_json({"torch_imports": False, "versions": found, "problems": problems})
    print(stored if flags.json else describe_host(found, problems), flush=True)
    if flags.out:
        write_private(flags.out.expanduser(), stored + "\n")
