"""A JSON schema of the config file, for editors. It allows the usual spellings of each value."""

from typing import Any

from . import mindspeed
from .arguments import SECTIONS, AutoArguments, OptimizationArguments, Section
from .data import Columns, DatasetDescription, Tags
from .fields import DTYPE_NAMES
from .files import FILE_VERSION
from .run import RUN_SECTIONS
from .strict import StrictModel

Schema = dict[str, Any]

_DEFAULT: Schema = {"enum": [None, "None", "null"]}
_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0")
# An editor reads YAML 1.2, where `yes` is text; a YAML 1.1 tool reads 1e3 as text.
_SPELLINGS: dict[str, Schema] = {
    "integer": {"type": "string", "pattern": "^[0-9][0-9_]*([eE][0-9]+)?$"},
    "number": {"type": "string", "pattern": "^[0-9][0-9_.]*([eE][-+]?[0-9]+)?$"},
}


def file_schema() -> Schema:
    sections: Schema = {"inference": {"description": "MindSpeed-LLM's; passed over."}}
    for section in (*SECTIONS, *RUN_SECTIONS):
        own = _object(section)
        sections.setdefault(section.section, own)["properties"] |= own["properties"]
    moved = sections[OptimizationArguments.section]["properties"]
    sections["training"]["properties"] = moved | sections["training"]["properties"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "fsdp-factory config",
        "type": ["object", "null"],
        "properties": {
            "$schema": {"type": "string"},
            "version": {"description": "The file's format.", "enum": [FILE_VERSION, str(FILE_VERSION)]},
            **sections,
        },
        "additionalProperties": False,
        "$defs": {cls.__name__: _object(cls) for cls in (AutoArguments, DatasetDescription, Columns, Tags)},
    }


def _object(cls: type[StrictModel]) -> Schema:
    """No field is required, since an override may give it."""
    own = cls.model_json_schema()
    fields = {name: _field(field) for name, field in own["properties"].items()}
    return {
        "description": own["description"],
        "type": ["object", "null"],
        "properties": (_foreign(cls.foreign) if issubclass(cls, Section) else {}) | fields,
        "additionalProperties": False,
    }


def _field(field: Schema) -> Schema:
    notes = {key: field[key] for key in ("description", "default") if key in field}
    kinds = field.get("anyOf") or [{k: v for k, v in field.items() if k not in (*notes, "title")}]
    spelt = [form for kind in kinds if kind.get("type") != "null" for form in (kind, *_other_spellings(kind))]
    return notes | {"anyOf": [*spelt, _DEFAULT]}


def _other_spellings(kind: Schema) -> list[Schema]:
    choices = kind.get("enum", ())
    if "bf16" in choices:
        return [{"enum": [prefix + name for prefix in ("", "torch.") for name in DTYPE_NAMES]}]
    if capitals := [choice.lower() for choice in choices if choice.isupper()]:
        return [{"enum": capitals}]
    if (name := kind.get("type")) == "boolean":
        return [{"enum": [0, 1, *_in_any_case(_SWITCH_WORDS)]}]
    if kind.get("$ref", "").endswith(AutoArguments.__name__):
        return [{"type": "boolean"}]
    if name == "array":  # one item stands for a list of it
        return [{"type": "string"}, *filter(None, [kind["items"]])]
    return [_SPELLINGS[name]] if name in _SPELLINGS else []


def _foreign(foreign: mindspeed.ForeignFields) -> Schema:
    fields: Schema = {name: {"description": "MindSpeed-LLM's; passed over."} for name in foreign.passed_over}
    fields |= {
        name: {"description": "MindSpeed-LLM's; warns if its kernel is missing."} for name in foreign.kernels
    }
    for name, off in foreign.switches.items():
        fields[name] = {
            "description": f"MindSpeed-LLM's; only {off[0]} is supported.",
            "enum": [
                *[False, 0] * ("false" in off),
                *[True, 1] * ("true" in off),
                *_in_any_case(off),
                *_DEFAULT["enum"],
            ],
        }
    return fields


def _in_any_case(words: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(form for word in words for form in (word, word.title(), word.upper())))
