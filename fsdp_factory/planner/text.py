"""A plan in the terminal."""

import textwrap

from ..display.places import placement_table
from ..log import printable
from ..markup import Table
from . import wording
from .details import Details
from .estimates import Findings

_ROWS, _WIDTH = 10, 110
_FIGURES = {"peak", "step", "tokens/s", "at the peak", "at most", "sent per rank and step", "count"}


def describe(findings: Findings, details: Details) -> str:
    first, more = findings.layouts[0], len(findings.layouts) - _ROWS
    tables = (
        wording.memory_table(first),
        wording.traffic_table(first),
        wording.match_table(details),
        placement_table(details.placements),
    )
    sections = [
        "\n".join(map(printable, [findings.model, *wording.setting(findings)])),
        _aligned(wording.layout_table(findings.layouts[:_ROWS]))
        + (f"\nand {more:,} more, which the JSON lists" if more > 0 else ""),
        _wrapped(findings.reason),
        f"== {wording.label(first.choice)} ==",
        *(_aligned(table) for table in tables if len(table) > 1),
        "\n".join(_wrapped(f"Note: {note}") for note in findings.notes),
    ]
    return "\n\n".join(filter(None, sections))


def _aligned(table: Table) -> str:
    rows = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if heading in _FIGURES else cell.ljust(width)
            for cell, width, heading in zip(row, widths, rows[0], strict=True)
        ).rstrip()
        for row in rows
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(" ".join(text.split())), _WIDTH, break_on_hyphens=False)
