"""From arguments to a plan, with what they leave open read from the model."""

from collections.abc import Iterable

from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory.config.arguments import Arguments, ModelArguments
from fsdp_factory.config.plans import (
    CPPlanConfig,
    EPPlanConfig,
    FSDPPlanConfig,
    ParallelEngineConfig,
    PPPlanConfig,
    QuantizeConfig,
    ShardOptions,
    TPPlanConfig,
)
from fsdp_factory.models.head import Head, examine_head
from fsdp_factory.models.structure import find_blocks, parameter_aliases
from .dry_run.run import DryRun, Modalities, find_modalities, may_have_towers
from .selection import as_patterns


def plan_from_arguments(model: PreTrainedModel, args: Arguments) -> ParallelEngineConfig:
    parallel = args.parallel
    if parallel.chunk_mbs > 1 and "enable_chunk_batch" not in parallel.model_fields_set:
        log.warning_once("chunk_mbs does nothing without enable_chunk_batch=True.")
    options = ShardOptions(
        reshard_after_forward=parallel.reshard_after_forward, shard_placement_fn=parallel.shard_placement_fn
    )
    patterns = parallel.fsdp_modules or _default_units(
        model, examine_head(model), find_modalities(DryRun(model)) if may_have_towers(model) else Modalities()
    )
    return ParallelEngineConfig(
        fully_shard_parallel_size=parallel.fsdp_size,
        fsdp_plan=FSDPPlanConfig(
            apply_modules=dict.fromkeys(patterns, options),
            ignored_modules=tuple(parallel.ignored_modules or ()),
            param_dtype=parallel.param_dtype,
            reduce_dtype=parallel.reduce_dtype,
            num_to_forward_prefetch=parallel.num_to_forward_prefetch,
            num_to_backward_prefetch=parallel.num_to_backward_prefetch,
            cpu_offload=parallel.cpu_offload,
        ),
        tensor_parallel_size=parallel.tp_size,
        tp_plan=TPPlanConfig(
            colwise_parallel=_frozen(parallel.tp_colwise),
            rowwise_parallel=_frozen(parallel.tp_rowwise),
            sequence_parallel=parallel.sequence_parallel,
        ),
        expert_parallel_size=parallel.ep_size,
        expert_fully_shard_parallel_size=parallel.ep_fsdp_size,
        ep_plan=EPPlanConfig(
            apply_modules=_frozen(parallel.ep_modules),
            apply_efsdp_modules=_frozen(parallel.ep_fsdp_modules),
            dispatcher=parallel.ep_dispatcher,
            shard_placement_fn=parallel.efsdp_shard_placement_fn,
        ),
        context_parallel_size=parallel.cp_size,
        cp_plan=CPPlanConfig(context_parallel_type=parallel.cp_type, is_pack=args.model.pack),
        pipeline_parallel_size=parallel.pp_size,
        pp_plan=PPPlanConfig(schedule=parallel.pp_schedule, cuts=_frozen(parallel.pp_cuts)),
        recompute=parallel.recompute,
        recompute_plan=_frozen(parallel.recompute_modules),
        recompute_policy=parallel.recompute_policy,
        activation_offload=parallel.activation_offload,
        chunk_mbs=parallel.chunk_mbs if parallel.enable_chunk_batch else None,
        quantization_plan=_quantization_plan(args.model),
        quantize_frozen=args.model.quantize_frozen,
        compile=args.optimization.compile,
        share_prefixes=args.optimization.share_prefixes,
        timeout=parallel.timeout,
    )


def _quantization_plan(args: ModelArguments) -> QuantizeConfig:
    return QuantizeConfig(
        recipe_name=None if args.quant_recipe_name == "none" else args.quant_recipe_name,
        format=args.quant_format,
        block_size=args.quant_block_size,
        apply_modules=_frozen(args.quant_apply_modules),
        ignored_modules=_frozen(args.quant_ignored_modules),
        quant_converters=_frozen(args.quant_converters),
        enable_fsdp_low_precision_all_gather=args.enable_fsdp_low_precision_all_gather,
        fsdp_low_precision_all_gather_mode=args.fsdp_low_precision_all_gather_mode,
    )


def with_defaults(
    config: ParallelEngineConfig, model: PreTrainedModel, head: Head, modalities: Modalities, device_type: str
) -> ParallelEngineConfig:
    plan = config.fsdp_plan
    modules = plan.apply_modules
    if modules is None:
        modules = dict.fromkeys(_default_units(model, head, modalities), ShardOptions())
    param_dtype = plan.param_dtype or ("fp32" if device_type == "cpu" else "bf16")
    plan = plan.model_copy(update={"apply_modules": modules, "param_dtype": param_dtype})
    recompute_plan = config.recompute_plan
    if config.recompute and recompute_plan is None:
        recompute_plan = as_patterns(model, find_blocks(model))
    return config.model_copy(update={"fsdp_plan": plan, "recompute_plan": recompute_plan})


def _default_units(model: PreTrainedModel, head: Head, modalities: Modalities) -> list[str]:
    """The blocks that every batch runs, and an untied output layer, which is freed as backward starts."""
    patterns = list(as_patterns(model, [n for n in find_blocks(model) if n not in modalities.optional]))
    if (name := head.output_layer) and parameter_aliases(model).get(f"{name}.weight") == (f"{name}.weight",):
        patterns.append(name)
    return patterns


def _frozen(patterns: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if patterns is None else tuple(patterns)
