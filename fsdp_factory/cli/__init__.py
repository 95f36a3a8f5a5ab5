"""The `fsdp-factory` command. A subcommand imports torch only once it runs."""

import argparse
import sys
from collections.abc import Sequence

from ..devices.cann import BrokenTorchNpu, explaining_torch_npu
from ..errors import PlanError
from . import doctor, export, verify


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="fsdp-factory", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in (("doctor", doctor), ("export", export), ("verify", verify)):
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    flags = parser.parse_args(arguments)
    try:
        with explaining_torch_npu():
            flags.run(flags)
    except (PlanError, OSError, BrokenTorchNpu) as error:
        sys.exit(f"error: {error}")
