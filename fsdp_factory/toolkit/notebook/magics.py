"""`%ranks` and `%%ranks`: a `Ranks` that the kernel keeps."""

import argparse
import re
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class

from fsdp_factory._base.errors import PlanError
from fsdp_factory.runtime.backends import BACKENDS
from .ranks import Ranks, Shown


@magics_class
class RankMagics(Magics):
    _ranks: Ranks | None = None

    @line_cell_magic  # type: ignore[untyped-decorator]
    def ranks(self, line: str, cell: str | None = None) -> Any:
        """Ranks that live across cells.

        %ranks start N [--device cpu|cuda|npu]   start N ranks, and return their `Ranks`
        %%ranks [--show 1,2|all]                 run this cell on all of them; rank 0's output is shown
        %ranks status | restart | stop
        %ranks push NAME...                      copy variables to every rank
        %ranks pull NAME...                      copy rank 0's here; a sharded tensor arrives whole
        %ranks output RANK                       what that rank printed in the last cell
        """
        try:
            words = re.sub(r"\s*,\s*", " " if cell is None else ",", line.partition("#")[0]).split()
            if cell is not None:
                return self._started().run(cell, _cell_parser().parse_args(words).show)
            flags = vars(_line_parser().parse_args(words))
            return getattr(self, f"_{flags.pop('command') or 'status'}")(**flags)
        except PlanError as error:
            raise UsageError(str(error)) from None

    def _start(self, size: int, device: str | None) -> Ranks:
        if self._ranks and not self._ranks.status().problem:
            raise PlanError(
                f"{self._ranks.size} ranks are running. Use %ranks restart, or %ranks stop first."
            )
        self._stop()
        self._ranks = Ranks(size, device)
        return self._ranks

    def _status(self) -> Ranks:
        return self._started()

    def _restart(self) -> Ranks:
        self._started().restart()
        return self._started()

    def _push(self, names: list[str]) -> None:
        if missing := [name for name in names if name not in self.shell.user_ns]:
            raise PlanError(f"the kernel has no variable {missing[0]!r}.")
        self._started().push(**{name: self.shell.user_ns[name] for name in names})

    def _pull(self, names: list[str]) -> None:
        self.shell.push({name: self._started().pull(name) for name in names})

    def _output(self, rank: int) -> None:
        print(self._started().output(rank), end="")

    def _stop(self) -> None:
        if self._ranks:
            self._ranks.stop()

    def _started(self) -> Ranks:
        if self._ranks is None:
            raise PlanError("there are no ranks yet. Start them with %ranks start 2, or another number.")
        return self._ranks


def load(shell: Any) -> None:
    """After `%reload_ext`, the ranks are still those of before."""
    shell.register_magics(shell.magics_manager.registry.get(RankMagics.__name__, RankMagics))


class _MagicParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, add_help=False)

    def error(self, message: str) -> NoReturn:
        raise PlanError(f"{self.prog}: {message}. For help, run %ranks?")


def _line_parser() -> _MagicParser:
    parser = _MagicParser(prog="%ranks")
    commands = parser.add_subparsers(dest="command", prog="%ranks")
    start = commands.add_parser("start")
    start.add_argument("size", type=int)
    start.add_argument("--device", choices=list(BACKENDS))
    for name in ("status", "restart", "stop"):
        commands.add_parser(name)
    for name in ("push", "pull"):
        commands.add_parser(name).add_argument("names", nargs="+", metavar="NAME")
    commands.add_parser("output").add_argument("rank", type=int)
    return parser


def _cell_parser() -> _MagicParser:
    def ranks(text: str) -> Shown:
        return "all" if text == "all" else [int(rank) for rank in text.split(",")]

    parser = _MagicParser(prog="%%ranks")
    parser.add_argument("--show", type=ranks, default=0)
    return parser
