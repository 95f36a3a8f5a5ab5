"""The few lines that tell a user what was built, and what will be slow."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import Chain, existing_chain, name_of
from fsdp_factory._base.compat.torch_compiler import hooks_of
from fsdp_factory._base.errors import abridge
from fsdp_factory.config.patterns import generalize
from fsdp_factory.config.sizes import Grid
from fsdp_factory.features.models import Changed
from fsdp_factory.models.adapters.wrappers import inner_model
from fsdp_factory.models.origin import origin_of
from fsdp_factory.models.structure import is_experts
from fsdp_factory.ops import grouped
from fsdp_factory.ops.fp8.recipes import Arithmetic
from fsdp_factory.parallel.context.prefix_check import PrefixRules
from fsdp_factory.parallel.context.resolve import ContextLayout, kinds_of
from fsdp_factory.parallel.context.state import Backbone
from fsdp_factory.parallel.fsdp.shards import local
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.pipeline.resolve import name_of_cut
from fsdp_factory.parallel.pipeline.stage import PipelineLayout
from fsdp_factory.parallel.selection import as_patterns
from fsdp_factory.parallel.tensor.resolve import TensorLayout
from fsdp_factory.training.checkpoint.record import Run

_BAR = 12


class Summary(NamedTuple):
    title: str
    rows: list[tuple[str, str]]

    def __str__(self) -> str:
        return "\n".join([self.title, *(f"  {label:<10}{text}" for label, text in self.rows)])


def summarize(
    run: Run, layout: Layout, features: Changed, arithmetic: Arithmetic | None, unpads: bool
) -> Summary:
    model, mesh, shards = inner_model(run.model), run.mesh, run.shards
    plan, sizes, context = layout.config.fsdp_plan, layout.sizes, layout.context.plan
    count = sum(math.prod(placement.shape) for placement in layout.placements.values())
    trainable = sum(math.prod(shards.shape(n)) for n, p in shards.parameters.items() if p.requires_grad)
    held = sum(local(parameter).nbytes for parameter in shards.parameters.values())
    units = [name for name in layout.units if name]
    rows = [
        (
            "ranks",
            f"{sizes.world} on {mesh.device.type}: {_grid(sizes.dense, 'tp')}"
            + f", times pp {sizes.pp}" * (sizes.pp > 1),
        ),
        *(_stages(layout.pipeline, sizes.dense.world) if layout.pipeline else ()),
        ("tensor", sizes.tp > 1 and _tensor(layout.tensor)),
        ("experts", sizes.experts and f"{_grid(sizes.experts, 'ep')}, {layout.experts.plan.dispatcher}"),
        ("context", sizes.cp > 1 and f"{_context(layout.context)} over {sizes.cp} ranks"),
        ("batches", sizes.dp < sizes.world and f"{sizes.dp}, each on {sizes.ranks_per_batch} ranks"),
        ("packing", context.is_pack and "documents are kept apart"),
        ("prefixes", layout.context.prefixes and _prefixes(layout.context.prefixes)),
        *(("mixers", text) for text in _mixers(model, layout.context, sizes.cp)),
        ("varlen", unpads and "padded text needs no dense mask"),
        ("weights", f"{held / 2**20:,.1f} MiB on rank 0" + ", in host memory" * plan.cpu_offload),
        (
            "trainable",
            trainable < count and f"{trainable:,} parameters; the rest are stored in {plan.param_dtype}",
        ),
        (
            "quantized",
            layout.quantized and f"{layout.config.quantize_frozen}: {_modules(list(layout.quantized))}",
        ),
        ("units", f"{_modules(units)} and the root" if units else "the root alone, gathered whole"),
        ("unsharded", layout.replicated and _modules(list(layout.replicated))),
        ("recompute", layout.recomputed and _recompute(layout, mesh.device)),
        ("slices", layout.chunks.blocks and f"blocks take {layout.chunks.rows} row(s) at a time"),
        ("compiled", layout.compiled and _modules(list(layout.compiled))),
        *(
            ("feature", f"{name}: {_modules(list(changed))}" if changed else name)
            for name, changed in features.items()
        ),
        ("fp8", arithmetic and _fp8(layout, arithmetic, count)),
        ("dtypes", f"compute {plan.param_dtype}, reduce {plan.reduce_dtype}, store fp32"),
        ("loss", _loss(layout)),
        *(("note", note) for note in origin_of(model).notes),
    ]
    title = f"{type(model).__name__}, {count:,} parameters"
    return Summary(title, [(label, str(text)) for label, text in rows if text])


def _modules(names: list[str]) -> str:
    return f"{abridge(generalize(names))} ({len(names)})"


def _grid(grid: Grid, degree: str) -> str:
    return f"{grid.replicas} replica(s) x {grid.shards} shard(s)" + f" x {degree} {grid.degree}" * (
        grid.degree > 1
    )


def _stages(pipeline: PipelineLayout, size: int) -> Iterator[tuple[str, str]]:
    yield (
        "pipeline",
        f"{pipeline.count} stages, {pipeline.plan.schedule}; the bars are their shares of the work",
    )
    for stage, (nodes, cost) in enumerate(zip(pipeline.nodes, pipeline.costs, strict=True)):
        first, share = stage % pipeline.ranks * size, cost / (sum(pipeline.costs) or 1)
        bar = "█" * round(_BAR * cost / (max(pipeline.costs) or 1))
        span = " to ".join(dict.fromkeys(map(name_of_cut, (nodes[0], nodes[-1]))))
        ranks = f"ranks {first}-{first + size - 1}" if size > 1 else f"rank {first}"
        yield f"stage {stage}", f"{bar:░<{_BAR}} {share:4.0%}  {ranks}: {span}"


def _context(layout: ContextLayout) -> str | None:
    return (
        "KV-cache CP" if layout.backbone and layout.backbone.kv_cache else layout.plan.context_parallel_type
    )


def _prefixes(rules: PrefixRules) -> str:
    if rules.reads_padding:
        return "computed once, in rows that have equally much padding before them" + (
            ", and none after" * rules.assumes_left_padding
        )
    return "computed once" + ", where their positions are the same" * (not rules.has_relative_positions)


def _mixers(model: PreTrainedModel, layout: ContextLayout, size: int) -> Iterator[str]:
    backbone = layout.packed if isinstance(layout.packed, Backbone) else layout.backbone
    if backbone and backbone.scans:
        cost = (
            f"tokens are traded for heads, 1/{size} of the work and memory"
            if size > 1
            else "scans stop at bounds"
        )
        yield f"{kinds_of(model, backbone.scans.modules)}: tier 1, {cost}"
    if backbone and backbone.mixers:
        cost = (
            "one rank runs each document whole, and again in backward"
            if size > 1
            else "a call for each length"
        )
        when = " of packed rows" * (backbone is not layout.backbone)
        yield f"{kinds_of(model, backbone.mixers.modules)}{when}: tier 0, {cost}"


def _recompute(layout: Layout, device: torch.device) -> str:
    offload = "activation_offload changes nothing on the CPU" if device.type == "cpu" else "kept on the host"
    ways = {
        "selective": layout.config.recompute_policy == "selective",
        offload: layout.config.activation_offload,
    }
    return "; ".join([_modules(list(layout.recomputed)), *filter(ways.get, ways)])


def _tensor(layout: TensorLayout) -> str:
    kinds = {
        "split": [region.module for region in layout.regions] + [*layout.experts, *layout.embeddings],
        "split and gathered": list(layout.gathered),
        "sequence split in": [block for stack in layout.spans for block in stack.blocks],
    }
    return "; ".join(f"{kind} {_modules(names)}" for kind, names in kinds.items() if names)


def _fp8(layout: Layout, arithmetic: Arithmetic, parameters: int) -> str:
    own = layout.fp8
    share = sum(math.prod(layout.placements[name].shape) for name in own.weights) / parameters
    gather = f", gathered in FP8 ({own.plan.fsdp_low_precision_all_gather_mode})" * bool(own.gathered)
    modules = f"{share:.0%} of the parameters, in {_modules(list(own.converted))}"
    return f"{own.plan.recipe_name}, {arithmetic.name}{gather}: {modules}"


def _loss(layout: Layout) -> str:
    if layout.head.output_layer:
        return f"chunked, {layout.config.chunk_loss_size} tokens at a time"
    return f"the model's own, with full logits: {layout.head.why_not}"


def slow_experts(model: nn.Module, layout: Layout, device: torch.device) -> Iterator[str]:
    found = {name for name, module in model.named_modules() if is_experts(module)}
    as_transformers_has_them = found - {*layout.experts.grids, *layout.tensor.experts}
    if device.type == "npu" and as_transformers_has_them and "moe_grouped_gemm" not in layout.config.features:
        yield "On an NPU, transformers runs the experts one by one. Set moe_grouped_gemm=True."
    if device.type == "cuda" and found and not grouped.has_cuda_kernel(device, layout.compute_dtype):
        yield "torch runs the experts one by one, except in bf16 on GPUs of compute capability 9 or 10."


def describe_chains(model: nn.Module) -> str:
    """Modules that run the same share an entry, and those that run only their own forward have none."""
    names_of: dict[tuple[str, ...], list[str]] = {}
    for name, module in model.named_modules():
        before, after = (", ".join(map(name_of, hooks)) for hooks in hooks_of(module))
        if before or after or "forward" in vars(module):
            forward = str(existing_chain(module) or Chain(module))
            names_of.setdefault((before, forward, after), []).append(name)
    lines = []
    for texts, names in names_of.items():
        lines.append(", ".join(as_patterns(model, [name for name in names if name])) or "the model")
        lines += (
            f"  {label:<9}{text}"
            for label, text in zip(("before", "forward", "after"), texts, strict=True)
            if text
        )
    return "\n".join(lines)
