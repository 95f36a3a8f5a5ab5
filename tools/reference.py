"""Writes the tables of docs/arguments.md from the pydantic models: `python -m tools.reference`."""

import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from fsdp_factory import ModelArguments, OptimizationArguments, ParallelArguments, ParallelEngineConfig
from fsdp_factory.config.arguments import AutoArguments
from fsdp_factory.config.data import Columns, DataArguments, DatasetDescription, Tags
from fsdp_factory.config.fields import Pattern
from fsdp_factory.config.training import TokenizerArguments, TrainArguments

PAGE = Path(__file__).parents[1] / "docs/arguments.md"
ARGUMENTS = (ModelArguments, ParallelArguments, AutoArguments, OptimizationArguments)
RUN_FILES = (DataArguments, DatasetDescription, Columns, Tags, TrainArguments, TokenizerArguments)

_ARGUMENT_NAMES = {name for cls in ARGUMENTS for name in cls.model_fields}
_RENAMED = {
    "ParallelEngineConfig": {
        "fully_shard_parallel_size": "fsdp_size",
        "tensor_parallel_size": "tp_size",
        "expert_parallel_size": "ep_size",
        "expert_fully_shard_parallel_size": "ep_fsdp_size",
        "context_parallel_size": "cp_size",
        "pipeline_parallel_size": "pp_size",
        "context_parallel_type": "cp_type",
        "recompute_plan": "recompute_modules",
    },
    "FSDPPlanConfig": {"apply_modules": "fsdp_modules"},
    "TPPlanConfig": {"colwise_parallel": "tp_colwise", "rowwise_parallel": "tp_rowwise"},
    "EPPlanConfig": {
        "apply_modules": "ep_modules",
        "apply_efsdp_modules": "ep_fsdp_modules",
        "dispatcher": "ep_dispatcher",
        "shard_placement_fn": "efsdp_shard_placement_fn",
    },
    "CPPlanConfig": {"context_parallel_type": "cp_type", "is_pack": "pack"},
    "PPPlanConfig": {"schedule": "pp_schedule", "cuts": "pp_cuts"},
    "QuantizeConfig": {
        name: f"quant_{name}"
        for name in ("recipe_name", "format", "block_size", "apply_modules", "ignored_modules")
    },
}
"""By plan, the argument behind each field whose name differs from it."""


def up_to_date(page: str) -> str:
    """The page, with what stands between each pair of markers written anew."""
    parts = {"arguments": ARGUMENTS, "run files": RUN_FILES, "plans": _with_inner_plans(ParallelEngineConfig)}
    for part, classes in parts.items():
        start, end = f"<!-- {part}: written by python -m tools.reference -->", f"<!-- end of {part} -->"
        tables = "\n\n".join(map(_section, classes))
        page = f"{page[: page.index(start)]}{start}\n\n{tables}\n\n{page[page.index(end) :]}"
    return page


def _with_inner_plans(annotation: Any) -> list[type[BaseModel]]:
    if _is_model(annotation):
        inner = (field.annotation for field in annotation.model_fields.values())
        return [annotation, *(plan for own in inner for plan in _with_inner_plans(own))]
    return [plan for own in get_args(annotation) for plan in _with_inner_plans(own)]


def _section(cls: type[BaseModel]) -> str:
    rows = [
        f"| `{name}` | {_type(field.annotation)} | {_default(field)} | {_meaning(cls, name)} |"
        for name, field in cls.model_fields.items()
    ]
    heading = [f"### {cls.__name__}", "", *([" ".join(cls.__doc__.split()), ""] if cls.__doc__ else [])]
    return "\n".join([*heading, "| Field | Type | Default | Meaning |", "|---|---|---|---|", *rows])


def _type(annotation: Any) -> str:
    origin, inner = get_origin(annotation), get_args(annotation)
    if annotation == Pattern:
        return "pattern"
    if origin is Annotated:
        return _type(inner[0])
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in inner)
    if origin in (Union, UnionType):
        return " or ".join(_type(own) for own in inner if own is not NoneType)
    if origin in (list, tuple):
        return "patterns" if inner[0] == Pattern else f"list of {_type(inner[0])}"
    if origin is dict:
        return "dict" if inner[1] is Any else f"dict of {_type(inner[0])} to {_type(inner[1])}"
    if _is_model(annotation):
        return f"[{annotation.__name__}](#{annotation.__name__.lower()})"
    return "str" if annotation is SecretStr else annotation.__name__


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "its defaults" if isinstance(default, BaseModel) else f"`{default!r}`"


def _meaning(cls: type[BaseModel], name: str) -> str:
    field = cls.model_fields[name]
    argument = _RENAMED.get(cls.__name__, {}).get(name, name)
    source = f"From `{argument}`." if cls not in ARGUMENTS + RUN_FILES and argument in _ARGUMENT_NAMES else ""
    meaning = re.sub(r"\s+", " ", f"{source} {field.description or ''}").strip()
    if not (meaning or _is_model(field.annotation)):
        raise ValueError(f"{cls.__name__}.{name} needs a docstring, or its argument in _RENAMED.")
    return meaning


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


if __name__ == "__main__":
    PAGE.write_text(up_to_date(PAGE.read_text()))
