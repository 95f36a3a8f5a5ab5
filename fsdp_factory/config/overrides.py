"""Command-line overrides: `--section.field value`."""

import json
import re
from collections.abc import Iterable
from typing import Any

from fsdp_factory._base.errors import PlanError, shorten, show
from . import limits
from .formats.document import Document
from .formats.json_file import read_json_text
from .places import Keys

FREE_FORM = (("model", "config_overrides"), ("model", "peft_config"))
"""Argument fields convert text themselves; a model's or an adapter's config has no schema to do that."""

_FORM = "Write overrides as ['--parallel.fsdp_size', '2']."
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_DECIMAL = re.compile(r"[-+]?([0-9]++\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def apply_overrides(document: Document, overrides: Iterable[object], moved: dict[Keys, Keys]) -> None:
    """`moved` gives the keys that have a new home."""
    if isinstance(overrides, str | bytes):
        raise PlanError(f"overrides must be a list of words, not one string. {_FORM}")
    for flag, words in group_by_flag(overrides):
        # What follows a space or a colon is a value, which may be a token.
        name, *rest = re.split(r"[\s:]", flag, maxsplit=1)
        keys = tuple(flag.split("."))
        is_free = keys[:2] in FREE_FORM and name.count(".") > 1
        shown = shorten(f"--{name}")
        with document.problems.collect():
            if rest and not is_free:
                raise PlanError(f"the override {shown} and its value must be two words. {_FORM}")
            if len(keys) < 2 or not all(keys):
                raise PlanError(f"the override {shown} lacks its section or field. {_FORM}")
            if len(keys) > limits.DEPTH:
                raise PlanError(f"the override {shown}: {limits.TOO_DEEP}.")
            values = [_literal(word, shown) for word in words] if keys[:2] in FREE_FORM else words
            _assign(document, moved.get(keys, keys), flag_value(values), shown)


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
            name = re.split(r"[\s:=]", word, maxsplit=1)[0]
            raise PlanError(f"the override {show(name)} follows no flag. {_FORM}")
    return groups


def _assign(document: Document, keys: Keys, value: Any, flag: str) -> None:
    node = document.values
    for length, name in enumerate(keys[:-1], start=1):
        is_switched_on = keys[:length] == ("parallel", "auto") and node.get(name) is True
        if node.get(name) is None or is_switched_on:
            node[name] = {}
            document.places.begun_by[keys[:length]] = flag
        node = node[name]
        if not isinstance(node, dict):
            raise PlanError(f"the override {flag} reaches into {show(name)}, which holds a single value.")
    node[keys[-1]] = value
    document.places.flags[keys] = flag


def _literal(word: str, flag: str) -> Any:
    try:
        json.loads(word)
    except json.JSONDecodeError:
        return float(word) if _DECIMAL.fullmatch(word) else _PYTHON_WORDS.get(word, word)
    except (ValueError, RecursionError):
        pass  # it is JSON, and past a limit that the reader names
    value = read_json_text(word, document := Document(f"the override {flag}"))
    document.problems.raise_if_any()
    return value
