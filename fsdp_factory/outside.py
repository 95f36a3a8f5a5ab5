"""What the model shows to code that does not know that it is sharded: trainers, PEFT, accelerate."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from ._compat.names import require_names
from ._compat.trainers import DEVICE_MAP, SHARDED_FLAG, asking_trainer
from .devices.lockstep import on_all_ranks
from .errors import PlanError
from .models.adapters.wrappers import inner_model, is_peft_model
from .parallel.sharded import FullySharded
from .parallel.wrapping import Outermost
from .phases import phase

_ATTRIBUTE = "_fsdp_factory_outside"
_UNMERGEABLE = (
    "a sharded model keeps its adapter apart. Use model.save_pretrained(folder, merge=True) for a merged "
    "model, or model.disable_adapter() to run without it."
)
_ONE_ADAPTER = (
    "a sharded model cannot get another adapter. Give its config or folder as peft_config in the model "
    "arguments. For a reference model, create a second one with freeze_modules=['*']."
)


@dataclass(frozen=True)
class _Outside:
    outermost: Outermost
    sharded: FullySharded
    admit_trainer: Callable[[Any], None]


def prepare_for_outside(
    outer: Any, outermost: Outermost, sharded: FullySharded, admit_trainer: Callable[[Any], None]
) -> None:
    model = inner_model(outer)
    setattr(model, _ATTRIBUTE, _Outside(outermost, sharded, admit_trainer))
    own_class: type = type(model)
    model.__class__ = _as_root(own_class)
    _refuse(
        model,
        "a sharded model cannot be resized. Give vocab_size in the model arguments instead.",
        "resize_token_embeddings",
    )
    if is_peft_model(outer):
        _refuse(outer, _ONE_ADAPTER, "add_adapter")
        _refuse(outer.base_model, _UNMERGEABLE, "merge_and_unload", "merge_adapter", "unload")


@functools.cache
def _as_root(sharded: type) -> type:
    @on_all_ranks("the model")
    @phase("forward")
    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        outside = getattr(model, _ATTRIBUTE)
        with outside.sharded.recovering(), outside.outermost.around():
            return sharded.__call__(model, *args, **kwargs)

    def is_sharded(model: Any) -> bool:
        """A Trainer asks this as it is built, which is the one moment at which a stock one can be refused."""
        if (trainer := asking_trainer()) is None:
            return True
        if getattr(trainer, "follows_any_layout", False):
            return False  # it sets the flag itself, once past the Trainer's refusal of checkpoints
        getattr(model, _ATTRIBUTE).admit_trainer(trainer)
        return True

    namespace = {name: getattr(sharded, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"__call__": call, SHARDED_FLAG: property(is_sharded)}
    if not hasattr(sharded, SHARDED_FLAG):
        namespace[DEVICE_MAP] = property(_refuse_old_trainer)
    return type(sharded.__name__, (sharded,), namespace)


def _refuse_old_trainer(model: object) -> NoReturn:
    """It would wrap the shards in DDP."""
    if asking_trainer():
        require_names("trainer")
    raise AttributeError(DEVICE_MAP)


def _refuse(owner: object, reason: str, *methods: str) -> None:
    def refusal(*args: object, **kwargs: object) -> NoReturn:
        raise PlanError(reason)

    vars(owner).update(dict.fromkeys(methods, refusal))
