"""The base of all arguments and plans: pydantic's checks as one `PlanError`, and a notebook's table."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree.ElementTree import Element

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from fsdp_factory._base.errors import PlanError, did_you_mean, shorten, show
from fsdp_factory._base.markup import fragment, table, tag
from .places import Problem


class _Row(NamedTuple):
    field: str
    value: str
    meaning: str
    is_default: bool


def page(*sections: BaseModel) -> str:
    return fragment(*(element for section in sections for element in _section(section)))


def _section(section: BaseModel) -> Iterator[Element]:
    rows = list(_rows(section))
    yield tag("h2", type(section).__name__)
    if given := [row for row in rows if not row.is_default]:
        yield _table(given)
    if left := [row for row in rows if row.is_default]:
        yield tag("details", tag("summary", f"At their defaults: {len(left)}"), _table(left))


def _table(rows: list[_Row]) -> Element:
    meaning = "meaning" * any(row.meaning for row in rows)
    return table([("field", "value", meaning), *(row[:3] for row in rows)], "prose")


def _rows(section: BaseModel, prefix: str = "") -> Iterator[_Row]:
    for name, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, name), BaseModel):
            yield from _rows(value, f"{prefix}{name}.")
        else:
            meaning = (field.description or "").replace("`", "")
            yield _Row(
                prefix + name, repr(value), meaning, value == field.get_default(call_default_factory=True)
            )


class StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        protected_namespaces=(),
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    def _repr_html_(self) -> str:
        return page(self)

    if not TYPE_CHECKING:  # type checkers keep pydantic's own signatures

        def __init__(self, /, **values: Any) -> None:
            with _as_plan_error(type(self)):
                super().__init__(**values)

        def __setattr__(self, name: str, value: Any) -> None:
            with _as_plan_error(type(self)):
                super().__setattr__(name, value)

        @classmethod
        def model_validate(cls, *args: Any, **kwargs: Any) -> Any:
            with _as_plan_error(cls):
                return super().model_validate(*args, **kwargs)

        @classmethod
        def model_validate_json(cls, *args: Any, **kwargs: Any) -> Any:
            with _as_plan_error(cls):
                return super().model_validate_json(*args, **kwargs)


@contextmanager
def _as_plan_error(cls: type[BaseModel]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise PlanError(
            *(Problem(text, *fault["loc"]) for fault in error.errors() for text in _describe(cls, fault))
        ) from None


def _describe(cls: type[BaseModel], details: ErrorDetails) -> list[str]:
    field = shorten(".".join(part for part in details["loc"] if isinstance(part, str)))
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, PlanError):
        return [f"{field}: {problem}" if field else problem for problem in cause.problems]
    if details["type"] in ("extra_forbidden", "no_such_attribute"):
        return [f"{cls.__name__} has no field {field!r}. {did_you_mean(field, cls.model_fields)}"]
    if details["type"] == "missing":
        return [f"{cls.__name__} needs {field}."]
    reason = str(cause) if cause else details["msg"]
    if not field:
        return [f"{cls.__name__}: {reason}."]
    value = "<hidden>" if field.endswith("token") else show(details["input"])
    return [f"{field}={value}: {reason}."]
