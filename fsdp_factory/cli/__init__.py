"""The `fsdp-factory` command. A subcommand imports torch only once it runs."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import PlanError
from . import export


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="fsdp-factory", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    export.configure(commands.add_parser("export", help=export.__doc__, description=export.__doc__))
    flags = parser.parse_args(arguments)
    try:
        flags.run(flags)
    except (PlanError, OSError) as error:
        sys.exit(f"error: {error}")
