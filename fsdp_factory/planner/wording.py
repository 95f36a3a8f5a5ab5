"""The words, notes and table cells that the terminal and the page share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from transformers import PreTrainedModel

from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory._base.markup import Table
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.patterns import generalize
from fsdp_factory.engine.display import size
from fsdp_factory.models.structure import enclosing
from fsdp_factory.parallel.layout import Layout
from .estimates import Details, Estimate, Findings
from .hardware import Hardware
from .search import MOST_RANKS
from .study import Choice

_LARGE_SHARE = 0.1
"""Of a model's parameters."""


def notes_on(
    model: PreTrainedModel,
    args: Arguments,
    layout: Layout,
    hardware: Hardware,
    refusals: Mapping[str, PlanError],
) -> Iterator[str]:
    yield from layout.warnings
    yield from _advice(model, args, layout)
    yield from _caveats(args, layout, hardware)
    by_field: dict[str, list[str]] = {}
    for what in refusals:
        by_field.setdefault(what.partition("=")[0], []).append(what)
    for names in by_field.values():
        yield f"Left out: {abridge(names)}. {refusals[names[0]].problems[0]}"


def _advice(model: PreTrainedModel, args: Arguments, layout: Layout) -> Iterator[str]:
    has_heads = hasattr(config := model.config.get_text_config(), "num_attention_heads")
    if has_heads and attention_of(config) == "eager" and not args.optimization.use_flash_attn:
        yield "This model's attention is eager, which holds all scores. Try use_flash_attn=True."
    sizes = {
        f"{path}.{name}": parameter.numel()
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1 and len(parameter) < layout.sizes.world // layout.sizes.tp
        if not enclosing(f"{path}.{name}", layout.experts.grids)
    }
    if sum(sizes.values()) > _LARGE_SHARE * model.num_parameters() and not args.parallel.shard_placement_fn:
        yield (
            f"The first dimension of {abridge(generalize(sizes), limit=2)} is below the number of ranks, "
            "so more shards only add padding. Try shard_placement_fn='shard_by_dim_1'."
        )


def _caveats(args: Arguments, layout: Layout, hardware: Hardware) -> Iterator[str]:
    if layout.fp8.scheme:
        yield "The figures are those without the FP8 recipe, which is only checked."
    if layout.compiled:
        yield "The figures are those without compile, which mostly needs less."
    if layout.experts.customs:
        yield "These experts pick rows by value, so the figures leave out some of their work and traffic."
    if hardware.is_accelerator and layout.config.features:
        yield "The kernel switches are traced with the CPU's kernels. The device's own may need less."
    if hardware.is_accelerator and args.parallel.cpu_offload:
        yield "The figures leave out what cpu_offload keeps on the host, and the time of copying it."
    if hardware.is_measured:
        needed = {
            "in a node": hardware.devices_per_node > 1,
            "between nodes": layout.sizes.world > hardware.devices_per_node,
        }
        for link in hardware.unmeasured_links:
            if needed[link] and layout.sizes.world > 1:
                yield f"The report has no speed for links {link}, so a nominal one is used."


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
        peak = ("" if layout.is_traced else "~") + size(layout.peak_bytes)
        fits = "yes" if layout.fits else "no"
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
