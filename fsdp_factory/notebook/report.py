"""What a cell that went wrong on the ranks shows."""

import re
from collections.abc import Mapping, Sequence

from ..devices.absence import named
from ..log import printable
from .messages import Failure

_MOST_TRACES = 4
# What a rank raises only because another one failed: as `together` words it, and as gloo does.
_ECHO = re.compile(r": on rank \d+: |Connection (closed|reset) by peer|Broken pipe")


class RankError(RuntimeError):
    """Code failed on a rank, or the ranks cannot run it."""

    def __init__(self, message: str, ranks: Sequence[int] = (), needs_restart: bool = False) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        """Those on which it went wrong."""
        self.needs_restart = needs_restart

    def _render_traceback_(self) -> list[str]:
        """For IPython: the kernel's own frames would only hide the rank's."""
        return _lines(self)


def error_of(failures: Mapping[int, Failure], remarks: Sequence[str], needs_restart: bool) -> RankError:
    own = {rank: failure for rank, failure in failures.items() if not failure.is_interrupt}
    causes = {rank: failure for rank, failure in own.items() if not _ECHO.search(failure.summary)} or own
    return RankError("\n\n".join([*_traces(causes), *remarks]), sorted(causes), needs_restart)


def interrupt_of(failures: Mapping[int, Failure], remarks: Sequence[str]) -> KeyboardInterrupt:
    interrupt = KeyboardInterrupt("\n\n".join([*_traces(failures)[:1], *remarks]))
    vars(interrupt)["_render_traceback_"] = lambda: _lines(interrupt)
    return interrupt


def _traces(failures: Mapping[int, Failure]) -> list[str]:
    """Ranks that failed alike share one."""
    ranks_of: dict[str, list[int]] = {}
    for rank in sorted(failures):
        ranks_of.setdefault(failures[rank].trace, []).append(rank)
    return [
        f"on {named(ranks)}:\n{trace.rstrip() if index < _MOST_TRACES else failures[ranks[0]].summary}"
        for index, (trace, ranks) in enumerate(ranks_of.items())
    ]


def _lines(error: BaseException) -> list[str]:
    first, *rest = map(printable, str(error).expandtabs().split("\n"))
    return [f"\x1b[31m{type(error).__name__}\x1b[0m: {first}", *rest]
