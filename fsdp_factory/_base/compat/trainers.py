"""Private names of transformers' Trainer and of TRL. Importing this imports neither."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from types import SimpleNamespace
from typing import Any

from ..scoped import overridden

SHARDED_FLAG = "is_distributed_loading_by_transformers"
"""What a Trainer asks its model when it is built. If true, it neither moves nor wraps the model."""
DEVICE_MAP = "hf_device_map"
"""What a Trainer that is too old for that flag asks its model, as every other does."""
FUSED_HEAD = "fused_lm_head"
"""The argument with which TRL's trainers call the forward that they have put on the model."""
TRL_BALANCE_MODULE = "transformers.models.mixtral.modeling_mixtral"
"""Where that forward takes the balance loss from, whatever the model."""
TRAINER_LOSS = "transformers.trainer.Trainer.compute_loss"
SFT_LOSS = "trl.trainer.sft_trainer.SFTTrainer.compute_loss"
SFT_TALLIES = ("_metrics", "_total_train_tokens")
"""What that adds to, for the logs."""


def asking_trainer() -> Any:
    """The Trainer whose constructor is asking the model, perhaps through PEFT's wrappers."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return None
    constructor = inspect.unwrap(module.Trainer.__init__).__code__
    frames = (frame for frame, _ in islice(traceback.walk_stack(inspect.currentframe()), 8))
    return next((frame.f_locals["self"] for frame in frames if frame.f_code is constructor), None)


def trl_trainer_of(trainer: Any) -> str | None:
    """The name of its class in TRL, with the module's if that is not among TRL's stable ones."""
    cls = next((cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")), None)
    if cls is None:
        return None
    return cls.__name__ if cls.__module__.startswith("trl.trainer.") else f"{cls.__module__}.{cls.__name__}"


def redirect_with(trainer: Any, run: Callable[[Callable[[], Any]], Any]) -> None:
    """TRL runs some of its methods as a model's forward, so that the weights are gathered meanwhile."""
    trainer._forward_redirection = lambda _, __, method, *args, **kwargs: run(lambda: method(*args, **kwargs))


def accumulate_within(trainer: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """For each micro-batch but a step's last. Its own would keep full gradients on each rank."""
    trainer._defer_fsdp_gradient_reduction = context


def convert_vllm_weights(generation: Any, convert: Callable[[Any], Any]) -> None:
    """`convert` gets the names and tensors that TRL's `VLLMGeneration` is about to send."""
    named = generation._iter_named_params
    generation._iter_named_params = lambda: convert(named())


def add_optimizer_name(names: Any, name: str) -> None:
    """To the enum by which `TrainingArguments` checks `optim`. It is pickled as plain text."""
    if name not in list(names):
        member: Any = str.__new__(names, name)
        vars(member).update(_name_=name.upper(), _value_=name, __reduce_ex__=lambda _: (str, (name,)))
        names._value2member_map_[name] = names._member_map_[name.upper()] = member
        names._member_names_.append(name.upper())


def use_one_device(args: Any) -> None:
    """A single process that sees several GPUs would use `DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)


def hashing_shards() -> AbstractContextManager[None]:
    """TRL names its cache of reference scores by rank 0's hash of the weights, and cannot read a DTensor."""

    def of_shards(hash_module: Any, module: Any) -> str:
        state = {name: getattr(t, "_local_tensor", t) for name, t in module.state_dict().items()}
        return hash_module(SimpleNamespace(state_dict=lambda: state))

    return replacing_in_trl("hash_module", of_shards)


@contextmanager
def replacing_in_trl(function: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In each module of a trainer that has imported it. `wrapper` gets the original first."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("trl.trainer.") and (original := vars(module).get(function)):
                stack.enter_context(overridden(module, function, functools.partial(wrapper, original)))
        yield
