"""Resolving a plan against a model. Needs a world size but no weights, device or process group."""

from collections.abc import Mapping
from dataclasses import dataclass

from transformers import PreTrainedModel

from ..config.arguments import OptimizationArguments, ParallelArguments
from ..config.patterns import ModulePattern, generalize
from ..config.plans import FSDPPlanConfig, ParallelEngineConfig, ShardOptions
from ..config.sizes import Sizes, resolve_sizes
from ..errors import Problems
from ..models.configuration import all_configs
from ..models.head import Head, examine_head
from ..models.structure import ancestors, enclosing, find_blocks, parameter_aliases
from .placement import Placement
from .selection import no_match, select, select_callable
from .units import Unit, form_units


@dataclass(frozen=True)
class Layout:
    """Everything that the passes apply. Modules and parameters go by their names in the model."""

    config: ParallelEngineConfig
    """The plan, with nothing left open."""
    sizes: Sizes
    head: Head
    units: dict[str, Unit]
    replicated: tuple[str, ...]
    """Parameters outside FSDP: the ignored ones, and scalars, which it cannot hold."""
    placements: dict[str, Placement]
    recomputed: tuple[str, ...]
    warnings: tuple[str, ...]


def plan_from_arguments(
    model: PreTrainedModel, parallel: ParallelArguments, optimization: OptimizationArguments
) -> ParallelEngineConfig:
    options = ShardOptions(
        reshard_after_forward=parallel.reshard_after_forward, shard_placement_fn=parallel.shard_placement_fn
    )
    patterns = parallel.fsdp_modules or _default_units(model, examine_head(model))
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
        recompute=parallel.recompute,
        recompute_plan=tuple(parallel.recompute_modules) if parallel.recompute_modules else None,
        chunk_loss_size=optimization.chunk_loss_size,
    )


def resolve_layout(
    config: ParallelEngineConfig, model: PreTrainedModel, world_size: int, device_type: str
) -> Layout:
    """Raises one `PlanError` with all that is wrong with the plan."""
    problems = Problems()
    sizes = Sizes(replicas=1, fsdp=world_size)
    with problems.collect():
        sizes = resolve_sizes(world_size, config.fully_shard_parallel_size, config.data_parallel_size)
    head = examine_head(model)
    config = _complete(config, model, sizes, head, device_type)
    plan = config.fsdp_plan
    chosen = {
        name: options
        for pattern, options in (plan.apply_modules or {}).items()
        for name in select_callable(model, "fsdp_modules", pattern, problems)
    }
    recomputed = _recomputed(config, model, problems)
    if world_size > 1:
        _refuse_layerdrop(model, problems)
    problems.raise_if_any()

    ignored = {pattern: select(model, pattern) for pattern in plan.ignored_modules}
    replicated = _replicated(model, {name for names in ignored.values() for name in names})
    placements = {
        name: Placement(tuple(parameter.shape))
        if name in replicated
        else _sharded(tuple(parameter.shape), sizes.fsdp, chosen.get(enclosing(name, chosen)))
        for name, parameter in model.named_parameters()
    }
    return Layout(
        config=config,
        sizes=sizes,
        head=head,
        units=form_units(model, chosen, set(replicated)),
        replicated=replicated,
        placements=placements,
        recomputed=recomputed,
        warnings=tuple(f"ignored_modules: {no_match(model, p)}" for p, names in ignored.items() if not names),
    )


def _complete(
    config: ParallelEngineConfig, model: PreTrainedModel, sizes: Sizes, head: Head, device_type: str
) -> ParallelEngineConfig:
    plan = config.fsdp_plan
    modules: Mapping[str, ShardOptions] | None = plan.apply_modules
    if modules is None:
        modules = dict.fromkeys(_default_units(model, head), ShardOptions())
    param_dtype = plan.param_dtype or ("fp32" if device_type == "cpu" else "bf16")
    recompute_plan = config.recompute_plan
    if config.recompute and recompute_plan is None:
        recompute_plan = tuple(_block_patterns(model))
    return config.model_copy(
        update={
            "data_parallel_size": sizes.replicas,
            "fully_shard_parallel_size": sizes.fsdp,
            "fsdp_plan": plan.model_copy(update={"apply_modules": modules, "param_dtype": param_dtype}),
            "recompute_plan": recompute_plan,
        }
    )


def _block_patterns(model: PreTrainedModel) -> list[str]:
    """One pattern for each list of blocks, or their names where the list holds other modules too."""
    blocks = find_blocks(model)
    patterns = []
    for pattern in generalize(blocks):
        members = ModulePattern(pattern).select(blocks)
        patterns += [pattern] if select(model, pattern) == members else members
    return patterns


def _default_units(model: PreTrainedModel, head: Head) -> list[str]:
    """The blocks, and the output layer if it can stand alone: it is then freed as soon as backward starts."""
    patterns = _block_patterns(model)
    if name := head.output_layer:
        is_untied = parameter_aliases(model).get(f"{name}.weight") == (f"{name}.weight",)
        # With a bias its output is a view, on which FSDP's hooks do not survive an in-place step.
        if is_untied and model.get_submodule(name).bias is None:
            patterns.append(name)
    return patterns


def _recomputed(config: ParallelEngineConfig, model: PreTrainedModel, problems: Problems) -> tuple[str, ...]:
    if not config.recompute:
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


def _replicated(model: PreTrainedModel, ignored: set[str]) -> tuple[str, ...]:
    return tuple(
        name
        for name, tied in parameter_aliases(model).items()
        if model.get_parameter(name).ndim == 0 or any(not ignored.isdisjoint(ancestors(n)) for n in tied)
    )


def _sharded(shape: tuple[int, ...], shards: int, options: ShardOptions | None) -> Placement:
    # FSDP can cut unevenly only on the first dimension.
    wants_second = options is not None and options.shard_placement_fn == "shard_by_dim_1"
    return Placement(shape, shards, dim=int(wants_second and len(shape) > 1 and shape[1] % shards == 0))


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
