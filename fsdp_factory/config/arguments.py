"""What a user asks for. Plans (`plans.py`) are what that comes to for one model on one cluster."""

import dataclasses
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, Field

from fsdp_factory._base import log
from fsdp_factory._base.errors import TOKEN_SHAPE, PlanError, Problems
from . import mindspeed
from .fields import (
    NOT_A_SWITCH,
    OR_A_SWITCH,
    AttentionName,
    Bytes,
    ContextType,
    Count,
    Dispatcher,
    DTypeName,
    FrozenFormat,
    GatherMode,
    Location,
    Names,
    OptimizerName,
    Patterns,
    PeftSettings,
    PipelineSchedule,
    QuantFormat,
    RecipeName,
    RecomputePolicy,
    Seconds,
    ShardPlacement,
    Size,
    Token,
)
from .places import Problem, under
from .strict import StrictModel, page

DEFAULT_SEED = 42
DEFAULT_FRAMEWORK = "pytorch"
HIGHEST_LEVEL = 2
DEFAULT_CHUNK_LOSS_SIZE = 1024
DEFAULT_BLOCK_SIZE = 32

_STRAY_TOKEN = re.compile(rf"{TOKEN_SHAPE}|\b(?:hf|ms|om)_hub_token[\s:=']")


class Section(StrictModel):
    section: ClassVar[str]
    foreign: ClassVar[mindspeed.ForeignFields]

    if not TYPE_CHECKING:

        def __init__(self, /, **values: Any) -> None:
            problems = Problems()
            ours = self._screen(values, problems)
            with problems.collect():
                super().__init__(**ours)
            problems.raise_if_any()
            _report([name for name in values if name in self.foreign])

    @classmethod
    def _screen(cls, values: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
        """Splits off what MindSpeed-LLM knows and we do not, and lets nulls fall back to the defaults."""
        given = _without_nulls(values)
        cls.foreign.check_switches(given, problems)
        ours = {}
        for name, value in values.items():
            if name in cls.foreign:
                continue
            home = next((other for other in SECTIONS if name in other.model_fields), None)
            if home and name not in cls.model_fields:
                refusal = f"{name} belongs in the {home.section} arguments, not in {cls.section}."
                problems.append(Problem(refusal, name))
            elif home and name != "hf_hub_token" and _holds_a_token(value):
                refusal = f"{name} holds a Hub token, which would be shown and saved. Use model.hf_hub_token."
                problems.append(Problem(refusal, name))
            elif name in given or name not in cls.model_fields:
                ours[name] = value
        return ours


class ModelArguments(Section):
    """Which model to build, and where its weights come from."""

    section = "model"
    foreign = mindspeed.MODEL

    model_name_or_path: Location
    """A Hugging Face Hub id or a local folder."""
    model_id: str | None = None
    """A `ModelRegistry` id, or a `model_type`: the checkpoint's, or what an unknown one is built as."""
    task: str | None = None
    """The head to build, such as `causal-lm` or `sequence-classification`. Default: the checkpoint's own."""
    init_model_with_meta_device: bool = True
    """Shard first, then read only this rank's slices. If false, every rank loads the whole model first."""
    train_from_scratch: bool = False
    """Use the config alone, with weights drawn from `seed`."""
    seed: Count = DEFAULT_SEED
    """Seeds new weights and the order of `engine.dataloader`."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those in the model's config."""
    vocab_size: Size | None = None
    """Grow or cut the vocabulary. New rows start at the mean of the old ones."""
    attn_implementation: AttentionName | None = None
    """As in transformers: `sdpa`, `eager`, `flash_attention_2`."""
    pack: bool = False
    """Check at once that the model can keep packed documents apart, and have `engine.dataloader` pack."""
    peft_config: PeftSettings | None = None
    """A PEFT config, its dict (LoRA unless it has a `peft_type`), or a saved adapter's folder. For several
    adapters, a dict of configs by name."""
    freeze_modules: Patterns | None = None
    """Modules that are not trained, and so are stored in `param_dtype`."""
    quantize_frozen: FrozenFormat | None = None
    """`nf4` or `int8`: how the frozen linear layers and experts of the blocks are stored and gathered."""
    quant_recipe_name: RecipeName | None = None
    """FP8 training: `mxfp8`, `mxfp8-32x32`, `float8`, `float8-rowwise` or `hif8_pertensor`."""
    quant_format: QuantFormat = "E4M3"
    """`E4M3`, `E5M2` or `HIF8`, for the operands whose format the recipe leaves open."""
    quant_block_size: Size = DEFAULT_BLOCK_SIZE
    """Values that share a scale in the MX recipes."""
    quant_apply_modules: Annotated[Patterns, Field(min_length=1)] | None = None
    """Modules in which layers are converted. Default: the model's blocks."""
    quant_ignored_modules: Patterns | None = None
    """Modules in which none is. Default: `*lm_head`, `*gate` and `*router`."""
    quant_converters: Names | None = None
    """The kinds of layer to convert. Default: the recipe's, for linear layers and, off CUDA, experts."""
    enable_fsdp_low_precision_all_gather: bool = True
    """Gather converted weights in FP8."""
    fsdp_low_precision_all_gather_mode: GatherMode = "on-demand"
    """`on-demand` gathers the copy of a weight that the pass needs; `all` gathers both passes' copies."""
    trust_remote_code: bool = False
    """Run model code that comes with the checkpoint."""
    model_revision: str = "main"
    """A branch, tag or commit on the Hub."""
    cache_dir: Location | None = None
    """Where Hub downloads are kept."""
    hf_hub_token: Token | None = Field(default=None, exclude=True)
    """For gated and private models. Never printed or saved."""


class AutoArguments(StrictModel):
    """The step for which the planner chooses a layout. `train` takes it from the data and the training."""

    seq_len: Size | None = None
    """Tokens in the longest row."""
    batch_size: Size | None = None
    """Rows in a step, over all ranks."""
    micro_batch: Size | None = None
    """Rows in a micro-batch of each data rank. Default: the planner's choice."""
    micro_batches: Size | None = None
    """How many of those a step has. Default: as many as `batch_size` takes."""
    images: Count = 0
    """In each row. Their tokens are among those of `seq_len`."""
    image_size: Size | None = None
    """Pixels on a side, for a model that takes any size. Default: 896."""
    memory: Bytes | None = None
    """What the tensors of one rank may take, as in `64GiB`. Default: 90% of what is free."""
    optimizer: OptimizerName | None = None
    """As in `engine.optimizer`. Default: `torch.optim.AdamW` with its defaults, which needs the most."""
    reference: bool = False
    """Leave room for a frozen copy of the model."""
    full_logits: bool = False
    """Leave room for the logits that `model(**batch)` returns. `forward_backward` holds none."""
    pairs: bool = False
    """Each row stands for two sequences, as a chosen and a rejected answer do."""


def step_with(step: AutoArguments | None, **known: object) -> AutoArguments:
    """What is not None takes the place of what was given."""
    given = step.model_dump(exclude_unset=True) if step else {}
    return AutoArguments(**given | _without_nulls(known))


class ParallelArguments(Section):
    """How the model is spread over the ranks."""

    section = "parallel"
    foreign = mindspeed.PARALLEL

    fsdp_size: Size | None = None
    """Ranks over which one weight is stored. Default: world / tp. A smaller divisor gives replicas."""
    fsdp_modules: Annotated[Patterns, Field(min_length=1)] | None = None
    """Modules that are gathered one at a time. Default: the model's blocks and an untied output layer."""
    ignored_modules: Patterns | None = None
    """Modules that every rank stores whole. Their gradients are still averaged."""
    reshard_after_forward: bool = True
    """Free a gathered module between its forward and backward. False trades memory for fewer gathers."""
    shard_placement_fn: ShardPlacement | None = None
    """The dimension on which the weights of `fsdp_modules` are cut. Default: the first."""
    param_dtype: DTypeName | None = None
    """The compute dtype. Default: bf16 on an accelerator, fp32 on CPU. Trainable weights stay in fp32."""
    reduce_dtype: DTypeName = "fp32"
    """The dtype in which gradients are summed across ranks."""
    num_to_forward_prefetch: Count = 1
    """How many of the following blocks to gather ahead in forward."""
    num_to_backward_prefetch: Count = 1
    """How many of the preceding blocks to gather ahead in backward."""
    cpu_offload: bool = False
    """Keep shards, their gradients and so the optimizer's state in host memory."""
    recompute: bool = False
    """Drop activations in forward and compute them again in backward."""
    recompute_modules: Annotated[Patterns, Field(min_length=1)] | None = None
    """What `recompute` applies to. Default: the model's blocks."""
    recompute_policy: RecomputePolicy = "full"
    """`selective` keeps the results of matmuls and attention, and computes again only what lies between."""
    activation_offload: bool = False
    """Hold what recomputation keeps in host memory."""
    enable_chunk_batch: bool = False
    """Each block works through slices of a batch's rows, which share its gather and are recomputed apart."""
    chunk_mbs: Size = 1
    """Rows in such a slice."""
    tp_size: Size = 1
    """Ranks that split each matmul, and so share a batch."""
    tp_colwise: Patterns | None = None
    """Linear layers that are split by output. Default: read from the model."""
    tp_rowwise: Patterns | None = None
    """Linear layers that are split by input, fed by `tp_colwise`. Default: read from the model."""
    sequence_parallel: bool = False
    """With `tp_size`, also split the sequence between attention and MLP layers, which saves activations."""
    cp_size: Size = 1
    """Ranks that split a batch's tokens, and so share a batch."""
    cp_type: ContextType = "ulysses"
    """How attention reaches the tokens of other ranks: `ulysses`, `ring` or `kvallgather`."""
    ep_size: Size = 1
    """Ranks over which the experts are sharded."""
    ep_fsdp_size: Size | None = None
    """Ranks over which one expert is stored. Default: world / ep. A smaller divisor gives replicas."""
    ep_modules: Annotated[Patterns, Field(min_length=1)] | None = None
    """The modules of experts for EP to shard. Default: all."""
    ep_fsdp_modules: Patterns | None = None
    """Those of `ep_modules` that `ep_fsdp_size` applies to; the rest are not sharded. Default: all."""
    ep_dispatcher: Dispatcher | None = None
    """`eager` loops over the experts; `fused`, the default, groups their matmuls; `mc2` is for Ascend."""
    efsdp_shard_placement_fn: ShardPlacement | None = None
    """The dimension on which experts' weights are cut. Default: the first if it divides, else the second."""
    pp_size: Size = 1
    """Ranks that each hold some of the layers, and so share a batch. The other sizes divide world / pp."""
    pp_schedule: PipelineSchedule = "1f1b"
    """`interleaved` gives each rank two stages, which halves the idle time and doubles what is sent."""
    pp_cuts: Names | None = None
    """The modules with which the stages after the first begin. Default: those that balance the work."""
    timeout: Seconds | None = None
    """Seconds that a rank waits for the others before it gives up. Default: the process group's own."""
    auto: Annotated[AutoArguments | None, OR_A_SWITCH] = None
    """Has the planner choose the sizes and switches that are not given."""

    def dp_size(self, world_size: int) -> int:
        return max(world_size // (self.tp_size * self.cp_size * self.pp_size), 1)


class OptimizationArguments(Section):
    """Choices that change speed and memory but not the result."""

    section = "optimization"
    foreign = mindspeed.OPTIMIZATION

    chunk_loss_size: Size | None = None
    """Tokens whose logits exist at one time in `forward_backward`. Default: 4096 on CUDA, else 1024."""
    compile: bool = False
    """Compile each block with `torch.compile`, for training. One set of graphs serves all lengths."""
    share_prefixes: bool = False
    """Rows and packed documents of a micro-batch that begin alike compute those tokens once."""
    use_fused_rmsnorm: bool | None = None
    """Compute RMS norms with one kernel. Default, as for the next four: on for an accelerator."""
    use_fused_rotary_pos_emb: bool | None = None
    """Apply rotary position embeddings with a fused kernel."""
    use_fused_swiglu: bool | None = None
    """Fuse the SiLU gate of MLPs and experts."""
    use_flash_attn: bool | None = None
    """Use fused attention that skips what causality, a window, padding or packing hides."""
    moe_grouped_gemm: bool | None = None
    """Use grouped GEMMs and fused token permutation for experts that `ep_size` does not shard."""
    optimization_level: Annotated[int, Field(ge=0, le=HIGHEST_LEVEL), NOT_A_SWITCH] = HIGHEST_LEVEL
    """0 to 2. Features of a higher level stay off, so 0 turns off the five kernel switches above."""
    ai_framework: str = DEFAULT_FRAMEWORK
    """The factory that `AutoModelFactory` forwards to."""


SECTIONS: tuple[type[Section], ...] = (ModelArguments, ParallelArguments, OptimizationArguments)
SECTION_NAMES = tuple(cls.section for cls in SECTIONS)


class Arguments(NamedTuple):
    model: ModelArguments
    parallel: ParallelArguments
    optimization: OptimizationArguments

    def _repr_html_(self) -> str:
        return page(*self)

    @classmethod
    def parse(
        cls, model: object, parallel: object = None, optimization: object = None, beside: Iterable[str] = ()
    ) -> Self:
        """Checks all three, each given as our class, a dict, a dataclass, a Namespace or None.

        The model's may be just its name or folder.

        `beside` names what the caller has already passed over, so that one log line covers it all.
        """
        if isinstance(model, str | os.PathLike):
            model = {"model_name_or_path": os.fspath(model)}
        problems = Problems()
        parsed: list[Any] = []
        passed_over = list(beside)
        for section, given in zip(SECTIONS, (model, parallel, optimization), strict=True):
            own = Problems()
            with own.collect():
                values = as_dict(given, section)
                passed_over += [name for name in values if name in section.foreign]
                section.foreign.check_switches(_without_nulls(values), own)
                parsed.append(section(**{k: v for k, v in values.items() if k not in section.foreign}))
            problems += under(section.section, own)
        problems.raise_if_any()
        _report(passed_over)
        return cls(*parsed)


def as_dict(given: object, section: type[Section]) -> dict[str, Any]:
    if given is None:
        return {}
    if isinstance(given, section):  # what was left at its default stays open to the planner
        defaults = section.model_fields
        return {
            name: value
            for name, value in given
            if name in given.model_fields_set
            or name not in defaults
            or value != defaults[name].get_default(call_default_factory=True)
        }
    if isinstance(given, Mapping | BaseModel):
        return {str(name): value for name, value in dict(given).items()}
    if isinstance(given, Namespace | SimpleNamespace):
        return vars(given)
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        return {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    raise PlanError(
        f"the {section.section} arguments must be a {section.__name__}, a dict, a dataclass or a Namespace, "
        f"not a {type(given).__name__}."
    )


def _holds_a_token(value: object) -> bool:
    """As when a slip of the indentation or of the dashes makes it part of the field before."""
    try:
        return bool(_STRAY_TOKEN.search(repr(value)))
    except (ValueError, RecursionError):  # what cannot be printed cannot leak
        return False


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if value is not None and not (isinstance(value, str) and value in ("None", "null"))
    }


def _report(passed_over: list[str]) -> None:
    if passed_over := [name for name in passed_over if name not in mindspeed.OPTIMIZATION.kernels]:
        log.info(f"Passing over settings that have no effect here: {', '.join(passed_over)}.")
