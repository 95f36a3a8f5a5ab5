"""Command-line overrides: `--section.field value`."""

import json
from collections.abc import Iterable
from typing import Any

from ..errors import PlanError

_FORM = "Write overrides as ['--parallel.fsdp_size', '2']."
_FREE_FORM = (["model", "config_overrides"], ["model", "peft_config"])
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def apply_overrides(sections: dict[str, Any], overrides: Iterable[object]) -> None:
    if isinstance(overrides, str):
        raise PlanError(f"overrides must be a list of words, not one string. {_FORM}")
    for flag, words in group_by_flag(overrides):
        path = flag.split(".")
        if len(path) < 2 or not all(path):
            raise PlanError(f"the override --{flag} lacks its section or field. {_FORM}")
        # Argument fields convert text themselves; a model's or an adapter's config has no schema to do that.
        values = [_literal(word) for word in words] if path[:2] in _FREE_FORM else words
        node = sections
        for name in path[:-1]:
            if node.get(name) is None:
                node[name] = {}
            node = node[name]
            if not isinstance(node, dict):
                raise PlanError(f"the override --{flag} reaches into {name!r}, which holds a single value.")
        node[path[-1]] = flag_value(values)


def flag_value(values: list[Any]) -> Any:
    return True if not values else values[0] if len(values) == 1 else values


def group_by_flag(overrides: Iterable[object]) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = []
    for item in overrides:
        word = str(item)
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            groups.append((flag, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise PlanError(f"the override {word!r} follows no flag. {_FORM}")
    return groups


def _literal(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError:
        return _PYTHON_WORDS.get(word, word)
