"""The words and table cells that the terminal and the page share."""

from collections.abc import Iterable, Sequence

from fsdp_factory._base.errors import abridge
from fsdp_factory._base.markup import Table
from fsdp_factory.engine.display.pictures import size

from .estimates import Details, Estimate, Findings
from .search import MOST_RANKS
from .study import Choice


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def label(choice: Choice) -> str:
    sizes = {name.removesuffix("_size"): n for name, n in choice._asdict().items() if name != "recompute"}
    words = [f"{name}={n}" for name, n in sizes.items() if n and (n > 1 or "fsdp" in name)]
    return " ".join([*words, "recompute"] if choice.recompute else words)


def why_first(layouts: Sequence[Estimate], memory: int) -> str:
    """For layouts of which the first fits."""
    best, fitting = layouts[0], sum(layout.fits for layout in layouts)
    needs = f"{size(best.peak_bytes)} of {size(memory)}"
    if len(layouts) == 1:
        return f"The layout fits: it needs {needs}."
    if fitting == 1:
        reason = f"Of {len(layouts):,} layouts, only {label(best.choice)} fits: it needs {needs}."
    else:
        reason = (
            f"Of {len(layouts):,} layouts, {fitting:,} fit, and {label(best.choice)} is the fastest of them. "
            f"It needs {needs}. {_against(best, layouts[1])}"
        )
    fastest = max(layouts, key=lambda layout: layout.tokens_per_second)
    if (gain := fastest.tokens_per_second / best.tokens_per_second - 1) >= 0.01:
        reason += (
            f" With {size(fastest.peak_bytes)} a rank, {label(fastest.choice)} would be {gain:.0%} faster."
        )
    return reason


def _against(best: Estimate, second: Estimate) -> str:
    loss = best.tokens_per_second / second.tokens_per_second - 1
    if loss < 0.01:
        return f"The next, {label(second.choice)}, is within 1% and needs {size(second.peak_bytes)}."
    waits = [layout.waiting_seconds / layout.step_seconds for layout in (second, best)]
    if waits[0] - waits[1] >= loss / (1 + loss) / 2:
        cause = f"it waits for other ranks {waits[0]:.0%} of the time, against {waits[1]:.0%}"
    elif second.choice.recompute and not best.choice.recompute:
        cause = "it computes each block twice"
    elif second.choice.as_computed() == best.choice.as_computed():
        cause = "each rank updates and copies more of the weights"
    else:
        cause = "its ranks repeat more of each other's work"
    return f"The next, {label(second.choice)}, takes {loss:.0%} longer per token: {cause}."


def why_none(leanest: Estimate, memory: int, smallest: tuple[int, Choice] | None) -> str:
    needs = f"the leanest, {label(leanest.choice)}, needs {size(leanest.peak_bytes)}"
    reason = f"No layout fits in {size(memory)}: {needs}."
    if smallest:
        ranks, choice = smallest
        return f"{reason} The smallest cluster that would do has {ranks:,} ranks, with {label(choice)}."
    fixes = ["Leave more of the parallel arguments open, and see the notes."]
    if leanest.at_peak.activations + leanest.at_peak.loss > leanest.peak_bytes / 10:
        fixes.append("Shorter or fewer rows in a micro-batch would help too.")
    return f"{reason} No cluster of up to {MOST_RANKS:,} ranks would do. {' '.join(fixes)}"


def setting(findings: Findings) -> list[str]:
    hardware = findings.hardware
    return [
        f"{findings.parameters:,} parameters; {findings.work}",
        f"{counted(findings.world_size, 'rank')} of {hardware.name}, {hardware.devices_per_node} a node, "
        f"{size(findings.memory)} each; {'measured' if hardware.is_measured else 'nominal'} speeds",
    ]


def layout_table(layouts: Iterable[Estimate]) -> Table:
    rows: Table = [("layout", "peak", "fits", "step", "tokens/s")]
    for layout in layouts:
        peak, fits = (
            ("" if layout.is_traced else "~") + size(layout.peak_bytes),
            "yes" if layout.fits else "no",
        )
        rows.append(
            (
                label(layout.choice),
                peak,
                fits,
                duration(layout.step_seconds),
                f"{layout.tokens_per_second:,.0f}",
            )
        )
    return rows


def memory_table(layout: Estimate) -> Table:
    scratch = layout.at_peak.optimizer - layout.memory.optimizer
    at_peak = layout.at_peak._replace(optimizer=layout.memory.optimizer)
    return [
        ("memory per rank", "at the peak", "at most"),
        *zip(at_peak._fields, map(size, at_peak), map(size, layout.memory), strict=True),
        *([("AdamW's temporaries", size(scratch), size(scratch))] if scratch else []),
        ("peak", size(layout.peak_bytes), ""),
    ]


def traffic_table(layout: Estimate) -> Table:
    return [("axis", "sent per rank and step"), *((axis, size(n)) for axis, n in layout.sent_bytes.items())]


def match_table(details: Details) -> Table:
    rows = (
        (match.field, match.pattern, abridge(match.modules, limit=1) or "nothing")
        for match in details.matches
    )
    return [("field", "pattern", "modules"), *rows]
