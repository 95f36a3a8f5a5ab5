"""The `training` section of a run file, and the tokenizer's fields in its `model` section."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from fsdp_factory._base.errors import PlanError
from . import mindspeed
from .arguments import DEFAULT_SEED, Section
from .fields import ANY_CASE, NOT_A_SWITCH, Amount, Count, Location, Size, comma_separated

DEFAULT_EPOCHS = 3
DEFAULT_MICRO_BATCH = 8

_Words = Annotated[list[str], BeforeValidator(comma_separated)]
_Fraction = Annotated[Amount, Field(lt=1)]
_Step = Annotated[int, Field(ge=-1, lt=2**63), NOT_A_SWITCH]
_Optimizer = Literal["adamw", "fused_adamw", "adamw_8bit", "adafactor", "muon"]


class TokenizerArguments(Section):
    """Further fields of the `model` section, which `fsdp-factory train` alone reads."""

    section = "model"
    foreign = mindspeed.TOKENIZER

    tokenizer_name_or_path: Location | None = None
    """A Hub id or a folder. Default: the model's."""
    split_special_tokens: bool = False
    """Tokenize special tokens as ordinary text. Not with a chat template, whose own would be split too."""
    add_tokens: _Words | None = None
    """New tokens. The model's vocabulary grows if it has no room for them."""
    add_special_tokens: _Words | None = None
    """New special tokens."""
    resize_vocab: bool = False
    """Grow the model's vocabulary to the tokenizer's."""


class Batching(NamedTuple):
    micro_batch: int
    accumulation: int
    dp_size: int

    @property
    def rows(self) -> int:
        """In a step, over all ranks."""
        return self.micro_batch * self.accumulation * self.dp_size


class TrainArguments(Section):
    """How `fsdp-factory train` trains, and what it writes."""

    section = "training"
    foreign = mindspeed.TRAINING

    output_dir: Location
    """Gets the model, the checkpoints and the metrics."""
    overwrite_output_dir: bool = False
    """Replace a finished run, or one with other settings. One that was interrupted still goes on."""
    resume_from_checkpoint: bool | Location | None = Field(default=None, union_mode="left_to_right")
    """A checkpoint's folder. True also goes on with a finished run, and false never does with any."""
    stage: Annotated[Literal["pt", "sft", "dpo"], ANY_CASE] = "sft"
    """Pre-training on text, supervised fine-tuning, or direct preference optimization."""
    seed: Annotated[Count, Field(lt=2**32)] = DEFAULT_SEED
    """Seeds the order of data and dropout, and new weights unless `model.seed` is given."""
    deterministic: bool = False
    """Ask torch and HCCL for repeatable kernels, which are slower."""
    num_train_epochs: Annotated[Amount, Field(gt=0)] | None = None
    """Default: 3, or as many as `max_steps` takes. If both are given, the first that is reached ends it."""
    max_steps: _Step = -1
    """If positive, the number of steps, and the length of the schedule."""
    global_batch_size: Size | None = None
    """Rows in a step, over all ranks. With it, the losses do not depend on the ranks or the layout."""
    per_device_train_batch_size: Size | None = None
    """Rows in a micro-batch of each data rank. Default: 8, or the most up to 8 that fit the global batch."""
    gradient_accumulation_steps: Size | None = None
    """Micro-batches in a step. Default: 1, or what `global_batch_size` takes."""
    disable_shuffling: bool = False
    """Keep the order of the files."""
    dataloader_drop_last: bool = False
    """Drop an epoch's last step if it is short."""
    optimizer: Annotated[_Optimizer, ANY_CASE] = "adamw"
    """As in `engine.optimizer`. `fused_adamw` is `adamw`, which is fused wherever it can be."""
    lr: Amount = 1e-5
    """The peak learning rate."""
    min_lr: Amount = 1e-6
    """Where the cosine ends, unless `lr` is lower."""
    lr_scheduler_type: Annotated[Literal["cosine", "linear", "constant"], ANY_CASE] = "cosine"
    """After the warm-up. `linear` ends at zero."""
    warmup_ratio: Annotated[Amount, Field(le=1)] = 0.03
    """The share of steps, rounded down, in which the rate rises from zero."""
    weight_decay: Amount = 0.01
    """For all parameters, norms and biases too."""
    adam_beta1: _Fraction = 0.9
    """The decay of the first moment."""
    adam_beta2: _Fraction = 0.95
    """The decay of the second."""
    adam_epsilon: Amount = 1e-8
    """Added to the denominator."""
    max_grad_norm: Amount = 1.0
    """Clip at this norm of the whole gradient. 0 does not clip."""
    router_aux_loss_coef: Amount | None = None
    """The weight of the routers' balance loss. Default: the model's, if it has `output_router_logits` on."""
    indexer_loss_coeff: Amount | None = None
    """Refused above 0 for a model with sparse attention: transformers has no loss for its indexer."""
    mtp_loss_scaling_factor: Amount | None = None
    """Refused above 0 for a model with multi-token prediction, whose heads transformers does not build."""
    pref_beta: Annotated[Amount, Field(gt=0)] = 0.1
    """DPO's beta."""
    pref_loss: Annotated[Literal["sigmoid", "hinge", "ipo"], ANY_CASE] = "sigmoid"
    """DPO's loss."""
    save_steps: Count = 500
    """Steps between checkpoints, with one after the last. 0 is never."""
    save_epochs: Count = 1
    """Epochs between checkpoints. 0 is never. Pre-training and streams count steps alone."""
    save_total_limit: Count = 3
    """Checkpoints that are kept. 0 keeps all."""
    save_only_model: bool = False
    """Checkpoints are Hugging Face files, from which no run can go on."""
    save_async: bool = False
    """Write checkpoints in the background."""
    save_hf_weights: bool = True
    """Write the model and the tokenizer at the end."""
    eval_steps: Size | None = None
    """Steps between evaluations, with one after the last. Default: with each checkpoint."""
    per_device_eval_batch_size: Size | None = None
    """Default: as in training."""
    logging_steps: Size = 1
    """Steps between rows of `metrics.jsonl`. A step that is saved gets one too."""
    report_to: _Words | None = None
    """The Trainer's trackers, such as `tensorboard` and `wandb`."""
    run_name: str | None = None
    """The name that they show."""
    dataloader_num_workers: Count = 0
    """Processes that collate batches, for each rank."""
    dataloader_prefetch_factor: Size | None = None
    """Batches that each has ready."""
    dataloader_pin_memory: bool = True
    """Put batches in pinned memory."""
    dataloader_persistent_workers: bool = False
    """Keep the processes between epochs."""
    profile: bool = False
    """Write a trace, as `engine.profile` does."""
    profile_step_start: Count = 0
    """The steps before it."""
    profile_step_end: _Step = -1
    """The step after which it ends. -1 is the last."""
    profile_ranks: Annotated[list[_Step], BeforeValidator(comma_separated)] = Field(default=[-1])
    """The ranks that write one. -1 is all."""
    profile_save_path: Location = "./profile"
    """The folder for it."""

    def batching(self, dp_size: int) -> Batching:
        rows, micro_batch = self.global_batch_size, self.per_device_train_batch_size
        accumulation = self.gradient_accumulation_steps
        if rows is None:
            return Batching(micro_batch or DEFAULT_MICRO_BATCH, accumulation or 1, dp_size)
        own = max(rows // dp_size, 1)
        if micro_batch is None:
            fitting = max(size for size in range(1, DEFAULT_MICRO_BATCH + 1) if own % size == 0)
            micro_batch = max(own // accumulation, 1) if accumulation else fitting
        found = Batching(micro_batch, accumulation or max(own // micro_batch, 1), dp_size)
        if found.rows != rows:
            raise PlanError(
                f"global_batch_size={rows} must be {dp_size} data rank(s) x per_device_train_batch_size x "
                f"gradient_accumulation_steps. The nearest is {dp_size} x {found.micro_batch} x "
                f"{found.accumulation} = {found.rows}."
            )
        return found
