"""What a reader should know beside the figures."""

from collections.abc import Iterator, Mapping

from transformers import PreTrainedModel

from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.errors import PlanError, abridge
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.config.patterns import generalize
from fsdp_factory.models.structure import enclosing
from fsdp_factory.parallel.layout import Layout

from .hardware import Hardware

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
        yield "The figures are those without the 8-bit recipe, which is only checked."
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
