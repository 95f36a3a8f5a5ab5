"""Patterns over the names from `named_modules()`, anchored at both ends.

`{*}` is a number, `{a-b}` a number in that inclusive range, `*` any text (dots too), `?` one character.
"""

import re
from collections.abc import Iterable, Iterator

from fsdp_factory._base.errors import PlanError, show
from . import limits

_TOKEN = re.compile(r"\{[^{}]*\}|\*+|[?{}]|[^{}*?]+")
_RANGE = re.compile(r"\{([0-9]{1,18})-([0-9]{1,18})\}")
# Never part of a longer number: `*{1-2}` must not take the tail of `layers.11`.
_NUMBER = re.compile(r"(?<![0-9])[0-9]+")
_ANY_NUMBER = range(10**18)


class ModulePattern:
    def __init__(self, text: str) -> None:
        if not text:
            raise PlanError("a pattern cannot be empty; the root module is always covered.")
        if len(text) > limits.PATTERN_LENGTH:
            raise PlanError(
                f"pattern {show(text)} is longer than the limit of {limits.PATTERN_LENGTH:,} characters."
            )
        self.text = text
        self._tokens = [self._parse(token) for token in _TOKEN.findall(text)]

    def matches(self, name: str) -> bool:
        # Follows every reading at once, so that no pattern can make matching backtrack.
        positions = {0}
        for token in self._tokens:
            positions = set(_advance(token, name, positions))
            if not positions:
                return False
        return len(name) in positions

    def select(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.matches(name)]

    def _parse(self, token: str) -> str | range:
        if token == "{*}":
            return _ANY_NUMBER
        if token[0] not in "{}":
            return token
        if (bounds := _RANGE.fullmatch(token)) and int(bounds[1]) <= int(bounds[2]):
            return range(int(bounds[1]), int(bounds[2]) + 1)
        raise PlanError(
            f"pattern {show(self.text)} has {show(token)}; "
            "braces hold * or a rising range, as in {*} or {0-3}."
        )


def generalize(names: Iterable[str]) -> list[str]:
    """The names with every index replaced by `{*}`, each result once."""
    patterns = (".".join("{*}" if part.isdigit() else part for part in name.split(".")) for name in names)
    return list(dict.fromkeys(patterns))


def _advance(token: str | range, name: str, positions: set[int]) -> Iterator[int]:
    if isinstance(token, range):
        numbers = (_NUMBER.match(name, start) for start in positions)
        yield from (number.end() for number in numbers if number and int(number[0]) in token)
    elif token.startswith("*"):
        yield from range(min(positions), len(name) + 1)
    elif token == "?":
        yield from (start + 1 for start in positions if start < len(name))
    else:
        yield from (start + len(token) for start in positions if name.startswith(token, start))
