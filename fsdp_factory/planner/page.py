"""A plan as one page."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from ..config.sizes import Grid, Sizes
from ..display.memory import bars, legend, size
from ..display.mesh import meshes
from ..display.places import placement_pictures
from ..markup import table, tag
from . import wording
from .costs import Memory
from .details import Details
from .estimates import Findings
from .study import Choice

_ROWS = 25


def content(findings: Findings, details: Details) -> Iterator[Element]:
    first, shown = findings.layouts[0], findings.layouts[:_ROWS]
    peaks = bars([layout.at_peak._asdict() for layout in shown], findings.memory)
    yield tag("h1", findings.model)
    yield from (tag("p", line, kind="faint") for line in wording.setting(findings))
    yield tag("p", findings.reason, kind="reason" if first.fits else "reason none")
    yield tag("h2", f"Layouts: {len(shown)} of {len(findings.layouts):,}")
    yield legend(Memory._fields, f"The line is at {size(findings.memory)}.")
    yield table(wording.layout_table(shown), heading="memory at the peak", pictures=peaks)
    yield tag("h2", f"Mesh of {wording.label(first.choice)}")
    yield from meshes(_sizes(first.choice, findings.world_size), findings.hardware.devices_per_node)
    yield tag("h2", "Memory and traffic")
    yield tag("div", table(wording.memory_table(first)), table(wording.traffic_table(first)), kind="pair")
    yield tag("h2", "Modules")
    yield table(wording.match_table(details))
    yield tag("h2", "Parameters")
    yield placement_pictures(details.placements)
    if findings.notes:
        yield tag("h2", "Notes")
        yield from (tag("p", note) for note in findings.notes)


def _sizes(choice: Choice, world: int) -> Sizes:
    def grid(shards: int | None, ways: int) -> Grid:
        shards = shards or world // ways
        return Grid(world // (shards * ways), shards, ways)

    experts = grid(choice.ep_fsdp_size, choice.ep_size) if choice.ep_fsdp_size else None
    return Sizes(grid(choice.fsdp_size, choice.tp_size), experts, choice.cp_size)
