"""YAML. PyYAML parses it; the values are built here, within limits and without the traps of YAML 1.1."""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from fsdp_factory._base.errors import PlanError, shorten
from .. import limits
from ..places import Keys, Problem
from .document import Document, line_at

_TAG = "tag:yaml.org,2002:"
_TEXT = ("str", "timestamp", "value", "merge")  # no argument is a date
_CONVERTED = ("null", "bool", "int", "float")
_TWO_READINGS = (
    "a number with a leading zero or a colon is ambiguous in YAML, where 010 is 8 or 10 and 1:30 is 90 or "
    "text. Write a plain decimal number, or put text in quotes."
)
_HINTS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^[^#'\"\n]*(\{\*\}|[ ,\[]\*[.\],])": "put a pattern with * in quotes",
    r"^ *\w+:[^\s:]": "put a space after the colon",
}
_AMBIGUOUS = re.compile(r"[-+]?(?!0+[0-7]$)0[0-9_]+$|.*:")


class _ScalarResolver(yaml.resolver.Resolver):
    """Also reads 1e-5, -.5 and None, which would otherwise reach a model's config as text."""


_ScalarResolver.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(r"[-+]?(?:[0-9]++(?:\.[0-9]*)?[eE][-+]?[0-9]{1,3}|\.[0-9]+(?:[eE][-+]?[0-9]{1,3})?)$"),
    list("-+.0123456789"),
)
_ScalarResolver.add_implicit_resolver(f"{_TAG}null", re.compile("None$"), ["N"])
_ScalarResolver.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?0[0-9]+$"), list("-+0"))


class _Dumper(yaml.SafeDumper):
    """Quotes the text that would be read as something else."""

    yaml_implicit_resolvers = _ScalarResolver.yaml_implicit_resolvers


def as_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def read_yaml_text(text: str, document: Document) -> Any:
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        document.stop(line_at(text, control.start()), f"YAML allows no character {control[0]!r}")
    try:
        root = _Composer(text, document).only_root()
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a token.
        line, began = (mark.line + 1 if mark else None for mark in (error.problem_mark, error.context_mark))
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and meets its own limit first
            document.stop(line, limits.TOO_DEEP)
        reason = re.sub(r"(alias|anchor|handle) '.*", r"\1", str(error.problem))
        context = re.sub(r" '.*'", "", error.context or "")
        origin = f" ({context} on line {began})" * bool(context and began and began != line)
        document.stop_at_syntax(text, line or 1, shorten(reason) + origin, _HINTS)
    except PlanError:
        raise
    except (ValueError, OverflowError):  # from the parser in Python; libyaml gives a line
        document.stop(None, "it holds an escape that is no character")
    return None if root is None else _Builder(document).value(root, (), ())


class _Composer(yaml.composer.Composer, _ScalarResolver):
    """Composes in Python, where depth can be limited, the events of the fastest parser that there is."""

    def __init__(self, text: str, document: Document) -> None:
        yaml.composer.Composer.__init__(self)
        _ScalarResolver.__init__(self)
        parser: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event = parser.get_event
        self._document, self._budget, self._depth = document, _Budget(document), 0

    def only_root(self) -> Node | None:
        root = None
        while self.check_node():
            if (node := self.get_node()) and node.tag != f"{_TAG}null":
                if root is not None:
                    self._document.stop(_line(node), "a second document begins here; remove the ---")
                root = node
        return root

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        line = self.peek_event().start_mark.line + 1
        self._document.check_depth(self._depth, line)
        self._budget.spend(line)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Budget:
    def __init__(self, document: Document) -> None:
        self._document, self._values, self._characters = document, 0, 0

    def spend(self, line: int, characters: int = 0) -> None:
        self._values += 1
        self._characters += characters
        if self._values > limits.CONFIG_VALUES or self._characters > limits.CONFIG_BYTES:
            self._document.stop(
                line,
                "with any aliases written out, the file passes the limit of "
                f"{limits.CONFIG_VALUES:,} keys and values or {limits.CONFIG_BYTES:,} characters",
            )


class _Builder:
    """Each alias gets a copy of its own, so that an override changes one place."""

    def __init__(self, document: Document) -> None:
        self._document, self._budget = document, _Budget(document)
        self._constructor = yaml.constructor.SafeConstructor()

    def value(self, node: Node, keys: Keys, around: tuple[Node, ...]) -> Any:
        around = self._enter(node, around)
        if isinstance(node, ScalarNode):
            if _is_ambiguous(node):
                self._document.doubts.append(Problem(_TWO_READINGS, *keys))
            return self._scalar(node)
        if isinstance(node, SequenceNode):
            return [self._item(index, item, item, keys, around) for index, item in enumerate(node.value)]
        return {key: self._item(key, *pair, keys, around) for key, pair in self._pairs(node, around).items()}

    def _item(self, key: Any, start: Node, node: Node, keys: Keys, around: tuple[Node, ...]) -> Any:
        self._document.note(keys := (*keys, str(key)), _line(start))
        return self.value(node, keys, around)

    def _pairs(self, node: Node, around: tuple[Node, ...]) -> dict[Any, tuple[Node, Node]]:
        """By key. A mapping's own keys win over those that `<<` merges in."""
        own: dict[Any, tuple[Node, Node]] = {}
        merged: dict[Any, tuple[Node, Node]] = {}
        lines: dict[Any, int] = {}
        for key_node, value in node.value:
            if not isinstance(key_node, ScalarNode):
                self._document.stop(_line(key_node), "a key must be a name. Put text with braces in quotes")
            self._enter(key_node, ())
            key = self._scalar(key_node)
            if first_line := lines.get(key) or lines.get(str(key)):
                self._document.note_duplicate(str(key), _line(key_node), first_line)
            lines[key] = lines[str(key)] = first_line or _line(key_node)
            if key_node.tag == f"{_TAG}merge":
                merged |= self._merged(value, around)
            else:
                own[key] = (key_node, value)
        return merged | own

    def _merged(self, node: Node, around: tuple[Node, ...]) -> Iterator[tuple[Any, tuple[Node, Node]]]:
        for source in reversed(node.value if isinstance(node, SequenceNode) else [node]):
            if not isinstance(source, MappingNode):
                self._document.stop(_line(source), "<< takes a mapping or a list of mappings")
            yield from self._pairs(source, self._enter(source, around)).items()

    def _enter(self, node: Node, around: tuple[Node, ...]) -> tuple[Node, ...]:
        line, is_scalar = _line(node), isinstance(node, ScalarNode)
        if node in around:
            self._document.stop(line, "this value holds an alias of itself")
        if node.tag.removeprefix(_TAG) not in ((*_TEXT, *_CONVERTED) if is_scalar else ("map", "seq")):
            self._document.stop(line, "tags (!name) are not read. Write a plain value, or put text in quotes")
        self._document.check_depth(len(around), line)
        self._budget.spend(line, len(node.value) if is_scalar else 0)
        return (*around, node)

    def _scalar(self, node: ScalarNode) -> Any:
        if node.tag.removeprefix(_TAG) in _TEXT or _is_ambiguous(node):
            return node.value
        try:
            value = self._constructor.construct_object(node)
            str(value)  # Python refuses to print thousands of digits
        except (ValueError, LookupError, OverflowError):
            self._document.stop(_line(node), f"this is no {node.tag.removeprefix(_TAG)}, or is far too long")
        return value


def _is_ambiguous(node: ScalarNode) -> bool:
    return node.tag in (f"{_TAG}int", f"{_TAG}float") and bool(_AMBIGUOUS.match(node.value))


def _line(node: Node) -> int:
    return node.start_mark.line + 1
