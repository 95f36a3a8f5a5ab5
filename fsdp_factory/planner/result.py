"""What `plan` returns, in the terminal and as a page."""

import json
import os
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.log import printable
from fsdp_factory._base.markup import Table, document, fragment, table, tag
from fsdp_factory.config.arguments import Arguments, ParallelArguments
from fsdp_factory.config.files import save_arguments
from fsdp_factory.config.sizes import Grid, Sizes
from fsdp_factory.engine.display import bars, legend, meshes, placement_pictures, placement_table, size
from . import wording
from .choice import Choice
from .costs import Memory
from .estimates import Details, Estimate, Findings
from .search import LEADERS

_WIDTH = 110
_FIGURES = {
    "batches",
    "peak",
    "step",
    "tokens/s",
    "at the peak",
    "at most",
    "sent per rank and step",
    "count",
}


def describe(findings: Findings, details: Details) -> str:
    first, shown = findings.layouts[0], wording.distinct(findings.layouts)[:LEADERS]
    more = len(findings.layouts) - len(shown)
    tables = (
        wording.memory_table(first),
        wording.stage_table(first),
        wording.traffic_table(first),
        wording.match_table(details),
        placement_table(details.placements),
    )
    sections = [
        "\n".join(map(printable, [findings.model, *wording.setting(findings)])),
        _aligned(wording.layout_table(shown))
        + (f"\nand {more:,} more, which the JSON lists" if more > 0 else ""),
        _wrapped(findings.reason),
        f"== {first.choice} ==",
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


_PAGE_ROWS = 25


def content(findings: Findings, details: Details) -> Iterator[Element]:
    first, shown = findings.layouts[0], wording.distinct(findings.layouts)[:_PAGE_ROWS]
    peaks = bars([layout.at_peak._asdict() for layout in shown], findings.memory)
    yield tag("h1", findings.model)
    yield from (tag("p", line, kind="faint") for line in wording.setting(findings))
    yield tag("p", findings.reason, kind="reason" if first.fits else "reason none")
    yield tag("h2", f"Layouts: {len(shown)} of {len(findings.layouts):,}")
    yield legend(Memory._fields, f"The line is at {size(findings.memory)}.")
    yield table(wording.layout_table(shown), heading="memory at the peak", pictures=peaks)
    yield tag("h2", f"Mesh of {first.choice}")
    yield from meshes(_sizes(first.choice, findings.world_size), findings.hardware.devices_per_node)
    yield tag("h2", "Memory and traffic")
    yield tag("div", table(wording.memory_table(first)), table(wording.traffic_table(first)), kind="pair")
    if first.stage_peaks:
        yield table(wording.stage_table(first))
    yield tag("h2", "Modules")
    yield table(wording.match_table(details))
    yield tag("h2", "Parameters")
    yield placement_pictures(details.placements)
    if findings.notes:
        yield tag("h2", "Notes")
        yield from (tag("p", note) for note in findings.notes)


def _sizes(choice: Choice, world: int) -> Sizes:
    world //= choice.pp_size

    def grid(shards: int | None, degree: int) -> Grid:
        shards = shards or world // degree
        return Grid(world // (shards * degree), shards, degree)

    experts = grid(choice.ep_fsdp_size, choice.ep_size) if choice.ep_fsdp_size else None
    return Sizes(grid(choice.fsdp_size, choice.tp_size), experts, choice.cp_size, choice.pp_size)


JSON_VERSION = 1


@dataclass(frozen=True)
class Plan(Findings):
    """Print it for tables. A notebook shows it as a page."""

    _arguments: Arguments = field(repr=False)
    _details: Callable[[Estimate], Details] = field(repr=False)

    @property
    def best(self) -> ParallelArguments:
        """The first layout, for `ModelFactory.create`. Raises `PlanError` if it does not fit."""
        if not self.layouts[0].fits:
            raise PlanError(self.reason)
        return self.layouts[0].parallel

    def details(self, layout: Estimate | None = None) -> Details:
        """Which pattern hits which module, and each parameter's placement. Default: the first layout's."""
        return self._details(layout or self.layouts[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the arguments, with the best layout, for `ModelFactory.from_file`."""
        save_arguments(Path(path).expanduser(), self._arguments._replace(parallel=self.best))

    def to_json(self) -> str:
        details = self.details()
        summary = {
            "version": JSON_VERSION,
            "model": self.model,
            "parameters": self.parameters,
            "world_size": self.world_size,
            "memory": self.memory,
            "device": self.hardware.name,
            "devices_per_node": self.hardware.devices_per_node,
            "reason": self.reason,
            "smallest_cluster": self.smallest_cluster,
            "notes": self.notes,
            "matches": [match._asdict() for match in details.matches],
            "placements": [place._asdict() for place in details.placements],
            "layouts": self.layouts,
        }
        return json.dumps(summary, default=Estimate.as_dict)

    def to_html(self) -> str:
        return document(f"Plan for {self.model}", *content(self, self.details()))

    def _repr_html_(self) -> str:
        return fragment(*content(self, self.details()))

    def __str__(self) -> str:
        return describe(self, self.details())
