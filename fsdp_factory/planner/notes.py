"""What a plan says beside its figures: what would help, what they leave out, and why sizes were left out."""

from collections.abc import Callable, Iterator, Mapping

from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.patterns import generalize
from fsdp_factory.engine.display import size
from fsdp_factory.models.structure import enclosing
from fsdp_factory.parallel.layout import Layout
from .estimates import Estimate
from .hardware import Hardware
from .study import Study

_LARGE_SHARE = 0.1
"""Of a model's parameters, or of the peak."""


def notes_on(
    study: Study,
    study_for: Callable[[Arguments], Study],
    args: Arguments,
    first: Estimate,
    world: int,
    refusals: Mapping[str, PlanError],
) -> Iterator[str]:
    layout = study.layout(first.choice, world)
    yield from layout.warnings
    if (rows := study.work.step.batch_size) and rows % world and first.choice.ranks_per_batch > 1:
        yield f"batch_size={rows} is no multiple of the {world} ranks, so some must share their rows."
    yield from _on_attention(study, study_for, args, first, world)
    yield from _on_padding(study, args, layout)
    yield from _caveats(layout, study.hardware, world)
    by_field: dict[str, list[str]] = {}
    for what in refusals:
        by_field.setdefault(what.partition("=")[0], []).append(what)
    for names in by_field.values():
        yield f"Left out: {abridge(names)}. {refusals[names[0]].problems[0]}"


def _on_attention(
    study: Study, study_for: Callable[[Arguments], Study], args: Arguments, first: Estimate, world: int
) -> Iterator[str]:
    """Only if a trace shows that it helps."""
    if (
        attention_of(study.model.config.get_text_config()) != "eager"
        or "use_flash_attn" in study.plan.features
    ):
        return
    fused = study_for(
        args._replace(optimization=args.optimization.model_copy(update={"use_flash_attn": True}))
    )
    try:
        before, after = (own.trace(first.choice, world).peaks.sum(1).max() for own in (study, fused))
    except PlanError:
        return
    if (saved := int(before - after)) > _LARGE_SHARE * first.peak_bytes:
        yield f"Eager attention holds all scores. Try use_flash_attn=True, which saves {size(saved)}."


def _on_padding(study: Study, args: Arguments, layout: Layout) -> Iterator[str]:
    model = study.model
    sizes = {
        f"{path}.{name}": parameter.numel()
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1 and len(parameter) < layout.sizes.dense.shards
        if not enclosing(study.reduced.kept_name(f"{path}.{name}"), layout.experts.grids)
    }
    if sum(sizes.values()) > _LARGE_SHARE * model.num_parameters() and not args.parallel.shard_placement_fn:
        yield (
            f"The first dimension of {abridge(generalize(sizes), limit=2)} is below the number of ranks, "
            "so more shards only add padding. Try shard_placement_fn='shard_by_dim_1'."
        )


def _caveats(layout: Layout, hardware: Hardware, world: int) -> Iterator[str]:
    if layout.compiled:
        yield "The memory is that without compile, which mostly needs less."
    if hardware.is_measured and world > 1:
        needed = {
            "in a node": hardware.devices_per_node > 1,
            "between nodes": world > hardware.devices_per_node,
        }
        for link in filter(needed.__getitem__, hardware.unmeasured_links):
            yield f"The report has no speed for links {link}, so a nominal one is used."
