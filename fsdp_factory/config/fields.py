"""Field types that arguments and plans share, with the spellings that each accepts."""

import os
import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from fsdp_factory._base.errors import PlanError, show
from . import limits
from .patterns import ModulePattern

DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) *(?:([KMGT])(i?))?B", re.IGNORECASE)
_LEAST_BYTES = 1024
"""A smaller number without a unit was meant as gigabytes."""


def parse_bytes(size: object) -> int:
    text = str(size).strip()
    if text.isdecimal() and int(text) >= _LEAST_BYTES:
        return int(text)
    if isinstance(size, float) and _LEAST_BYTES <= size < float("inf"):
        return int(size)
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        power = " KMGT".index((prefix or " ").upper())
        if count := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return count
    raise PlanError(f"{show(size)} is not a size of memory. Give it with a unit, as in '64GiB' or '80GB'.")


def _not_a_switch(value: Any) -> Any:
    # A flag with no value arrives as True, which pydantic would read as 1.
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _in_seconds(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, timedelta) else _not_a_switch(value)


def _short_dtype_name(value: Any) -> Any:
    return DTYPE_NAMES.get(str(value).lower().removeprefix("torch."), _lower_case(value))


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def comma_separated(value: Any) -> list[Any]:
    """A list, one value, or text with commas."""
    found: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        found += filter(None, map(str.strip, item.split(","))) if isinstance(item, str) else [item]
    return found


def _peft_settings(value: Any) -> Any:
    if isinstance(value, dict):  # it may hold a config for each of several adapters
        return {name: own.to_dict() if hasattr(own, "peft_type") else own for name, own in value.items()}
    return value.to_dict() if hasattr(value, "peft_type") else _path_as_text(value)


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _upper_case(value: Any) -> Any:
    return value.upper() if isinstance(value, str) else value


def _switch_as_section(value: Any) -> Any:
    return (
        {"true": {}, "false": None}.get(str(value).lower(), value) if isinstance(value, bool | str) else value
    )


def _fit_for_a_header(token: SecretStr) -> SecretStr:
    # An HTTP client quotes the header that it refuses, such as one with the line end of a token's file.
    if not re.fullmatch("[!-~]*", text := token.get_secret_value().strip()):
        raise ValueError("Input should be one word of ASCII characters")
    return SecretStr(text)


def _well_formed(pattern: str) -> str:
    return ModulePattern(pattern).text


NOT_A_SWITCH = BeforeValidator(_not_a_switch)
ANY_CASE = BeforeValidator(_lower_case)
OR_A_SWITCH = BeforeValidator(_switch_as_section)
Bytes = Annotated[int | str, BeforeValidator(parse_bytes)]
OptimizerName = Annotated[Literal["adamw", "adamw_8bit", "adafactor", "muon"], ANY_CASE]
Size = Annotated[int, Field(ge=1, lt=2**64), NOT_A_SWITCH]
Count = Annotated[int, Field(ge=0, lt=2**64), NOT_A_SWITCH]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), NOT_A_SWITCH]
Seconds = Annotated[float, Field(ge=1, le=10**7), BeforeValidator(_in_seconds)]
DTypeName = Annotated[Literal["bf16", "fp16", "fp32"], BeforeValidator(_short_dtype_name)]
Token = Annotated[SecretStr, AfterValidator(_fit_for_a_header)]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
Pattern = Annotated[str, AfterValidator(_well_formed)]
Patterns = Annotated[list[Pattern], Field(max_length=limits.PATTERNS), BeforeValidator(_one_or_many)]
PeftSettings = Annotated[dict[str, Any] | str, BeforeValidator(_peft_settings)]
FrozenFormat = Annotated[Literal["nf4", "int8"], ANY_CASE]
Dispatcher = Annotated[Literal["eager", "fused", "mc2"], ANY_CASE]
RecomputePolicy = Annotated[Literal["full", "selective"], ANY_CASE]
ContextType = Annotated[Literal["ulysses", "ring", "kvallgather"], ANY_CASE]
PipelineSchedule = Annotated[Literal["1f1b", "interleaved"], ANY_CASE]
QuantFormat = Annotated[Literal["E4M3", "E5M2", "HIF8"], BeforeValidator(_upper_case)]
GatherMode = Annotated[Literal["on-demand", "all"], ANY_CASE]
Names = Annotated[list[str], Field(min_length=1), BeforeValidator(_one_or_many)]
ShardPlacement = Annotated[Literal["shard_by_dim_0", "shard_by_dim_1"], ANY_CASE]


def _recipe_name(name: str) -> str:
    if name.lower() == DELAYED_RECIPE:
        raise ValueError(
            "There is no delayed scaling. hif8_pertensor is the same recipe with each tensor's current scale"
        )
    return name.lower()


def _attention_name(name: str) -> str:
    return name if "/" in name else name.lower()  # a kernel on the Hub has its own spelling


DELAYED_RECIPE = "delayed_hif8_pertensor"
"""MindSpeed's name for scaling by a history of maxima. Stored plans that have it mean `hif8_pertensor`."""
RecipeName = Annotated[str, AfterValidator(_recipe_name)]
StoredRecipeName = Annotated[
    str, AfterValidator(lambda n: n.lower().replace(DELAYED_RECIPE, "hif8_pertensor"))
]
AttentionName = Annotated[str, AfterValidator(_attention_name)]
