"""The `fsdp-factory` command. A subcommand imports torch only once it runs."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from fsdp_factory._base.compat.names import MovedName, explaining_moved_names
from fsdp_factory._base.errors import PlanError, shorten
from fsdp_factory.runtime.backends import BrokenTorchNpu, explaining_torch_npu
from . import doctor, export, plan, schema, train, verify

_COMMANDS = {
    "doctor": doctor,
    "export": export,
    "plan": plan,
    "schema": schema,
    "train": train,
    "verify": verify,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(shorten(message, 400))  # it quotes the words that it cannot place, a token too


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _Parser(prog="fsdp-factory", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    words, overrides = _without_overrides(sys.argv[1:] if arguments is None else arguments)
    flags = parser.parse_args(words)
    if overrides and "overrides" not in flags:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    flags.overrides = overrides
    try:
        with explaining_torch_npu(), explaining_moved_names():
            flags.run(flags)
    except (PlanError, OSError, BrokenTorchNpu, MovedName) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _without_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Takes out each `--section.field` with its values, which argparse would take for positional ones."""
    words, overrides = list[str](), list[str]()
    is_override = False
    for word in arguments:
        if word.startswith("--"):
            is_override = "." in word.partition("=")[0]
        (overrides if is_override else words).append(word)
    return words, overrides
