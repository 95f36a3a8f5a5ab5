"""Where a layout puts each module and parameter of the whole model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from transformers import PreTrainedModel

from ..config.arguments import ParallelArguments
from ..config.patterns import ModulePattern
from ..display.places import Place, place_of
from ..models.adapters.wrappers import bare
from ..models.outline import Outline
from ..parallel.layout import Layout
from ..parallel.selection import as_patterns, select


class Match(NamedTuple):
    field: str
    pattern: str
    modules: tuple[str, ...]


class Details(NamedTuple):
    matches: tuple[Match, ...]
    placements: tuple[Place, ...]


def details_of(model: PreTrainedModel, outline: Outline, layout: Layout, given: ParallelArguments) -> Details:
    with bare(model), bare(outline.model):
        matches = tuple(_matches(model, outline, layout, given))
    places = (place_of(name, outline.kept_name(name), layout) for name, _ in model.named_parameters())
    return Details(matches, tuple(places))


def _matches(
    model: PreTrainedModel, outline: Outline, layout: Layout, given: ParallelArguments
) -> Iterator[Match]:
    plan, is_split = layout.config, layout.sizes.tp > 1
    resolved: dict[str, Iterable[str] | None] = {
        "fsdp_modules": plan.fsdp_plan.apply_modules,
        "ignored_modules": plan.fsdp_plan.ignored_modules,
        "recompute_modules": plan.recompute_plan if plan.recompute else (),
        "tp_colwise": plan.tp_plan.colwise_parallel if is_split else (),
        "tp_rowwise": plan.tp_plan.rowwise_parallel if is_split else (),
        "tp, gathered": plan.tp_plan.gathered_parallel if is_split else (),
        "ep_modules": plan.ep_plan.apply_modules if layout.sizes.experts else (),
        "ep_fsdp_modules": plan.ep_plan.apply_efsdp_modules if layout.sizes.experts else (),
        "quant_apply_modules": plan.quantization_plan.apply_modules if layout.low_precision.scheme else (),
    }
    kept_names = {name: outline.kept_name(name) for name, _ in model.named_modules() if name}
    for field, patterns in resolved.items():
        if not patterns:
            continue
        if (own := getattr(given, field, None)) is None:  # those that were found name the outline's blocks
            kept = {name for pattern in patterns for name in select(outline.model, pattern)}
            own = as_patterns(model, [name for name in kept_names if kept_names[name] in kept])
        yield from (
            Match(field, pattern, tuple(ModulePattern(pattern).select(kept_names))) for pattern in own
        )
