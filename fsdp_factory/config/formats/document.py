"""What a reader makes of a file."""

import re
from typing import Any, NoReturn

from fsdp_factory._base.errors import PlanError, Problems, show
from .. import limits
from ..places import Keys, Places, Problem

_PASTED = {
    "^```": "remove the Markdown fence",
    "\xa0": "a no-break space stands here or on the line before",
    "[\u2018\u2019\u201c\u201d]": "use straight quotes, not curly ones",
}


class Document:
    def __init__(self, file: str | None = None) -> None:
        self.values: Any = None
        self.places = Places(file)
        self.problems = Problems()
        """Those after which reading could go on."""
        self.doubts: list[Problem] = []
        """Values with two readings, which matter only if they are used."""

    def check_depth(self, depth: int, line: int) -> None:
        if depth > limits.DEPTH:
            self.stop(line, limits.TOO_DEEP)

    def note(self, keys: Keys, line: int) -> None:
        self.check_depth(len(keys), line)
        self.places.lines[keys] = line

    def note_duplicate(self, key: str, line: int, first_line: int) -> None:
        first = f", first on line {first_line}" * (first_line != line)
        self.problems.append(self.places.at_line(line, f"{show(key)} is given twice{first}; keep one."))
        if len(self.problems) > limits.SECTION_KEYS:
            self.stop(line, f"reading ends here, after {limits.SECTION_KEYS:,} repeated keys")

    def stop(self, line: int | None, reason: str) -> NoReturn:
        raise PlanError(*dict.fromkeys(self.problems), self.places.at_line(line, f"{reason}.")) from None

    def stop_at_syntax(self, text: str, line: int, reason: str, hints: dict[str, str]) -> NoReturn:
        """Adds the hints whose patterns match there. It quotes no line, since that may hold a token."""
        nearby = "\n".join(text.split("\n")[max(line - 2, 0) : line])
        found = [hint for pattern, hint in (_PASTED | hints).items() if re.search(pattern, nearby, re.M)]
        self.stop(line, "; ".join([reason, *found]))

    def stop_at_long_number(self, text: str) -> NoReturn:
        """Python's own refusal of thousands of digits has no position."""
        digits = max(re.finditer("[0-9a-fA-F_]+", text), key=lambda match: len(match[0]))
        self.stop(line_at(text, digits.start()), "this number has too many digits")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
