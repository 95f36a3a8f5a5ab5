"""From arguments to a sharded model that is ready to train."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import DEFAULT_FRAMEWORK, Arguments, ModelArguments
from fsdp_factory.config.files import load_arguments
from fsdp_factory.engine.agreement import require_same_arguments, require_same_versions
from fsdp_factory.engine.defaults import plan_for
from fsdp_factory.engine.engine import ParallelEngine
from fsdp_factory.engine.ipython.hooks import make_room
from fsdp_factory.features import plugins
from fsdp_factory.features.adaptor import FeatureAdaptor
from fsdp_factory.features.fusion.checks import is_right_on
from fsdp_factory.models.adapters.inject import adapt
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.loader import build_skeleton, obtain_weights
from fsdp_factory.parallel.layout import resolve_layout
from fsdp_factory.planner.auto import choose_layout
from fsdp_factory.runtime.ranks import downloading, join_ranks, together
from fsdp_factory.runtime.watchdog import on_all_ranks


class ModelFactory:
    @staticmethod
    @on_all_ranks("ModelFactory.create")
    def create(
        model_args: object, parallel_args: object = None, optimization_args: object = None
    ) -> PreTrainedModel:
        """Returns the Hugging Face model itself: sharded in place, loaded, on its device, in train mode.

        Each argument is our class of that name, a dict, a dataclass or a Namespace. Call it on all ranks.
        With a `peft_config` it comes in its `PeftModel`. What cannot be honoured raises a `PlanError`.
        """
        args, device = _join_with(lambda: Arguments.parse(model_args, parallel_args, optimization_args))
        require_same_versions()
        require_same_arguments(args)
        source = _find_files(args.model, device)
        auto = choose_layout(args, device) if args.parallel.auto else None
        engine = _engine_for(auto.arguments if auto else args, source, device)
        engine.auto = auto
        return engine.model

    @staticmethod
    @on_all_ranks("ModelFactory.from_file")
    def from_file(path: str | os.PathLike[str], overrides: Iterable[object] = ()) -> PreTrainedModel:
        """`create`, with the arguments of a YAML, JSON or TOML file and of command-line overrides."""
        args, _ = _join_with(lambda: load_arguments(path, overrides))
        return ModelFactory.create(*args)


class AutoModelFactory:
    """Forwards to the factory of the `ai_framework` that the optimization arguments name."""

    @classmethod
    def register(cls, ai_framework: str, factory: Any) -> None:
        """`factory` has a `create` like `ModelFactory`'s."""
        plugins.registered_factories[ai_framework] = factory

    @classmethod
    def create(
        cls, model_args: object, parallel_args: object = None, optimization_args: object = None
    ) -> Any:
        args = Arguments.parse(model_args, parallel_args, optimization_args)
        return (plugins.factory_of(args.optimization.ai_framework) or ModelFactory).create(*args)


def _engine_for(args: Arguments, source: ModelSource, device: torch.device) -> ParallelEngine:
    with together(device):
        _check_framework(args.optimization.ai_framework)
        model = build_skeleton(args.model, source)
        plan = plan_for(model, args, device.type, functools.partial(is_right_on, device))
        if args.model.init_model_with_meta_device:
            outer = adapt(model, args.model)
        else:  # so that a bad plan is refused before the weights are downloaded
            unfrozen = plan.model_copy(update={"quantize_frozen": None})
            resolve_layout(unfrozen, model, dist.get_world_size(), device.type)
    if args.model.init_model_with_meta_device:
        return ParallelEngine(plan, outer, "meta", lambda: obtain_weights(model, args.model, source, "meta"))
    make_room()
    with downloading(device):
        obtain_weights(model, args.model, source, "cpu")
        outer = adapt(model, args.model)  # adapters may start from the weights
    return ParallelEngine(plan, outer)


def _join_with(read: Callable[[], Arguments]) -> tuple[Arguments, torch.device]:
    """The arguments say how long to wait for the other ranks, who must also hear what is wrong with them."""
    try:
        args = read()
    except Exception:
        with together(join_ranks()):
            raise
    with together(device := join_ranks(args.parallel.timeout)):
        return args, device


def _find_files(args: ModelArguments, device: torch.device) -> ModelSource:
    """One rank of each host asks the Hub."""
    with together(device):
        source = ModelSource(args) if os.environ.get("LOCAL_RANK", "0") == "0" else None
    with together(device):
        return source or ModelSource(args, is_refreshed=True)


def _check_framework(name: str) -> None:
    """This factory serves PyTorch, and a framework that a patch set has made to look like it."""
    if name in (DEFAULT_FRAMEWORK, getattr(FeatureAdaptor.get_args(), "ai_framework", None)):
        return
    if plugins.factory_of(name):
        raise PlanError(f"ai_framework={name!r}: use AutoModelFactory.create, or {DEFAULT_FRAMEWORK!r}.")
    raise PlanError(
        f"ai_framework={name!r} needs its patches. "
        f"Call FeatureAdaptor.execute(['--ai-framework', {name!r}]) first."
    )
