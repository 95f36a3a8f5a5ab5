"""A plan as one page that loads nothing. It is built as a tree, so that names can only ever be text."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from ..config.sizes import Grid
from . import wording
from .costs import Memory
from .details import Details
from .estimates import Estimate, Findings

_ROWS, _MOST_RANKS_DRAWN = 25, 64
_GOLDEN_ANGLE = 137.5
"""Hues this far apart tell neighbours apart, however many there are."""


def page(findings: Findings, details: Details) -> str:
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"Plan for {findings.model}"),
    )
    body = _tag("body", _content(findings, details))
    root = _tag(
        "html", head, body, lang="en", style="color-scheme: light dark; background: light-dark(#fff, #14181d)"
    )
    return f"<!doctype html>\n{_serialized(root)}\n"


def fragment(findings: Findings, details: Details) -> str:
    """For a notebook."""
    return _serialized(_content(findings, details))


def _content(findings: Findings, details: Details) -> Element:
    first, shown = findings.layouts[0], findings.layouts[:_ROWS]
    name = wording.label(first.choice)
    return _tag(
        "div",
        _tag("style", files(__package__).joinpath("page.css").read_text()),
        _tag("h1", findings.model),
        *(_tag("p", line, kind="faint") for line in wording.setting(findings)),
        _tag("p", findings.reason, kind="reason" if first.fits else "reason none"),
        _tag("h2", f"Layouts: {len(shown)} of {len(findings.layouts):,}"),
        _legend(findings.memory),
        _table(wording.layout_table(shown), bars=list(_bars(shown, findings.memory))),
        _tag("h2", f"Mesh of {name}"),
        *_meshes(first, findings),
        _tag("h2", "Memory and traffic"),
        _tag("div", _table(wording.memory_table(first)), _table(wording.traffic_table(first)), kind="pair"),
        _tag("h2", "Modules"),
        _table(wording.match_table(details)),
        _tag("h2", "Parameters"),
        _table(wording.placement_table(details)),
        *([_tag("h2", "Notes")] if findings.notes else []),
        *(_tag("p", note) for note in findings.notes),
        kind="plan",
    )


def _legend(memory: int) -> Element:
    kinds = (_tag("span", _tag("i", kind=kind), _tag("span", kind)) for kind in Memory._fields)
    return _tag(
        "div", *kinds, _tag("span", f"The line is at {wording.size(memory)}.", kind="faint"), kind="legend"
    )


def _bars(layouts: Sequence[Estimate], memory: int) -> Iterator[Element]:
    longest = max(memory, *(layout.peak_bytes for layout in layouts))
    for layout in layouts:
        parts = (
            _tag(
                "span", kind=kind, style=f"width: {size / longest:.3%}", title=f"{kind}: {wording.size(size)}"
            )
            for kind, size in layout.at_peak._asdict().items()
        )
        yield _tag(
            "div", *parts, _tag("span", kind="limit", style=f"left: {memory / longest:.3%}"), kind="bar"
        )


def _meshes(layout: Estimate, findings: Findings) -> Iterator[Element]:
    choice, world = layout.choice, findings.world_size
    views = [
        ("Weights", ("replica", "fsdp", "tp"), choice.fsdp_size, choice.tp_size),
        ("Experts", ("ep_replica", "ep_fsdp", "ep"), choice.ep_fsdp_size, choice.ep_size),
        ("Batches", ("dp", "cp", "tp"), choice.cp_size, choice.tp_size),
    ]
    for title, axes, middle, inner in views:
        if middle:
            grid = Grid(world // (middle * inner), middle, inner)
            sizes = (grid.replicas, middle, inner)
            yield _tag("h3", f"{title}: " + " x ".join(f"{a} {n}" for a, n in zip(axes, sizes, strict=True)))
            yield _nodes(grid, axes, findings.hardware.devices_per_node)
    drawn = f" The first {_MOST_RANKS_DRAWN} ranks are drawn." if world > _MOST_RANKS_DRAWN else ""
    yield _tag(
        "p",
        "A frame is a node. Each rank has its place on the three axes under it, and those of one colour "
        f"share a copy of the weights, or a batch.{drawn}",
        kind="faint",
    )


def _nodes(grid: Grid, axes: Sequence[str], per_node: int) -> Element:
    def cell(rank: int) -> Element:
        place = grid.coordinates(rank)
        return _tag(
            "div",
            _tag("b", str(rank)),
            _tag("span", "·".join(map(str, place))),
            kind="rank",
            style=f"--hue: {(210 + place[0] * _GOLDEN_ANGLE) % 360:.0f}",
            title=", ".join(f"{axis} {index}" for axis, index in zip(axes, place, strict=True)),
        )

    ranks = range(min(grid.world, _MOST_RANKS_DRAWN))
    nodes = (_tag("div", *map(cell, ranks[first:][:per_node]), kind="node") for first in ranks[::per_node])
    return _tag("div", *nodes, kind="nodes")


def _table(table: wording.Table, bars: Sequence[Element] = ()) -> Element:
    rows = [_tag("tr", *(_tag("td" if i else "th", cell) for cell in row)) for i, row in enumerate(table)]
    if bars:
        rows[0].append(_tag("th", "memory at the peak", kind="wide"))
        for row, bar in zip(rows[1:], bars, strict=True):
            row.append(_tag("td", bar))
    return _tag("div", _tag("table", *rows), kind="scroll")


def _tag(tag: str, /, *content: Element | str, kind: str | None = None, **attributes: str) -> Element:
    element = Element(tag, attributes | ({"class": kind} if kind else {}))
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend(part for part in content if isinstance(part, Element))
    return element


def _serialized(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
