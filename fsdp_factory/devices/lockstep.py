"""Marks the calls that all ranks make together, so that a supervisor can hold or stop the ranks there."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

gate: ContextVar[Callable[[str], None] | None] = ContextVar("gate", default=None)
"""Gets the name of each outermost such call before it begins, and may raise. A script has none."""


def on_all_ranks(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def gated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if (wait_for_all := gate.get()) is None:
                return function(*args, **kwargs)
            wait_for_all(name)
            try:
                gate.set(None)
                return function(*args, **kwargs)
            finally:
                gate.set(wait_for_all)

        return gated

    return decorate
