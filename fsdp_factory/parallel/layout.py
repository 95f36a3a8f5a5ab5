"""Resolving a plan against a model. Needs a world size but no weights, device or process group."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from transformers import PreTrainedModel

from fsdp_factory._base.compat.hf_models import attention_of, kept_in_fp32
from fsdp_factory._base.errors import Problems
from fsdp_factory.config.plans import ParallelEngineConfig, ShardOptions
from fsdp_factory.config.sizes import Grid, Sizes, resolve_sizes
from fsdp_factory.models.adapters.wrappers import adapted_names, bare
from fsdp_factory.models.configuration import all_configs
from fsdp_factory.models.head import Head, examine_head
from fsdp_factory.models.structure import ancestors, enclosing, find_blocks, parameter_aliases
from fsdp_factory.runtime.device import DTYPES
from .adapters import check_adapters, expert_factor_placements, factor_splits, unsplittable
from .chunk_batch import ChunkLayout, resolve_chunk_layout
from .context.resolve import ContextLayout, resolve_context_layout
from .defaults import with_defaults
from .dry_run.run import DryRun, Modalities, find_modalities
from .expert.resolve import ExpertLayout, resolve_expert_layout
from .fp8.resolve import FP8Layout, resolve_fp8
from .fsdp.units import Unit, form_units
from .pipeline.resolve import holders_of, refuse_wider_modules, resolve_pipeline_layout
from .pipeline.stage import PipelineLayout
from .placement import Placement, Split
from .quantized import QuantizedWeight, resolve_quantized
from .selection import no_match, select, select_callable
from .tensor.resolve import TensorLayout, resolve_tensor_layout


@dataclass(frozen=True)
class Layout:
    """Everything that the passes apply. Modules and parameters go by their names in the model.

    `tensor`, `experts` and `context` are for the model without its adapters.
    """

    config: ParallelEngineConfig
    """The plan, with nothing left open."""
    sizes: Sizes
    head: Head
    tensor: TensorLayout
    experts: ExpertLayout
    context: ContextLayout
    pipeline: PipelineLayout | None
    chunks: ChunkLayout
    fp8: FP8Layout
    modalities: Modalities
    units: dict[str, Unit]
    replicated: tuple[str, ...]
    """Parameters outside FSDP: the ignored ones, and those that no unit can hold, such as scalars."""
    kept_in_fp32: frozenset[str]
    """Those of them that transformers never casts to the compute dtype."""
    placements: dict[str, Placement]
    recomputed: tuple[str, ...]
    compiled: tuple[str, ...]
    warnings: tuple[str, ...]
    stored_dtypes: dict[str, torch.dtype]
    quantized: dict[str, QuantizedWeight]
    dry_run: DryRun = field(compare=False)
    """For what is checked only when a batch first needs it."""

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES[self.config.fsdp_plan.param_dtype or "fp32"]

    def on_rank(self, rank: int) -> "Layout":
        """With the units and the replicated parameters of that rank's stages alone."""

        def held(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(name for name in names if self.placements[name].is_on(rank))

        units = {name: replace(unit, parameters=held(unit.parameters)) for name, unit in self.units.items()}
        units = {name: unit for name, unit in units.items() if unit.parameters or not name}
        return replace(self, units=units, replicated=held(self.replicated))

    def stored(self, parameter: str) -> Placement:
        """That of its bytes, if it is quantized."""
        own = self.quantized.get(parameter)
        return own.stored if own else self.placements[parameter]

    def dtype_of(self, parameter: str) -> torch.dtype:
        """In which it is computed with."""
        return torch.float32 if parameter in self.kept_in_fp32 else self.compute_dtype

    @property
    def defers_replicas(self) -> bool:
        """Whether a step sums over replicas only once. Until then, sums lie on the device in fp32."""
        return self.config.fsdp_plan.reduce_dtype == "fp32" and not self.config.fsdp_plan.cpu_offload


def resolve_layout(
    config: ParallelEngineConfig,
    model: PreTrainedModel,
    world_size: int,
    device_type: str,
    dry_run: DryRun | None = None,
) -> Layout:
    """Raises one `PlanError` with all that is wrong with the plan.

    Plans that share a `dry_run` are for one model, and differ only in what the planner searches.
    """
    problems, dry_run = Problems(), dry_run or DryRun(model)
    with problems.collect():
        sizes = resolve_sizes(world_size, config)
    head = dry_run.recall("head", lambda: examine_head(model))
    if world_size > 1:
        _refuse_layerdrop(model, problems)
    if device_type == "npu":
        _refuse_flash_attention(model, problems)
    if config.quantize_frozen and config.quantization_plan.recipe_name:
        problems.append("quantize_frozen and quant_recipe_name would round the weights twice. Keep one.")
    check_adapters(config, model)
    reserved, renamed = unsplittable(model), adapted_names(model)
    with bare(model):
        modalities = find_modalities(dry_run)
        config = with_defaults(config, model, head, modalities, device_type)
        chosen = {
            name: options
            for pattern, options in (config.fsdp_plan.apply_modules or {}).items()
            for name in select_callable(model, "fsdp_modules", pattern, problems)
        }
        recomputed, compiled = _recomputed(config, model, problems), _compiled(config, model, problems)
        matches = {pattern: select(model, pattern) for pattern in config.fsdp_plan.ignored_modules}
        unmatched = [f"ignored_modules: {no_match(model, p)}" for p, names in matches.items() if not names]
        ignored = {name for names in matches.values() for name in names}
        exact = kept_in_fp32(model, compute_dtype := DTYPES[config.fsdp_plan.param_dtype or "fp32"])
        full, experts = (*_replicated(model, ignored), *exact), ExpertLayout(config.ep_plan)
        with problems.collect():
            experts = resolve_expert_layout(
                config, model, world_size, full, modalities.optional, device_type, dry_run
            )
        reserved |= {*full, *experts.common, *experts.placements}
        with problems.collect():
            tensor = resolve_tensor_layout(
                config, max(world_size // config.pipeline_parallel_size, 1), reserved, dry_run
            )
        with problems.collect():
            context = resolve_context_layout(config, model, dry_run)
        with problems.collect():
            chunks = resolve_chunk_layout(config, dry_run, modalities.optional)
        with problems.collect():
            if pipeline := resolve_pipeline_layout(config, dry_run):
                given = {"fsdp_modules": list(chosen), "recompute_modules": recomputed}
                problems.extend(refuse_wider_modules(pipeline, given))
    problems.raise_if_any()

    others = map(renamed.__getitem__, (*experts.common, *exact))
    replicated = tuple(dict.fromkeys((*_replicated(model, ignored), *others)))
    splits = {renamed[name]: split for name, split in tensor.splits.items()} | factor_splits(model, tensor)
    distributed = {renamed[name]: own for name, own in experts.placements.items()}
    distributed |= expert_factor_placements(model, experts)
    placements = _dense_placements(model, sizes.dense, chosen, splits, set(replicated)) | distributed
    for name, holders in holders_of(model, pipeline, renamed).items() if pipeline else ():
        placements[name] = replace(placements[name], pp_ranks=holders)
    fp8 = resolve_fp8(config.quantization_plan, model, placements, head.output_layer, compiled, device_type)
    quantized = resolve_quantized(config.quantize_frozen, model, placements, replicated)
    found = {
        "data_parallel_size": sizes.dense.replicas,
        "fully_shard_parallel_size": sizes.dense.shards,
        "tp_plan": tensor.plan,
        "expert_data_parallel_size": sizes.experts and sizes.experts.replicas,
        "expert_fully_shard_parallel_size": sizes.experts and sizes.experts.shards,
        "ep_plan": experts.plan,
        "context_parallel_type": context.plan.context_parallel_type,
        "cp_plan": context.plan,
        "pp_plan": pipeline.plan if pipeline else config.pp_plan,
        "quantization_plan": fp8.plan,
    }
    return Layout(
        config=config.model_copy(update=found),
        sizes=sizes,
        head=head,
        tensor=tensor,
        experts=experts,
        context=context,
        pipeline=pipeline,
        chunks=chunks,
        fp8=fp8,
        modalities=modalities,
        units=form_units(model, _with_experts(chosen, experts), set(replicated), sizes.dense, experts.grids),
        replicated=replicated,
        kept_in_fp32=frozenset(map(renamed.__getitem__, exact)),
        placements=placements,
        recomputed=recomputed,
        compiled=compiled,
        warnings=(*unmatched, *tensor.warnings, *context.warnings, *fp8.warnings),
        stored_dtypes=_stored_dtypes(model, compute_dtype, exact) | dict.fromkeys(quantized, torch.uint8),
        quantized=quantized,
        dry_run=dry_run,
    )


def _stored_dtypes(
    model: PreTrainedModel, compute_dtype: torch.dtype, exact: Collection[str]
) -> dict[str, torch.dtype]:
    """fp32 for what trains, or may once its adapter is switched on."""
    renamed, has_several = adapted_names(model), len(getattr(model, "peft_config", ())) > 1
    exact, of_base = set(map(renamed.__getitem__, exact)), set(renamed.values())

    def stored(name: str, parameter: torch.Tensor) -> torch.dtype:
        if not parameter.is_floating_point():
            return parameter.dtype
        may_train = parameter.requires_grad or (has_several and name not in of_base)
        return torch.float32 if may_train or name in exact else compute_dtype

    return {name: stored(name, parameter) for name, parameter in model.named_parameters()}


def _with_experts(chosen: Mapping[str, ShardOptions], experts: ExpertLayout) -> dict[str, ShardOptions]:
    """Experts under EP are units of their own, since they are sharded over other ranks than their block."""
    inherited = {name: chosen.get(enclosing(name, chosen), ShardOptions()) for name in experts.grids}
    return inherited | dict(chosen)


def _dense_placements(
    model: PreTrainedModel,
    grid: Grid,
    chosen: Mapping[str, ShardOptions],
    splits: Mapping[str, Split],
    replicated: Collection[str],
) -> dict[str, Placement]:
    placements = {}
    for name, parameter in model.named_parameters():
        options = chosen.get(enclosing(name, chosen), ShardOptions())
        placements[name] = Placement.of(
            tuple(parameter.shape),
            grid.unsharded() if name in replicated else grid,
            splits.get(name),
            prefer_second_dim=options.shard_placement_fn == "shard_by_dim_1",
        )
    return placements


def _recomputed(config: ParallelEngineConfig, model: PreTrainedModel, problems: Problems) -> tuple[str, ...]:
    if not config.recompute:
        if config.recompute_policy != "full" or config.activation_offload:
            given = "activation_offload=True" if config.activation_offload else "recompute_policy='selective'"
            problems.append(f"{given} says how to recompute. Set recompute=True too.")
        return ()
    if not config.recompute_plan:
        problems.append(f"recompute=True, but {type(model).__name__} has no blocks. Give recompute_modules.")
    names = dict.fromkeys(
        name
        for pattern in config.recompute_plan or ()
        for name in select_callable(model, "recompute_modules", pattern, problems)
    )
    # Inside a module that is recomputed anyway, doing it again would only cost time.
    return tuple(name for name in names if not enclosing(name, names))


def _compiled(config: ParallelEngineConfig, model: PreTrainedModel, problems: Problems) -> tuple[str, ...]:
    blocks = tuple(find_blocks(model)) if config.compile else ()
    if config.compile and not blocks:
        problems.append(f"compile=True, but {type(model).__name__} has no blocks. Set compile=False.")
    return blocks


def _replicated(model: PreTrainedModel, ignored: set[str]) -> tuple[str, ...]:
    return tuple(
        name
        for name, tied in parameter_aliases(model).items()
        if model.get_parameter(name).ndim == 0 or any(not ignored.isdisjoint(ancestors(n)) for n in tied)
    )


def _refuse_flash_attention(model: PreTrainedModel, problems: Problems) -> None:
    problems.extend(
        f"attn_implementation={name!r} drops sliding windows, soft-capping and sinks on an NPU. "
        "Leave it out, and set use_flash_attn=True in the optimization arguments."
        for name in map(attention_of, all_configs(model.config))
        if "flash" in str(name)
    )


def _refuse_layerdrop(model: PreTrainedModel, problems: Problems) -> None:
    rates = {
        name: value
        for config in all_configs(model.config)
        for name, value in vars(config).items()
        if name.endswith("layerdrop") and value
    }
    problems.extend(
        f"the config has {name}={value}: ranks would skip different layers and gather each other's "
        f"weights. Set config_overrides={{{name!r}: 0.0}}."
        for name, value in rates.items()
    )
