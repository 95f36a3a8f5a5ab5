"""From arguments to a sharded model that is ready to train."""

import os
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from transformers import PreTrainedModel

from .cells.watching import make_room
from .checkpoint.hub import ModelSource
from .config.arguments import DEFAULT_FRAMEWORK, Arguments
from .config.files import load_arguments
from .devices.lockstep import on_all_ranks
from .devices.ranks import join_ranks, together
from .engine import engine_from_layout
from .errors import PlanError
from .features import plugins
from .features.adaptor import FeatureAdaptor
from .features.models import switched_on, with_features
from .models.adapters.inject import adapt
from .models.adapters.wrappers import inner_model, is_peft_model
from .models.loader import InitDevice, build_skeleton, obtain_weights
from .parallel.defaults import plan_from_arguments
from .parallel.layout import resolve_layout


class ModelFactory:
    @staticmethod
    @on_all_ranks("ModelFactory.create")
    def create(
        model_args: object, parallel_args: object = None, optimization_args: object = None
    ) -> PreTrainedModel:
        """Returns the Hugging Face model itself: sharded in place, loaded, on its device, in train mode.

        Each argument is our class of that name, a dict, a dataclass or a Namespace. Call it on all ranks.
        With a `peft_config`, the model comes in its `PeftModel`.
        """
        device = join_ranks()
        make_room()
        with together(device):
            args = Arguments.parse(model_args, parallel_args, optimization_args)
            _check_framework(args.optimization.ai_framework)
            source = ModelSource(args.model)
            model = build_skeleton(args.model, source)
            plan = with_features(plan_from_arguments(model, args, switched_on(args.optimization)))
            init_device: InitDevice = "meta" if args.model.init_model_with_meta_device else "cpu"
            if init_device == "meta":
                model = adapt(model, args.model)
            # A bad plan is refused before the weights are so much as downloaded.
            layout = resolve_layout(plan, inner_model(model), dist.get_world_size(), device.type)
        with together(device):
            weights_path = obtain_weights(inner_model(model), args.model, source, init_device)
            if init_device == "cpu":  # adapters may start from the weights
                model = adapt(model, args.model)
                if is_peft_model(model):
                    layout = resolve_layout(plan, inner_model(model), dist.get_world_size(), device.type)
        return engine_from_layout(layout, model, device, init_device, weights_path).model

    @staticmethod
    @on_all_ranks("ModelFactory.from_file")
    def from_file(path: str | os.PathLike[str], overrides: Iterable[object] = ()) -> PreTrainedModel:
        """`create`, with the arguments of a YAML, JSON or TOML file and of command-line overrides."""
        with together(join_ranks()):
            args = load_arguments(path, overrides)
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
