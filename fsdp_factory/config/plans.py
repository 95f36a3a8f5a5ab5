"""Plans: frozen, serialisable, and enough to repeat a run. The engine fills in what is left as None."""

from typing import Literal

from pydantic import ConfigDict

from .arguments import DEFAULT_BLOCK_SIZE, DEFAULT_CHUNK_LOSS_SIZE
from .fields import (
    ContextType,
    Count,
    Dispatcher,
    DTypeName,
    FrozenFormat,
    GatherMode,
    Pattern,
    PipelineSchedule,
    QuantFormat,
    RecomputePolicy,
    Seconds,
    ShardPlacement,
    Size,
    StoredRecipeName,
)
from .strict import StrictModel


class _FrozenPlan(StrictModel):
    model_config = ConfigDict(frozen=True)


class ShardOptions(_FrozenPlan):
    reshard_after_forward: bool = True
    shard_placement_fn: ShardPlacement | None = None


class FSDPPlanConfig(_FrozenPlan):
    apply_modules: dict[Pattern, ShardOptions] | None = None
    """Where patterns overlap, the later one's options win."""
    ignored_modules: tuple[Pattern, ...] = ()
    param_dtype: DTypeName | None = None
    reduce_dtype: DTypeName = "fp32"
    num_to_forward_prefetch: Count = 1
    num_to_backward_prefetch: Count = 1
    cpu_offload: bool = False


class TPPlanConfig(_FrozenPlan):
    colwise_parallel: tuple[Pattern, ...] | None = None
    rowwise_parallel: tuple[Pattern, ...] | None = None
    gathered_parallel: tuple[Pattern, ...] | None = None
    """Layers that are split by output and gather it at once, which is right for any layer but sends more."""
    sequence_parallel: bool = False


class EPPlanConfig(_FrozenPlan):
    apply_modules: tuple[Pattern, ...] | None = None
    apply_efsdp_modules: tuple[Pattern, ...] | None = None
    dispatcher: Dispatcher | None = None
    shard_placement_fn: ShardPlacement | None = None


class CPPlanConfig(_FrozenPlan):
    context_parallel_type: ContextType | None = None
    is_pack: bool = False
    is_varlen: bool = False
    """Whether rows that are neither packed nor split also take varlen attention, where that is faster."""


class PPPlanConfig(_FrozenPlan):
    schedule: PipelineSchedule = "1f1b"
    cuts: tuple[str, ...] | None = None
    """The modules with which the stages after the first begin."""


class QuantizeConfig(_FrozenPlan):
    recipe_name: StoredRecipeName | None = None
    """None trains in high precision."""
    format: QuantFormat = "E4M3"
    block_size: Size = DEFAULT_BLOCK_SIZE
    apply_modules: tuple[Pattern, ...] | None = None
    ignored_modules: tuple[Pattern, ...] | None = None
    quant_converters: tuple[str, ...] | None = None
    enable_fsdp_low_precision_all_gather: bool = True
    fsdp_low_precision_all_gather_mode: GatherMode = "on-demand"


class ParallelEngineConfig(_FrozenPlan):
    version: Literal[1] = 1
    """The format of a stored plan."""
    data_parallel_size: Size | None = None
    """The number of replicas of each shard, which is not the number of distinct batches."""
    fully_shard_parallel_size: Size | None = None
    fsdp_plan: FSDPPlanConfig = FSDPPlanConfig()
    tensor_parallel_size: Size = 1
    tp_plan: TPPlanConfig = TPPlanConfig()
    expert_parallel_size: Size = 1
    expert_fully_shard_parallel_size: Size | None = None
    expert_data_parallel_size: Size | None = None
    """The number of replicas of each expert's shard."""
    ep_plan: EPPlanConfig = EPPlanConfig()
    context_parallel_size: Size = 1
    context_parallel_type: ContextType | None = None
    """The same as `cp_plan`'s. Give either."""
    cp_plan: CPPlanConfig = CPPlanConfig()
    pipeline_parallel_size: Size = 1
    pp_plan: PPPlanConfig = PPPlanConfig()
    recompute: bool = False
    recompute_plan: tuple[Pattern, ...] | None = None
    recompute_policy: RecomputePolicy = "full"
    activation_offload: bool = False
    chunk_mbs: Size | None = None
    """Rows that a block works through at a time. None is all."""
    quantization_plan: QuantizeConfig = QuantizeConfig()
    quantize_frozen: FrozenFormat | None = None
    chunk_loss_size: Size = DEFAULT_CHUNK_LOSS_SIZE
    compile: bool = False
    share_prefixes: bool = False
    timeout: Seconds | None = None
    features: tuple[str, ...] = ()
    """The names of the features that change the model, such as `use_flash_attn`."""
    default_features: tuple[str, ...] = ()
    """Those of them that nobody asked for, and that may find nothing to change."""
