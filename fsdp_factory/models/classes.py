"""Choosing the class to build."""

from typing import Any

from transformers import PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..checkpoint.hub import ModelSource
from ..config.arguments import ModelArguments
from ..errors import PlanError
from . import tasks
from .registry import ModelRegistry, registered_class


def requested_class(args: ModelArguments, model_type: str) -> Any:
    """The registered class that the arguments ask for, or None if the checkpoint decides."""
    if args.model_id is None:
        return None if args.task else registered_class(model_type)
    if (registered := registered_class(args.model_id)) is None:
        if args.model_id == model_type:
            return None
        ModelRegistry.get_model_class(args.model_id)
        raise PlanError(
            f"model_id={args.model_id!r}, but the checkpoint is of type {model_type!r}. "
            f"Use model_id={model_type!r}, or leave it out."
        )
    if args.task:
        raise PlanError(f"task={args.task!r} and model_id={args.model_id!r} both choose the class; keep one.")
    return registered


def checkpoint_class(args: ModelArguments, config: PreTrainedConfig, source: ModelSource) -> Any:
    remote = {
        auto: ref for auto, ref in (getattr(config, "auto_map", None) or {}).items() if "AutoModel" in auto
    }
    auto = tasks.auto_class_name(args.task) if args.task else _remote_default(remote, config)
    if args.trust_remote_code and auto in remote:
        cls = get_class_from_dynamic_module(remote[auto], source.name, **source.hub_options)
        cls.register_for_auto_class(auto)
        return cls
    if args.task:
        found = tasks.class_for(auto, type(config)) or tasks.class_for(auto, type(config.get_text_config()))
    else:
        found = tasks.named_class(config) or tasks.default_class(type(config))
    if found is None:
        wanted = f"task={args.task!r}" if args.task else "any task"
        hint = "set trust_remote_code=True" if auto in remote else "register a class and name it in model_id"
        raise PlanError(
            f"transformers has no {config.model_type} model for {wanted}. Pick another, or {hint}."
        )
    return found


def _remote_default(remote: dict[str, str], config: PreTrainedConfig) -> str:
    named = (auto for auto, ref in remote.items() if ref.rpartition(".")[2] in (config.architectures or ()))
    usual = (auto for auto in tasks.DEFAULT_AUTO_CLASSES if auto in remote)
    # Remote code often maps its head class to AutoModel as well; the more exact name says more.
    return max(named, key=len, default=None) or next(usual, "AutoModel")
