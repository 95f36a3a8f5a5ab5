"""JSON. The standard library reads the values; it tells no lines, so a second pass finds those."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from .. import limits
from ..places import Keys
from .document import Document

_TOKEN = re.compile(r'(?P<key>"(?:[^"\\]|\\.)*+")\s*:|"(?:[^"\\]|\\.)*+"|[][{}\n]|[^][{}\s,"]+')
_HINTS = {
    r"(^|\s)(//|/\*|#)": "JSON has no comments",
    r",\s*+[]}]": "JSON allows no comma after the last item",
    r"'\s*+:": "JSON needs double quotes",
}


@dataclass
class _Container:
    keys: Keys
    is_list: bool
    lines: dict[str, int] = field(default_factory=dict)


def read_json_text(text: str, document: Document) -> Any:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        document.stop_at_syntax(text, error.lineno, f"{reason} at column {error.colno}", _HINTS)
    except ValueError:
        document.stop_at_long_number(text)
    except RecursionError:
        _note_lines(text, document)  # stops at the line that is too deep
        document.stop(None, limits.TOO_DEEP)
    _note_lines(text, document)
    return values


def _note_lines(text: str, document: Document) -> None:
    inside: list[_Container] = []
    keys: Keys = ()
    line = 1
    for token in _TOKEN.finditer(text):
        if token[0] in ("}", "]"):
            inside.pop()
        elif token[0] != "\n":
            if inside and (token["key"] or inside[-1].is_list):
                container = inside[-1]
                key = json.loads(token["key"]) if token["key"] else str(len(container.lines))
                if key in container.lines:
                    document.note_duplicate(key, line, container.lines[key])
                container.lines.setdefault(key, line)
                document.note(keys := (*container.keys, key), line)
            if token[0] in ("{", "["):
                inside.append(_Container(keys, is_list=token[0] == "["))
        line += token[0].count("\n")
