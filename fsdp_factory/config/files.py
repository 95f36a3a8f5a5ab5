"""Arguments from a YAML, JSON or TOML file."""

import datetime
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, Problems, did_you_mean, show
from fsdp_factory._base.writing import write_whole
from . import limits, mindspeed
from .arguments import SECTION_NAMES, SECTIONS, Arguments, OptimizationArguments, ParallelArguments, Section
from .formats import read_document
from .formats.document import Document
from .formats.yaml_file import as_yaml
from .overrides import FREE_FORM, apply_overrides
from .places import Keys, Problem, keys_of

FILE_VERSION = 1
T = TypeVar("T")

# Older MindSpeed-LLM files keep these under `training`, where they must not pass unseen.
MOVED: dict[Keys, Keys] = {
    ("training", name): ("optimization", name)
    for name in (
        *OptimizationArguments.model_fields,
        *mindspeed.OPTIMIZATION.switches,
        *mindspeed.OPTIMIZATION.kernels,
    )
}


def load_arguments(path: str | os.PathLike[str] | None, overrides: Iterable[object] = ()) -> Arguments:
    """Returns the model, parallel and optimization arguments of a file, and builds nothing.

    `overrides`, such as `["--parallel.fsdp_size", "2"]`, win over the file. With no path they stand alone.
    """

    def parse(sections: Mapping[str, Any]) -> Arguments:
        beside = [name for name in mindspeed.TRAINER_SECTIONS if name in sections]
        model, parallel, optimization = map(sections.get, SECTION_NAMES)
        return Arguments.parse(model, parallel, optimization, beside)

    return load_sections(path, overrides, parse)


def load_sections(
    path: str | os.PathLike[str] | None,
    overrides: Iterable[object],
    parse: Callable[[Mapping[str, Any]], T],
    further: tuple[str, ...] = (),
) -> T:
    """What `parse` refuses is pointed to its line. `further` names the trainer's sections that it reads."""
    names = (*SECTION_NAMES, *further)
    document = Document() if path is None else read_document(Path(os.path.expanduser(path)))  # noqa: PTH111
    if document.values is None:
        document.values = {}
    if not isinstance(sections := document.values, dict):
        document.stop(None, f"it must hold the sections {', '.join(names)}")
    _move_old_fields(document)
    with document.problems.collect():
        apply_overrides(document, overrides, MOVED)
    _check_key_counts(document, names)

    problems = Problems(_section_problems(sections, names))
    with problems.collect():
        arguments = parse(sections)
    doubts = {doubt.keys: doubt for doubt in _doubts(document, names)}
    others = (problem for problem in problems if keys_of(problem) not in doubts)
    document.problems.extend(map(document.places.point, (*doubts.values(), *others)))
    document.problems.raise_if_any()
    _warn_of_misplaced_layout(document)
    return arguments


def save_arguments(path: Path, arguments: Arguments) -> None:
    """Writes the fields that were set. Never the Hub token."""
    check_savable(path)
    sections: dict[str, Any] = {"version": FILE_VERSION}
    sections |= {section.section: values for section in arguments if (values := set_fields(section))}
    is_json = path.suffix.lower() == ".json"
    write_whole(path, json.dumps(sections, indent=2) if is_json else as_yaml(sections))


def set_fields(section: Section) -> dict[str, Any]:
    try:
        return section.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    except ValueError as error:
        raise PlanError(f"the {section.section} arguments cannot be written: {error}.") from None


def check_savable(path: Path) -> None:
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise PlanError(f"{path} must end in .yaml, .yml or .json.")


def _move_old_fields(document: Document) -> None:
    sections, lines = document.values, document.places.lines
    for (old, name), (new, _) in MOVED.items():
        if isinstance(sections.get(old), dict) and name in sections[old]:
            if sections.get(new) is None:
                sections[new] = {}
            if isinstance(sections[new], dict) and name not in sections[new]:
                sections[new][name] = sections[old][name]
                lines[new, name] = lines.get((old, name), lines[old,])
                document.doubts += [Problem(d, new, name) for d in document.doubts if d.keys == (old, name)]


def _check_key_counts(document: Document, names: tuple[str, ...]) -> None:
    """Each unknown key costs a search for the nearest name."""
    for section in (document.values, *map(document.values.get, names)):
        if isinstance(section, dict) and len(section) > limits.SECTION_KEYS:
            document.stop(None, f"a section has more than the limit of {limits.SECTION_KEYS:,} keys")


def _section_problems(sections: dict[Any, Any], names: tuple[str, ...]) -> Iterator[Problem]:
    if (version := sections.get("version", FILE_VERSION)) not in (FILE_VERSION, str(FILE_VERSION)):
        refusal = f"version={show(version)}: this release reads version {FILE_VERSION}; upgrade it."
        yield Problem(refusal, "version")
    for name in sections:
        if name not in (*SECTION_NAMES, *mindspeed.TRAINER_SECTIONS, "version", "$schema"):
            home = next((section.section for section in SECTIONS if name in section.model_fields), None)
            hint = f"It is a field; put it under {home!r}." if home else did_you_mean(str(name), names)
            yield Problem(f"there is no section {show(name)}. {hint}", name)


def _warn_of_misplaced_layout(document: Document) -> None:
    """Not an error, since a trainer may have a field of the same name."""
    for section in mindspeed.TRAINER_SECTIONS:
        if isinstance(values := document.values.get(section), dict):
            for name in filter(ParallelArguments.model_fields.__contains__, values):
                text = f"{name} has no effect under {section!r}. Put it under 'parallel'."
                log.warning(document.places.point(Problem(text, section, name)))


def _doubts(document: Document, names: tuple[str, ...]) -> Iterator[Problem]:
    """About values that would pass the fields' own checks, and might not be what was meant."""
    for doubt in document.doubts:
        is_overridden = any(doubt.keys[:n] in document.places.flags for n in range(len(doubt.keys) + 1))
        if doubt.keys[0] in names and not is_overridden:
            yield doubt
    for section, field in FREE_FORM:
        if isinstance(values := document.values.get(section), dict):
            yield from _unusable(values.get(field), (section, field))


def _unusable(value: Any, keys: Keys) -> Iterator[Problem]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unusable(item, (*keys, str(key)))
    elif isinstance(value, float) and math.isnan(value):
        yield Problem(f"{show(keys[-1])} is NaN. Give a number.", *keys)
    elif isinstance(value, datetime.date | datetime.time):
        yield Problem(
            f"{show(keys[-1])} is a date or a time, which no config holds. Put it in quotes.", *keys
        )
