"""Where in a file, or in which override, each value was written, so that a problem can point there."""

from collections.abc import Iterable
from typing import Self

Keys = tuple[str, ...]
"""The way to a value from the top: the section, the field, then any keys and list indices."""


class Problem(str):
    """The text of a problem, which also knows the value that it is about."""

    keys: Keys

    def __new__(cls, text: str, *keys: object) -> Self:
        problem = super().__new__(cls, text)
        problem.keys = tuple(map(str, keys))
        return problem


def under(key: str, problems: Iterable[str]) -> list[Problem]:
    return [Problem(problem, key, *keys_of(problem)) for problem in problems]


def keys_of(problem: str) -> Keys:
    return problem.keys if isinstance(problem, Problem) else ()


class Places:
    def __init__(self, file: str | None = None) -> None:
        self._file = file
        self.lines: dict[Keys, int] = {}
        self.flags: dict[Keys, str] = {}
        """The overrides that set a value whole."""
        self.begun_by: dict[Keys, str] = {}
        """The overrides that had to add a section or a dict on the way to their value."""

    def point(self, problem: str) -> str:
        """The problem, after the nearest place that is known."""
        keys = keys_of(problem)
        outwards = [keys[:length] for length in range(len(keys), 0, -1)]
        if flag := next(filter(None, map(self.flags.get, outwards)), self.begun_by.get(keys)):
            return f"the override {flag}: {problem}"
        if self._file and not self.lines:
            return f"{self._file} is empty: {problem}"
        return self.at_line(next(filter(None, map(self.lines.get, outwards)), None), problem)

    def at_line(self, line: int | None, problem: str) -> str:
        if self._file is None:
            return str(problem)
        return f"{self._file}, line {line}: {problem}" if line else f"{self._file}: {problem}"
