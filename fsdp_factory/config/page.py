"""Arguments and plans as tables."""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from pydantic import BaseModel

from fsdp_factory._base.markup import fragment, table, tag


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
