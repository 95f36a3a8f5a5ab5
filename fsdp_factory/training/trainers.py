"""What any `transformers.Trainer` must be checked for, and what a stock one would get wrong."""

from contextlib import nullcontext
from typing import Any

from .._compat.names import require_names
from .._compat.trainers import accumulate_within, use_one_device
from ..config.plans import ParallelEngineConfig
from ..errors import Problems
from ..parallel.mesh import Mesh

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
"""Those that treat each element by itself, and so do the same to a shard as to the whole."""
_UNFIT = {
    "fsdp": "the model is sharded already",
    "deepspeed": "the model is sharded already",
    "parallelism_config": "sizes belong in the parallel arguments",
    "fp16": "create the model with param_dtype='fp16' instead",
    "fp16_full_eval": "it would cast the stored weights",
    "bf16_full_eval": "it would cast the stored weights",
    "auto_find_batch_size": "ranks run out of memory at different times",
    "use_liger_kernel": "it would replace layers that are split",
    "torch_compile": "create the model with compile=True instead",
}
_USE_THE_MIXIN = (
    "Use fsdp_factory.integrations.ParallelTrainer, or `class Mine(ParallelTrainerMixin, {name})`"
)


def check_trainer(trainer: Any, mesh: Mesh) -> Problems:
    args, world, device = trainer.args, mesh.sizes.world, mesh.device
    problems = Problems(
        f"the training arguments' {name}={getattr(args, name)!r} cannot be used: {reason}."
        for name, reason in _UNFIT.items()
        if getattr(args, name)
    )
    if (args.world_size, args.device.type) != (world, device.type):
        problems.append(
            f"the trainer sees {args.world_size} rank(s) on {args.device.type}, and the model is on "
            f"{world} on {device.type}. Start with torchrun, and set use_cpu={device.type == 'cpu'} in the "
            "training arguments."
        )
    if args.optim not in _OPTIMIZERS:
        problems.append(f"optim={args.optim.value!r} needs whole weights. Use {', '.join(_OPTIMIZERS)}.")
    use_one_device(args)
    return problems


def admit_stock_trainer(config: ParallelEngineConfig, mesh: Mesh, trainer: Any) -> None:
    require_names("trainer")
    args, name = trainer.args, type(trainer).__name__
    problems, fix = check_trainer(trainer, mesh), _USE_THE_MIXIN.format(name=name)
    sizes = {
        "tp_size": config.tensor_parallel_size,
        "cp_size": config.context_parallel_size,
        "ep_size": config.expert_parallel_size,
    }
    uses = [f"{field}={size}" for field, size in sizes.items() if size > 1]
    if config.fsdp_plan.param_dtype == "fp16":
        uses.append("param_dtype='fp16'")
    if uses:
        problems.append(f"a stock {name} would train wrongly with {' and '.join(uses)}. {fix}.")
    elif args.save_strategy != "no" and not args.save_only_model:
        problems.append(
            f"a stock {name} would save only rank 0's part of the optimizer. {fix}; or set "
            "save_only_model=True or save_strategy='no'."
        )
    problems.raise_if_any()
    accumulate_within(trainer, nullcontext)
