"""Pins what users can rely on. After a deliberate change, run `python -m tests.test_public_api`."""

import argparse
import ast
import dataclasses
import inspect
import textwrap
from pathlib import Path
from unittest import mock

from pydantic import BaseModel
from transformers import Trainer

import fsdp_factory
from fsdp_factory import integrations
from fsdp_factory.models.hf_files.save import Saver
from fsdp_factory.toolkit import cli

LISTING = Path(__file__).with_name("public_api.txt")
HEADER = "# Written by `python -m tests.test_public_api`. A line that changes or goes may break users' code."
SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__bool__")


def test_the_public_api_is_the_listed_one():
    assert _listing() == LISTING.read_text(), "if that is meant, run `python -m tests.test_public_api`"


def _listing():
    entries = [
        _entry(f"{module.__name__}.{name}", getattr(module, name))
        for module in (fsdp_factory, integrations)
        for name in sorted(module.__all__)
    ]
    entries += [_entry("model.save_pretrained", Saver.save_pretrained), *_commands()]
    return "\n\n".join([HEADER, *entries]) + "\n"


def _entry(name, value):
    if not inspect.isclass(value):
        return name + _signature(value)
    bases = [base.__name__ for base in value.__bases__ if base is not object and not _is_internal(base)]
    return _indented(f"class {name}" + f"({', '.join(bases)})" * bool(bases), _members(value))


def _members(cls):
    fields = _fields(cls)
    own = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        own |= dict.fromkeys(
            [*inspect.get_annotations(base), *_set_by_constructor(base)], dataclasses.MISSING
        )
        own |= vars(base)
    # What only overrides pydantic's or the Trainer's is theirs, as is a constructor that takes the fields.
    upstream = Trainer if issubclass(cls, integrations.ParallelTrainerMixin) else BaseModel
    theirs = set(dir(upstream)) - {"__init__"} if upstream is Trainer or issubclass(cls, upstream) else set()
    left_out = {*fields, *theirs, *(["__init__"] if fields else [])}
    members = fields | {name: _member(name, own[name]) for name in sorted(own.keys() - left_out)}
    return [text for name, text in members.items() if not name.startswith("_") or name in SPECIAL_METHODS]


def _fields(cls):
    if issubclass(cls, BaseModel):
        defaults = {
            name: dataclasses.MISSING if field.is_required() else field.get_default(call_default_factory=True)
            for name, field in cls.model_fields.items()
        }
    elif dataclasses.is_dataclass(cls):
        defaults = {
            field.name: field.default_factory() if callable(field.default_factory) else field.default
            for field in dataclasses.fields(cls)
        }
    else:
        defaults = {}
    return {name: _attribute(name, default) for name, default in defaults.items()}


def _set_by_constructor(cls):
    if "__init__" not in vars(cls) or dataclasses.is_dataclass(cls):
        return []
    return [
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls.__init__))))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    ]


def _member(name, value):
    if isinstance(value, property):
        return f"property {name}"
    if isinstance(value, staticmethod | classmethod):
        return f"{type(value).__name__} {name}{_signature(value.__func__)}"
    return name + _signature(value) if inspect.isfunction(value) else _attribute(name, value)


def _attribute(name, value):
    if value is dataclasses.MISSING:
        return name
    return f"{name} = {f'{type(value).__name__}()' if _is_ours(type(value)) else repr(value)}"


def _signature(function):
    """Without annotations, which print differently from one version of Python or torch to the next."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([own.replace(annotation=own.empty) for own in parameters]))


def _commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        cli.main([])
    (commands,) = parse_args.call_args.args[0]._subparsers._group_actions
    for name, parser in sorted(commands.choices.items()):
        flags = [_flag(action) for action in parser._actions if action.dest != "help"]
        takes_overrides = parser.get_default("overrides") is not None
        yield _indented(f"fsdp-factory {name}", flags + ["[--SECTION.FIELD VALUE]"] * takes_overrides)


def _flag(action):
    text = ", ".join(action.option_strings) or action.dest.upper()
    if action.option_strings and action.nargs != 0:
        text += " VALUE" if action.default is None else f" VALUE = {action.default}"
    return text if action.required else f"[{text}]"


def _indented(title, lines):
    return "\n    ".join([title, *lines])


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "fsdp_factory"


def _is_internal(cls):
    return _is_ours(cls) and cls.__name__ not in (*fsdp_factory.__all__, *integrations.__all__)


if __name__ == "__main__":
    LISTING.write_text(_listing())
