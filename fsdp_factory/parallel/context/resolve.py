"""From a context-parallel plan to a layout that has passed its dry run."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel

from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.errors import PlanError, Problems
from fsdp_factory.config.plans import CPPlanConfig, ParallelEngineConfig
from ..dry_run.run import DryRun
from .check import check_varlen
from .kv_cache_check import check_kv_cache
from .prefix_check import PrefixRules, check_prefixes
from .state import Backbone

DEFAULT_TYPE = "ulysses"
_BY_KV_CACHE = (
    "cp_type does not apply to this model's rows of one document: {why}. Each of the {size} ranks takes one "
    "chunk of every row, and gathers the keys before it for the model's own attention."
)
_WHOLE_DOCUMENTS = (
    "cp_size does not divide the work of {kinds} within a document: one rank runs each whole, and recomputes "
    "it in backward. The other layers are divided."
)


@dataclass(frozen=True)
class ContextLayout:
    plan: CPPlanConfig
    backbone: Backbone | None = None
    """None if the plan neither splits nor packs."""
    warnings: tuple[str, ...] = ()
    dry_run: DryRun | None = field(default=None, compare=False)
    """Set in place of `backbone`, for a packed batch that may still come."""
    packed: Backbone | PlanError | None = field(default=None, compare=False)
    """What serves packed batches, or refuses them, where `backbone` is for KV-cache CP."""
    prefixes: PrefixRules | None = None


def resolve_context_layout(
    config: ParallelEngineConfig, model: PreTrainedModel, dry_run: DryRun
) -> ContextLayout:
    problems = Problems()
    with problems.collect():
        layout = _split_or_packed(config, model, dry_run)
    with problems.collect():
        prefixes = _prefix_rules(model, dry_run) if config.share_prefixes else None
    problems.raise_if_any()
    return replace(layout, prefixes=prefixes)


def _prefix_rules(model: PreTrainedModel, dry_run: DryRun) -> PrefixRules:
    require_names("attention")
    try:
        return dry_run.recall("prefixes", lambda: check_prefixes(dry_run))
    except PlanError as error:
        raise PlanError(
            f"share_prefixes=True cannot be used with {type(model).__name__}: {error}. Leave it out."
        ) from error


def _split_or_packed(config: ParallelEngineConfig, model: PreTrainedModel, dry_run: DryRun) -> ContextLayout:
    size = config.context_parallel_size
    own = config.context_parallel_type
    plans = config.cp_plan.context_parallel_type
    if own and plans and own != plans:
        raise PlanError(f"context_parallel_type={own!r}, but cp_plan has {plans!r}. Leave one of them out.")
    plan = config.cp_plan.model_copy(update={"context_parallel_type": own or plans or DEFAULT_TYPE})
    uses = {f"cp_size={size}": "cp_size=1"} if size > 1 else {}
    if plan.is_pack:
        uses["pack=True"] = "pack=False, and give each document its own padded row"
    if not uses:
        return ContextLayout(plan, dry_run=dry_run)
    require_names("attention")
    try:
        backbone = dry_run.recall("varlen", lambda: check_varlen(dry_run))
    except PlanError as error:
        why = str(error)
        by_kv_cache = dry_run.recall("KV cache", lambda: check_kv_cache(dry_run, why)) if size > 1 else None
        if by_kv_cache:
            del uses[f"cp_size={size}"]
        if not uses:
            return ContextLayout(plan, by_kv_cache, (_BY_KV_CACHE.format(size=size, why=why),), packed=error)
        raise PlanError(
            *(
                f"{use} cannot be used with {type(model).__name__}: {error}. Use {fix}."
                for use, fix in uses.items()
            )
        ) from error
    warnings = []
    if backbone.mixers and size > 1:
        kinds = kinds_of(model, backbone.mixers.modules)
        why = f"{kinds} mixes tokens outside transformers' attention interface"
        if by_kv_cache := dry_run.recall("KV cache", lambda: check_kv_cache(dry_run, why)):
            return ContextLayout(
                plan, by_kv_cache, (_BY_KV_CACHE.format(size=size, why=why),), packed=backbone
            )
        warnings.append(_WHOLE_DOCUMENTS.format(kinds=kinds))
    warnings += [
        f"cp_type='ulysses' cannot give {heads} attention heads evenly to {size} ranks, so some will wait. "
        "'ring' and 'kvallgather' do not go by heads."
        for heads in sorted(count // config.tensor_parallel_size for count in backbone.heads)
        if plan.context_parallel_type == "ulysses" and heads % size
    ]
    return ContextLayout(plan, backbone, tuple(warnings))


def kinds_of(model: PreTrainedModel, names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(type(model.get_submodule(name)).__name__ for name in names))
