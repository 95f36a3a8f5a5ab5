"""HTML that loads nothing. It is built as a tree, so that names can only ever be text."""

from collections.abc import Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

Table = list[Sequence[str]]
"""The first row is the heading."""

# Notebooks would typeset what stands between two dollar signs.
_ROOT = "fsdp-factory tex2jax_ignore mathjax_ignore"


def tag(name: str, /, *content: Element | str, kind: str | None = None, **attributes: str) -> Element:
    element = Element(name, attributes | ({"class": kind} if kind else {}))
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend(part for part in content if isinstance(part, Element))
    return element


def table(
    rows: Table, kind: str | None = None, heading: str = "", pictures: Sequence[Element] = ()
) -> Element:
    """`pictures` make a last column, under `heading`."""
    lines = [tag("tr", *(tag("td" if i else "th", cell) for cell in row)) for i, row in enumerate(rows)]
    if pictures:
        lines[0].append(tag("th", heading, kind="wide"))
        for line, picture in zip(lines[1:], pictures, strict=True):
            line.append(tag("td", picture))
    return tag("div", tag("table", *lines, kind=kind), kind="scroll")


def bar(*parts: tuple[str, float, str], limit: float | None = None) -> Element:
    """Each part has a class, a share of the width and a tooltip."""
    spans = [tag("span", kind=kind, style=f"width: {share:.3%}", title=tip) for kind, share, tip in parts]
    if limit is not None:
        spans.append(tag("span", kind="limit", style=f"left: {limit:.3%}"))
    return tag("div", *spans, kind="bar")


def fragment(*content: Element) -> str:
    """For a notebook."""
    return _serialized(_styled(content))


def document(title: str, *content: Element) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
    )
    body = tag("body", _styled(content), style="max-width: 72rem; margin: 0 auto; padding: 1.5rem")
    root = tag("html", head, body, lang="en", style="color-scheme: light dark")
    return f"<!doctype html>\n{_serialized(root)}\n"


def _styled(content: Sequence[Element]) -> Element:
    return tag(
        "div", tag("style", files(__package__).joinpath("markup.css").read_text()), *content, kind=_ROOT
    )


def _serialized(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
