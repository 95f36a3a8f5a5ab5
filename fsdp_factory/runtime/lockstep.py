"""Marks the places at which a supervisor, such as a notebook's kernel, can hold or stop the ranks."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, Protocol, TypeVar

from .watchdog import inside

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Supervisor(Protocol):
    """Either method may raise."""

    def at_gate(self, call: str) -> None:
        """All ranks must now make this call."""

    def before_batch(self) -> None:
        """A data loader is about to move on, perhaps on this rank alone."""


supervisor: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)
"""A script has none."""


def gate(call: str) -> None:
    if own := supervisor.get():
        own.at_gate(call)


def before_batch() -> None:
    if own := supervisor.get():
        own.before_batch()


def on_all_ranks(call: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Puts a gate before a function, and none inside it. A report of a missing rank names the `call`."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def gated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            gate(call)
            own = supervisor.get()
            try:
                supervisor.set(None)
                with inside(call):
                    return function(*args, **kwargs)
            finally:
                supervisor.set(own)

        return gated

    return decorate
