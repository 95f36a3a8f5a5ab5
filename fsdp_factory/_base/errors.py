"""The one kind of refusal, and help in wording it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

TOKEN_SHAPE = r"\b(?:hf_[A-Za-z0-9]{30,}|ms-[0-9a-f]{8}-[0-9a-f-]{27})\b"
"""Of Hugging Face and of ModelScope."""
_AFTER_A_TOKENS_NAME = re.compile(r"((?:hub|hf|auth|access)[-_]?token\b['\"]?)[\s:=,].*", re.I | re.DOTALL)
_MOST_LISTED = 100


class PlanError(ValueError):
    """Arguments, a plan, a checkpoint or a model that cannot be honoured. Lists every problem found."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*map(_without_tokens, problems))

    @property
    def problems(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        first = f", the first {_MOST_LISTED} of them" * (len(self.problems) > _MOST_LISTED)
        return "\n  - ".join([f"{len(self.problems)} problems{first}:", *self.problems[:_MOST_LISTED]])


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
    if nearest := get_close_matches(name[:200], known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {abridge(known, limit=16)}."


def show(value: object) -> str:
    """A user's value for a message: on one line, short, and with no token."""
    try:
        return shorten(repr(value))
    except (ValueError, RecursionError):
        return f"<a huge {type(value).__name__}>"


def shorten(text: str, limit: int = 120) -> str:
    """Also cuts after the name of a token, since its value comes next."""
    text = _AFTER_A_TOKENS_NAME.sub(r"\1 <hidden>", _without_tokens(text[: limit + 100]))
    return text if len(text) <= limit else f"{text[:limit]}..."


def _without_tokens(text: str) -> str:
    return re.sub(TOKEN_SHAPE, "<hidden>", text) if re.search(TOKEN_SHAPE, str(text)) else text


def abridge(names: Iterable[str], limit: int = 4) -> str:
    names = list(names)
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def named(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {abridge(map(str, numbers), limit=8)}"
