"""What the model shows to code that does not know that it is sharded: trainers, PEFT, accelerate."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

from torch import Tensor, nn

from fsdp_factory._base.chain import Forward, by_name, chain, existing_chain, naming_conflicts
from fsdp_factory._base.compat.hf_models import under_own_name
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.compat.torch_autograd import (
    call_within_users_hooks,
    has_outer_hooks,
    without_users_hooks,
    wrap_call,
)
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.compat.trainers import (
    DEVICE_MAP,
    SHARDED_FLAG,
    accumulate_within,
    asking_trainer,
    trl_trainer_of,
    use_one_device,
)
from fsdp_factory._base.errors import PlanError, Problems
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.models.adapters.wrappers import inner_model, is_peft_model
from fsdp_factory.models.structure import enclosing, find_blocks
from fsdp_factory.parallel.context.deferred_cache import fill_caches
from fsdp_factory.parallel.forward_context import updated_context
from fsdp_factory.parallel.fsdp.lifecycle import FullySharded
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.parallel.pipeline.stage import Message, StageEnds
from fsdp_factory.runtime.transfer import to_device
from fsdp_factory.runtime.watchdog import on_all_ranks
from fsdp_factory.training.step import Stepper

_ATTRIBUTE, ENGINE = "_fsdp_factory_root", "_fsdp_factory_engine"
_UNRESIZABLE = "a sharded model cannot be resized. Give vocab_size in the model arguments instead."
_UNMERGEABLE = (
    "a sharded model keeps its adapter apart. Use model.save_pretrained(folder, merge=True) for a merged "
    "model, or model.disable_adapter() to run without it."
)
_UNWEIGHTED = "a sharded model cannot combine its adapters. Save them, and combine them in a plain PeftModel."


class _Root:
    """Keeps the root's wrappers around any forward that it is given later, as by accelerate and TRL."""

    def __init__(
        self, model: Any, sharded: FullySharded, stepper: Stepper, admit_trainer: Callable[[Any], None]
    ) -> None:
        self._stepper, self._is_for_a_part, self.pipeline = stepper, False, stepper.pipeline
        self._model, self.sharded, self.admit_trainer = model, sharded, admit_trainer
        self.own_call = type(model).__call__
        self._later: Forward | None = None
        self._inside_later: Forward | None = None
        self._chain = chain(model)
        self._chain.wrap("reentry", _reenter, model)
        self._chain.wrap("later", self._run_later)
        blocks = find_blocks(model)
        for name, part in model.named_modules():
            if name and not enclosing(name, blocks) and any(True for _ in part.parameters()):
                wrap_call(part, functools.partial(self._call_part, name, part))
        self._guarded = [own for own in map(existing_chain, model.modules()) if own and own.essential]

    def before_call(self, args: Any, kwargs: dict[str, Any]) -> None:
        if not self.sharded.is_running:  # as it is within `generate`
            inputs = by_name(self._chain.installed or self._model.forward, args, kwargs)
            self._stepper.before_call(inputs, self._is_for_a_part)

    def moved(self, value: object) -> object:
        """FSDP would move an input too, but wait for it."""
        return to_device(value, self.sharded.device) if isinstance(value, Tensor) else value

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

    def run_within(self, forward: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
        """A call of the model, so that the root is gathered, with `forward` in place of the model's own."""
        fill_caches(kwargs)
        with (
            overridden(self, "_is_for_a_part", forward is not self._chain.installed),
            overridden(self._model, "forward", forward),
            without_users_hooks(self._model),
        ):
            return self._model(*args, **kwargs)

    def _call_part(self, name: str, part: nn.Module, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        pipeline = self.pipeline
        if (pipeline.stage if pipeline else self.sharded.is_running) or is_in_backward():
            return call(*args, **kwargs)
        if pipeline is None:
            return self._run_part(part, call, args, kwargs)
        with overridden(pipeline, "part", name):  # it may be a node itself, so it is called anew
            return self._run_part(part, part, args, kwargs)

    def _run_part(self, part: nn.Module, call: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        takes = inspect.signature(part.forward).parameters.keys()
        if "input_ids" in takes and takes & {"use_cache", "kwargs"}:  # a backbone splits and packs as usual
            return self.run_within(call, **by_name(part.forward, args, kwargs))

        def unsplit(part_inputs: Any, **_: Any) -> Any:
            with updated_context(sp=None):
                return call(*part_inputs[0], **part_inputs[1])

        return self.run_within(unsplit, part_inputs=(args, kwargs))

    def reenter(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.pipeline.stage if self.pipeline else self.sharded.is_running):  # `model.forward(...)`
            return self.run_within(self._chain.installed, *args, **kwargs)
        return (self._inside_later or forward)(*args, **kwargs)

    def _run_later(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._later is None:
            return forward(*args, **kwargs)
        with overridden(self, "_inside_later", forward):  # it may call what it replaced
            return self._later(*args, **kwargs)


def _reenter(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A later forward may have been set before the model got another adapter, and with it another root."""
    return getattr(model, _ATTRIBUTE).reenter(*args, **kwargs)


def prepare_root(
    outer: Any, sharded: FullySharded, stepper: Stepper, admit_trainer: Callable[[Any], None]
) -> None:
    model = inner_model(outer)
    setattr(model, _ATTRIBUTE, _Root(model, sharded, stepper, admit_trainer))
    own_class: type = type(model)
    members = {SHARDED_FLAG: _is_sharded} | (
        {} if hasattr(own_class, SHARDED_FLAG) else {DEVICE_MAP: _device_map}
    )
    model.__class__ = under_own_name(own_class, __call__=_call, **members)
    _refuse(model, _UNRESIZABLE, "resize_token_embeddings")
    if is_peft_model(outer):
        vars(outer).update(
            add_adapter=functools.partial(_add_adapter, model),
            delete_adapter=functools.partial(_delete_adapter, model),
        )
        _refuse(outer.base_model, _UNWEIGHTED, "add_weighted_adapter")
        _refuse(outer.base_model, _UNMERGEABLE, "merge_and_unload", "merge_adapter", "unload")


def _add_adapter(
    model: nn.Module,
    adapter_name: str,
    peft_config: Any,
    low_cpu_mem_usage: bool = False,
    autocast_adapter_dtype: bool = True,
) -> None:
    """As PEFT's, whose last two options say how it is allocated."""
    getattr(model, ENGINE).add_adapter(adapter_name, peft_config)


def _delete_adapter(model: nn.Module, adapter_name: str) -> None:
    getattr(model, ENGINE).delete_adapter(adapter_name)


def run_within(model: nn.Module, function: Callable[[], Any]) -> Any:
    """For code that reads the root's weights outside the model's forward."""
    return getattr(inner_model(model), _ATTRIBUTE).run_within(lambda **_: function(), input_ids=None)


@on_all_ranks("the model")
@phase("forward")
def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    root = getattr(model, _ATTRIBUTE)

    def call(*args: Any, **kwargs: Any) -> Any:
        root.before_call(args, kwargs)
        args, kwargs = tuple(map(root.moved, args)), {name: root.moved(own) for name, own in kwargs.items()}
        with root.sharded.recovering(), naming_conflicts(model), root.around_call():
            forward = functools.partial(root.own_call, model)
            output = (
                root.pipeline.call(forward, *args, **kwargs) if root.pipeline else forward(*args, **kwargs)
            )
        if isinstance(output, Message):  # past the users' hooks and our loss, which are for the last stage
            raise StageEnds(output)
        return output

    if has_outer_hooks(model):  # outside FSDP's, so that they see the stored weights, and may write to them
        return call_within_users_hooks(model, call, args, kwargs)
    return call(*args, **kwargs)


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
OUR_OPTIMIZERS = {"adafactor": "adafactor", "muon": "muon"} | dict.fromkeys(
    ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), "adamw_8bit"
)
"""Those that the mixin takes from `engine.optimizer`."""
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
_TRL_TRAINERS = tuple(
    f"{name}Trainer" for name in ("SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation")
)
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
    if args.optim not in (known := (*_OPTIMIZERS, *OUR_OPTIMIZERS)):
        problems.append(f"optim={_optim(args)!r} is not made for shards. Use {', '.join(known)}.")
    if world > 1 and (name := trl_trainer_of(trainer)):
        problems.extend(_unfit_in_trl(name, args, mesh))
    use_one_device(args)
    return problems


def _optim(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def _unfit_in_trl(name: str, args: Any, mesh: Mesh) -> Iterator[str]:
    if name not in _TRL_TRAINERS:
        yield (
            f"{name} is not known to give the result of one process on several ranks. Run it on one, or use "
            f"one of {', '.join(_TRL_TRAINERS)}."
        )
    if name == "KTOTrainer" and mesh.dp_size > 1 and args.loss_type == "kto":
        yield (
            "KTOTrainer pairs rows within per_device_train_batch_size, so its KL term would depend on the "
            "number of data ranks. Use loss_type='apo_zero_unpaired', or one data rank."
        )
    if getattr(args, setting := "use_transformers_continuous_batching", False):
        yield f"{setting}=True cannot be used on several ranks: it would read shards as weights."


def admit_stock_trainer(config: ParallelEngineConfig, mesh: Mesh, trainer: Any) -> None:
    require_names("trainer")
    args, name = trainer.args, type(trainer).__name__
    problems, fix = check_trainer(trainer, mesh), _USE_THE_MIXIN.format(name=name)
    sizes = {
        "tp_size": config.tensor_parallel_size,
        "cp_size": config.context_parallel_size,
        "ep_size": config.expert_parallel_size,
        "pp_size": config.pipeline_parallel_size,
    }
    uses = [f"{field}={size}" for field, size in sizes.items() if size > 1]
    if config.fsdp_plan.param_dtype == "fp16":
        uses.append("param_dtype='fp16'")
    if trl_trainer_of(trainer) == "DistillationTrainer" and mesh.sizes.world > 1:
        uses.append("a sharded output layer")
    if getattr(inner_model(trainer.model), ENGINE).auto:
        uses.append("auto")
    if getattr(args, "use_vllm", False):
        uses.append("use_vllm=True")
    if args.optim in OUR_OPTIMIZERS:
        uses.append(f"optim={_optim(args)!r}")
    if uses:
        problems.append(f"a stock {name} would train wrongly with {' and '.join(uses)}. {fix}.")
    elif args.save_strategy != "no" and not args.save_only_model:
        problems.append(
            f"a stock {name} would save only rank 0's part of the optimizer. {fix}; or set "
            "save_only_model=True or save_strategy='no'."
        )
    problems.raise_if_any()
    accumulate_within(trainer, nullcontext)
