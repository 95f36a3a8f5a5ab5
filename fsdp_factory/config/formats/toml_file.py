"""TOML. `tomllib` reads the values; it tells no lines and has no limits, so a pass before it does both."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any, NamedTuple

from fsdp_factory._base.errors import shorten
from ..places import Keys
from .document import Document, line_at

# Closing quotes are optional, so that an open string is scanned once.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?|'''
    r"""'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|\#[^\n]*|[][{}=.,\n]""",
    re.DOTALL,
)
_HINTS = {r"=\s*+(True|False|None)\b": "TOML has true and false in lower case, and no None"}
_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")


class _Statement(NamedTuple):
    line: int
    text: str
    head: str
    """A table's header, or `key = 0`."""


def read_toml_text(text: str, document: Document) -> Any:
    kept = "".join(_without_duplicates(text, document))
    try:
        values = tomllib.loads(kept)
        repr(values)  # hexadecimal gets past Python's limit on digits, until it is printed
    except tomllib.TOMLDecodeError as error:
        reason, line, _ = _POSITION.split(str(error))
        if reason == "Cannot overwrite a value":
            reason = "a key is given twice; keep one"
        document.stop_at_syntax(text, int(line or line_at(text, len(text.rstrip()))), shorten(reason), _HINTS)
    except ValueError:
        document.stop_at_long_number(text)
    return values


def _without_duplicates(text: str, document: Document) -> Iterator[str]:
    """Notes each statement's line. A repeat becomes empty lines, so that the rest can still be checked."""
    table: Keys = ()
    declared: dict[Keys, int] = {}
    is_in_repeat = is_in_array = False
    for statement in _statements(text, document):
        own, is_repeat = _keys_of(statement.head), False
        if is_header := bool(own) and statement.head.startswith("["):
            table, is_in_repeat = own, False
            is_in_array = statement.head.startswith("[[") or any(
                declared.get(own[:length]) == 0 for length in range(len(own))
            )
            if statement.head.startswith("[["):
                declared[own] = 0  # an array's tables repeat their keys; tomllib checks those
        if own and not is_in_repeat:
            keys = own if is_header else (*table, *own)
            document.check_depth(len(keys), statement.line)
            for length in range(1, len(keys) + 1):
                document.places.lines.setdefault(keys[:length], statement.line)
            if is_repeat := not is_in_array and bool(declared.get(keys)):
                document.note_duplicate(keys[-1], statement.line, declared[keys])
                is_in_repeat = is_header
            elif not is_in_array:
                declared[keys] = statement.line
        yield "\n" * statement.text.count("\n") if is_repeat or is_in_repeat else statement.text


def _statements(text: str, document: Document) -> Iterator[_Statement]:
    start, line, depth, dots, head = 0, 1, 0, 0, ""
    for token in _TOKEN.finditer(text := text + "\n"):
        mark = token[0]
        depth += (mark in ("[", "{")) - (mark in ("]", "}"))
        # tomllib's memory grows with the square of a dotted key's length.
        dots = dots + 1 if mark == "." else 0 if mark in ("=", ",", "\n") else dots
        document.check_depth(max(depth, dots), line)
        if mark == "=" and not head:
            head = f"{text[start : token.end()]} 0"
        elif mark == "\n" and depth <= 0:
            full = text[start : token.end()]
            yield _Statement(line, full, (head or full).strip())
            start, line, depth, head = token.end(), line + full.count("\n"), 0, ""
    yield _Statement(line, text[start:], "")


def _keys_of(head: str) -> Keys:
    try:
        table: Any = tomllib.loads(head)
    except ValueError:  # reading the whole file will report it
        return ()
    keys: Keys = ()
    while isinstance(table, dict) and table:
        key, table = table.popitem()
        keys += (key,)
    return keys
