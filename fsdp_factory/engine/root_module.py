"""What the model shows to code that does not know that it is sharded: trainers, PEFT, accelerate."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

from fsdp_factory._base.chain import Forward, chain, existing_chain, naming_conflicts
from fsdp_factory._base.compat.hf_models import under_own_name
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.compat.trainers import (
    DEVICE_MAP,
    SHARDED_FLAG,
    accumulate_within,
    asking_trainer,
    reads_sharded_head,
    use_one_device,
)
from fsdp_factory._base.errors import PlanError, Problems
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.adapters.wrappers import inner_model, is_peft_model
from fsdp_factory.parallel.fsdp.lifecycle import FullySharded
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.runtime.watchdog import on_all_ranks

_ATTRIBUTE = "_fsdp_factory_root"
_UNRESIZABLE = "a sharded model cannot be resized. Give vocab_size in the model arguments instead."
_UNMERGEABLE = (
    "a sharded model keeps its adapter apart. Use model.save_pretrained(folder, merge=True) for a merged "
    "model, or model.disable_adapter() to run without it."
)
_ONE_ADAPTER = (
    "a sharded model cannot get another adapter. Give its config or folder as peft_config in the model "
    "arguments. For a reference model, create a second one with freeze_modules=['*']."
)


class _Root:
    """Keeps the root's wrappers around any forward that it is given later, as by accelerate and TRL."""

    def __init__(self, model: Any, sharded: FullySharded, admit_trainer: Callable[[Any], None]) -> None:
        self._model, self.sharded, self.admit_trainer = model, sharded, admit_trainer
        self.own_call = type(model).__call__
        self._later: Forward | None = None
        self._inside_later: Forward | None = None
        self._chain = chain(model)
        self._chain.wrap("reentry", self._reenter)
        self._chain.wrap("later", self._run_later)
        self._guarded = [own for own in map(existing_chain, model.modules()) if own and own.essential]

    @contextmanager
    def around_call(self) -> Iterator[None]:
        for own in self._guarded:
            own.guard()
        attributes, ours = vars(self._model), self._chain.installed
        if ours is None or (later := attributes.get("forward")) is ours:
            yield
            return
        # A new object, to tell whether a forward that serves one call has taken itself away, as TRL's does.
        attributes["forward"] = lent = functools.wraps(ours)(functools.partial(ours))
        try:
            with overridden(self, "_later", later):
                yield
        finally:
            if attributes.get("forward") is lent:
                attributes["forward"] = later or ours

    def _reenter(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return (self._inside_later or forward)(*args, **kwargs)

    def _run_later(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._later is None:
            return forward(*args, **kwargs)
        with overridden(self, "_inside_later", forward):  # it may call what it replaced
            return self._later(*args, **kwargs)


def prepare_root(outer: Any, sharded: FullySharded, admit_trainer: Callable[[Any], None]) -> None:
    model = inner_model(outer)
    setattr(model, _ATTRIBUTE, _Root(model, sharded, admit_trainer))
    own_class: type = type(model)
    members = {SHARDED_FLAG: _is_sharded} | (
        {} if hasattr(own_class, SHARDED_FLAG) else {DEVICE_MAP: _device_map}
    )
    model.__class__ = under_own_name(own_class, __call__=_call, **members)
    _refuse(model, _UNRESIZABLE, "resize_token_embeddings")
    if is_peft_model(outer):
        _refuse(outer, _ONE_ADAPTER, "add_adapter")
        _refuse(outer.base_model, _UNMERGEABLE, "merge_and_unload", "merge_adapter", "unload")


@on_all_ranks("the model")
@phase("forward")
def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    root = getattr(model, _ATTRIBUTE)
    with root.sharded.recovering(), naming_conflicts(model), root.around_call():
        return root.own_call(model, *args, **kwargs)


def _admit_trainer(model: Any) -> bool:
    """A Trainer asks this as it is built, which is the one moment at which a stock one can be refused."""
    if (trainer := asking_trainer()) is None:
        return True
    if getattr(trainer, "follows_any_layout", False):
        return False  # it sets the flag itself, once past the Trainer's refusal of checkpoints
    getattr(model, _ATTRIBUTE).admit_trainer(trainer)
    return True


def _refuse_old_trainer(model: object) -> NoReturn:
    """It would wrap the shards in DDP."""
    if asking_trainer():
        require_names("trainer")
    raise AttributeError(DEVICE_MAP)


_is_sharded, _device_map = property(_admit_trainer), property(_refuse_old_trainer)


def _refuse(owner: object, reason: str, *methods: str) -> None:
    def refusal(*args: object, **kwargs: object) -> NoReturn:
        raise PlanError(reason)

    vars(owner).update(dict.fromkeys(methods, refusal))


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
        problems.append(f"optim={args.optim.value!r} needs full weights. Use {', '.join(_OPTIMIZERS)}.")
    if world > 1 and (name := reads_sharded_head(trainer)):
        problems.append(
            f"{name} computes its loss from the output layer's weight outside that layer's call, so the "
            "weight's gradient would not be reduced. Run it on one rank."
        )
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
