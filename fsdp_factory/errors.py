"""The one kind of refusal, and help in wording it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class PlanError(ValueError):
    """Arguments, a plan, a checkpoint or a model that cannot be honoured. Lists every problem found."""

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])


class PatchError(PlanError, RuntimeError):
    """Code that was written for MindSpeed's patch manager catches a RuntimeError."""


class Problems(list[str]):
    """Collects refusals from independent checks, so that one run shows them all."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except PlanError as error:
            self.extend(error.problems)

    def raise_if_any(self) -> None:
        if self:
            raise PlanError(*dict.fromkeys(self))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or with the first few when none is near."""
    known = list(known)
    if nearest := get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {abridge(known, limit=16)}."


def abridge(names: Iterable[str], limit: int = 4) -> str:
    names = list(names)
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
