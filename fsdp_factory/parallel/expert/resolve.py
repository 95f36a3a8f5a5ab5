"""Which experts are sharded by EP, and how each is stored."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.errors import PlanError, Problems, abridge
from fsdp_factory.config.plans import EPPlanConfig, ParallelEngineConfig
from fsdp_factory.config.sizes import Grid, divisors, expert_grid, listed
from fsdp_factory.models.custom_experts import CustomExperts, count_experts, find_custom_experts
from fsdp_factory.models.structure import enclosing, stacked_names
from ..dry_run.run import DryRun
from ..placement import Placement, Split
from ..selection import as_patterns, select_callable
from .shared import find_shared_experts


@dataclass(frozen=True)
class ExpertLayout:
    plan: EPPlanConfig
    grids: dict[str, Grid] = field(default_factory=dict)
    """By module of experts."""
    placements: dict[str, Placement] = field(default_factory=dict)
    """Of their stacked weights."""
    common: tuple[str, ...] = ()
    """Their other parameters, such as a norm after the experts, which every rank needs."""
    customs: dict[str, CustomExperts] = field(default_factory=dict)
    """The modules that bypass the experts interface."""
    shared: dict[str, str] = field(default_factory=dict)
    """By module of experts, the shared ones that can run beside its dispatch."""


def resolve_expert_layout(
    config: ParallelEngineConfig,
    model: PreTrainedModel,
    world: int,
    ignored: Collection[str],
    optional: Collection[str],
    device_type: str,
    dry_run: DryRun,
) -> ExpertLayout:
    """`optional` names the blocks that only some ranks may run."""
    plan, problems = config.ep_plan, Problems()
    if (grid := expert_grid(world, config)) is None:
        return ExpertLayout(plan)
    require_names("experts")
    customs = find_custom_experts(model)
    counts = count_experts(model, customs)
    available = list(counts)
    if not available:
        raise PlanError(
            f"ep_size={grid.degree}, but {type(model).__name__} has no experts with stacked weights. "
            "Use ep_size=1."
        )
    distributed = _select(model, "ep_modules", plan.apply_modules, available, problems)
    if plan.apply_modules is None:
        distributed = [name for name in distributed if not enclosing(name, optional)] or distributed
    sharded = _select(model, "ep_fsdp_modules", plan.apply_efsdp_modules, distributed or available, problems)
    if plan.dispatcher == "mc2" and device_type != "npu":
        problems.append(
            f"ep_dispatcher='mc2' needs an Ascend NPU, not {device_type}. Use 'fused' or 'eager'."
        )
    count = math.gcd(*(counts[name] for name in distributed))
    if count % grid.degree:
        here = divisors(math.gcd(count, grid.world))
        problems.append(
            f"ep_size={grid.degree} does not divide the {count} experts. "
            f"Sizes that do: {listed(divisors(count))}; on these {grid.world} ranks: {listed(here)}."
        )
    grids = {name: grid if name in sharded else grid.unsharded() for name in distributed}
    placements = {
        f"{name}.{leaf}": _placement(tuple(model.get_parameter(f"{name}.{leaf}").shape), own, plan)
        for name, own in grids.items()
        for leaf in _stacked(model.get_submodule(name), name in customs)
    }
    if both := [name for name in placements if name in ignored]:
        problems.append(f"ignored_modules keeps {abridge(both)} whole, and ep_modules shards it. Keep one.")
    problems.raise_if_any()
    inside = (
        name for path in distributed for name, _ in model.get_submodule(path).named_parameters(prefix=path)
    )
    resolved = EPPlanConfig(
        apply_modules=as_patterns(model, distributed),
        apply_efsdp_modules=as_patterns(model, sharded),
        dispatcher=plan.dispatcher or "fused",
        shard_placement_fn=plan.shard_placement_fn,
    )
    common = tuple(name for name in inside if name not in placements)
    shared = dry_run.recall("shared experts", lambda: find_shared_experts(dry_run, distributed))
    customs = {name: customs[name] for name in distributed if name in customs}
    return ExpertLayout(resolved, grids, placements, common, customs, shared)


def _stacked(experts: nn.Module, is_custom: bool) -> list[str]:
    return [name for name, _ in experts.named_parameters()] if is_custom else stacked_names(experts)


def _select(
    model: PreTrainedModel, field: str, patterns: Iterable[str] | None, allowed: list[str], problems: Problems
) -> list[str]:
    if patterns is None:
        return allowed
    names = {name for pattern in patterns for name in select_callable(model, field, pattern, problems)}
    if others := sorted(names.difference(allowed)):
        problems.append(
            f"{field} names {abridge(others)}. It can name: {abridge(as_patterns(model, allowed))}."
        )
    return [name for name in allowed if name in names]


def _placement(shape: tuple[int, ...], grid: Grid, plan: EPPlanConfig) -> Placement:
    # Cutting fewer experts than there are shards on the first dimension would store mostly padding.
    is_uneven = shape[0] // grid.degree % grid.shards != 0
    wants_second = plan.shard_placement_fn == "shard_by_dim_1" if plan.shard_placement_fn else is_uneven
    return Placement.of(shape, grid, Split.even(0, shape[0], grid.degree), wants_second)
