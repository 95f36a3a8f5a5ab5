"""Bytes, in words and as bars."""

from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

from ..markup import bar, tag


def size(count: float) -> str:
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:,.1f} {'KMGT'[power - 1]}iB" if power else f"{count:.0f} B"


def legend(kinds: Iterable[str], remark: str) -> Element:
    keys = (tag("span", tag("i", kind=kind), tag("span", kind)) for kind in kinds)
    return tag("div", *keys, tag("span", remark, kind="faint"), kind="legend")


def bars(rows: Sequence[Mapping[str, int]], limit: int | None = None) -> list[Element]:
    """All to one scale."""
    longest = max(limit or 1, *(sum(row.values()) for row in rows))
    return [
        bar(
            *((kind, count / longest, f"{kind}: {size(count)}") for kind, count in row.items()),
            limit=limit and limit / longest,
        )
        for row in rows
    ]
