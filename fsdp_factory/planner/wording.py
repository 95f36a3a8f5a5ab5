"""The words and table cells that the terminal and the page share."""

from collections.abc import Iterable, Sequence

from fsdp_factory._base.errors import abridge
from fsdp_factory._base.markup import Table
from fsdp_factory.engine.display import size
from .choice import SEARCHED, Choice
from .estimates import Details, Estimate, Findings
from .search import MOST_RANKS
from .study import Study


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def distinct(layouts: Iterable[Estimate]) -> list[Estimate]:
    """The best of each outline, so that a table is not one layout with several shardings."""
    firsts: dict[object, Estimate] = {}
    for layout in layouts:
        firsts.setdefault(layout.choice.outline, layout)
    return list(firsts.values())


def batching(layout: Estimate) -> str:
    return f"{layout.micro_batches} x {layout.micro_batch}"


def why_first(layouts: Sequence[Estimate], memory: int) -> str:
    """For layouts of which the first fits."""
    best, needs = layouts[0], f"{size(layouts[0].peak_bytes)} of {size(memory)}"
    if len(layouts) == 1:
        return f"The layout fits: it needs {needs}."
    fitting = [layout for layout in layouts if layout.fits]
    rivals = [layout for layout in fitting if layout.is_traced]
    fastest = max(rivals, key=lambda layout: layout.tokens_per_second)
    reason = f"Of {len(layouts):,} layouts weighed, {len(fitting):,} fit. {best.choice} needs {needs}"
    if (gain := fastest.tokens_per_second / best.tokens_per_second - 1) >= 0.005:
        reason += (
            f". {fastest.choice} may be {gain:.0%} faster, which is within the planner's error for it, so "
            "the simpler one is first."
        )
    else:
        others = [layout for layout in distinct(rivals) if layout is not best]
        reason += ", and is the fastest that was traced." + "".join(
            f" {_against(best, second)}" for second in others[:1]
        )
    if best.choice.cpu_offload:
        reason += f" It keeps {size(best.host_bytes)} a rank on the host."
    larger = max(
        (own for own in layouts if not own.fits), key=lambda own: own.tokens_per_second, default=best
    )
    if (gain := larger.tokens_per_second / fastest.tokens_per_second - 1) >= 0.1:
        reason += (
            f" With about {size(larger.peak_bytes)} a rank, {larger.choice} in batches of {batching(larger)} "
            f"would be {gain:.0%} faster."
        )
    return reason


def _against(best: Estimate, second: Estimate) -> str:
    loss = best.tokens_per_second / second.tokens_per_second - 1
    if loss < 0.01:
        return f"The next, {second.choice}, is about as fast and needs {size(second.peak_bytes)}."
    waits = [layout.waiting_seconds / layout.step_seconds for layout in (second, best)]
    if waits[0] - waits[1] >= loss / (1 + loss) / 2:
        cause = f"it waits for other ranks {waits[0]:.0%} of the time, against {waits[1]:.0%}"
    elif second.choice.recompute and not best.choice.recompute:
        cause = "it computes part of each block twice"
    else:
        cause = "its ranks copy more, or repeat more of each other's work"
    return f"The next, {second.choice}, takes {loss:.0%} longer per token: {cause}."


def why_none(leanest: Estimate, memory: int, smallest: tuple[int, Choice] | None, study: Study) -> str:
    held, host = leanest.at_peak, study.hardware.host_memory
    reason = (
        f"No layout fits in {size(memory)}: the leanest, {leanest.choice}, needs {size(leanest.peak_bytes)}"
    )
    reason += (
        f", and {size(leanest.host_bytes)} of the host's {size(host)}." if leanest.host_bytes > host else "."
    )
    if smallest:
        reason += f" The smallest cluster that would do has {smallest[0]:,} ranks, with {smallest[1]}."
    else:
        reason += f" No cluster of up to {MOST_RANKS:,} ranks would do."
    lacking, fixes = leanest.peak_bytes - memory, []
    if any(name in leanest.given for name in SEARCHED):
        fixes.append("leaving more of the parallel arguments open")
    if held.activations + held.loss > lacking:
        fixes.append("shorter rows" + ", or fewer in a micro-batch" * (leanest.micro_batch > 1))
    if leanest.step.optimizer in (None, "adamw") and 0.75 * held.optimizer > lacking:
        fixes.append("optimizer='adamw_8bit'")
    if held.optimizer + held.gradients + held.weights / 2 > lacking and held.gradients > held.weights / 2:
        fixes.append("LoRA")
    return reason + f" On these ranks, try {'; or '.join(fixes)}." * bool(fixes)


def setting(findings: Findings) -> list[str]:
    hardware, ranks = findings.hardware, f"{findings.world_size:,} rank{'s' * (findings.world_size > 1)}"
    return [
        f"{findings.parameters:,} parameters; {findings.work}",
        f"{ranks} of {hardware.name}, {hardware.devices_per_node} a node, "
        f"{size(findings.memory)} each; {'measured' if hardware.is_measured else 'nominal'} speeds",
    ]


def layout_table(layouts: Iterable[Estimate]) -> Table:
    rows: Table = [("layout", "batches", "peak", "fits", "step", "tokens/s")]
    for layout in layouts:
        peak = ("" if layout.is_traced else "~") + size(layout.peak_bytes)
        fits = "yes" if layout.fits else "no"
        rows.append(
            (
                str(layout.choice),
                batching(layout),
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
        *([("the update's temporaries", size(scratch), size(scratch))] if scratch else []),
        ("peak", size(layout.peak_bytes), ""),
    ]


def stage_table(layout: Estimate) -> Table:
    rows = ((str(index), size(peak)) for index, peak in enumerate(layout.stage_peaks))
    return [(f"pp index, {layout.idle_share:.0%} idle", "peak"), *rows]


def traffic_table(layout: Estimate) -> Table:
    return [("axis", "sent per rank and step"), *((axis, size(n)) for axis, n in layout.sent_bytes.items())]


def match_table(details: Details) -> Table:
    rows = (
        (match.field, match.pattern, abridge(match.modules, limit=1) or "nothing")
        for match in details.matches
    )
    return [("field", "pattern", "modules"), *rows]
