"""Arguments from a YAML, JSON or TOML file."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from ..errors import PlanError, Problems, did_you_mean
from ..writing import write_whole
from . import mindspeed
from .arguments import SECTION_NAMES, Arguments, OptimizationArguments
from .overrides import apply_overrides

FILE_VERSION = 1


def load_arguments(path: str | os.PathLike[str] | None, overrides: Iterable[object] = ()) -> Arguments:
    """Returns the model, parallel and optimization arguments of a file, and builds nothing.

    `overrides`, such as `["--parallel.fsdp_size", "2"]`, win over the file. With no path they stand alone.
    """
    sections = _read(Path(path).expanduser()) if path is not None else {}
    apply_overrides(sections, overrides)
    problems = Problems()
    if (version := sections.pop("version", FILE_VERSION)) != FILE_VERSION:
        problems.append(f"version={version!r}: this release reads version {FILE_VERSION}; upgrade it.")
    for name in sections:
        if name not in (*SECTION_NAMES, *mindspeed.TRAINER_SECTIONS):
            problems.append(f"there is no section {name!r}. {did_you_mean(str(name), SECTION_NAMES)}")
    _lift_optimization_fields(sections)
    with problems.collect():
        arguments = Arguments.parse(
            sections.get("model"),
            sections.get("parallel"),
            sections.get("optimization"),
            beside=[name for name in mindspeed.TRAINER_SECTIONS if name in sections],
        )
    problems.raise_if_any()
    return arguments


def save_arguments(path: Path, arguments: Arguments) -> None:
    """Writes the fields that were set. Never the Hub token."""
    check_savable(path)
    sections: dict[str, Any] = {"version": FILE_VERSION}
    for section in arguments:
        try:
            values = section.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        except ValueError as error:
            raise PlanError(f"the {section.section} arguments cannot be written: {error}.") from None
        sections |= {section.section: values} if values else {}
    is_json = path.suffix.lower() == ".json"
    write_whole(
        path,
        json.dumps(sections, indent=2)
        if is_json
        else yaml.dump(sections, Dumper=_YamlDumper, sort_keys=False),
    )


def check_savable(path: Path) -> None:
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise PlanError(f"{path} must end in .yaml, .yml or .json.")


def _lift_optimization_fields(sections: dict[str, Any]) -> None:
    """Older MindSpeed-LLM files keep these under `training`, where they must not pass unseen."""
    training, optimization = sections.get("training"), sections.get("optimization") or {}
    if isinstance(training, dict) and isinstance(optimization, dict):
        ours = {*OptimizationArguments.model_fields, *mindspeed.OPTIMIZATION.switches}
        sections["optimization"] = {k: v for k, v in training.items() if k in ours} | optimization


def _read(path: Path) -> dict[str, Any]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise PlanError(f"{path} must end in one of {', '.join(_PARSERS)}.")
    try:
        sections = parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may hold a token.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise PlanError(f"{path}{line}: {error.problem}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise PlanError(f"{path}: {error}") from None
    if not isinstance(sections, dict | None):
        raise PlanError(f"{path} must hold the sections {', '.join(SECTION_NAMES)}.")
    return sections or {}


def _without_duplicates(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice; keep one.")
        mapping[key] = value
    return mapping


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_duplicates((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


class _YamlDumper(yaml.SafeDumper):
    """Quotes text that the loader would read as a number."""


# YAML 1.1 reads 1e-5 as text, which would reach a model's config unconverted.
for _resolver in (_YamlLoader, _YamlDumper):
    _resolver.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]{1,3}$"),
        list("-+0123456789"),
    )

_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": lambda text: yaml.load(text, _YamlLoader),
    ".yml": lambda text: yaml.load(text, _YamlLoader),
    ".json": lambda text: json.loads(text, object_pairs_hook=_without_duplicates),
    ".toml": tomllib.loads,
}
