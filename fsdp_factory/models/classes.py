"""Choosing the class to build: by a registered id, by a task (an auto class), or by the checkpoint."""

import re
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar, overload

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from fsdp_factory._base.compat.hf_models import auto_class_for
from fsdp_factory._base.errors import PlanError, did_you_mean
from fsdp_factory.config.arguments import ModelArguments
from fsdp_factory.config.mindspeed import MODEL_TYPES
from .hf_files.hub import ModelSource

ENTRY_POINT_GROUP = "fsdp_factory.models"

Model = TypeVar("Model", bound=type)

_classes: dict[str, type] = {}


class ModelRegistry:
    @overload
    @staticmethod
    def register(model_id: str) -> Callable[[Model], Model]: ...

    @overload
    @staticmethod
    def register(model_id: str, cls: Model) -> Model: ...

    @staticmethod
    def register(model_id: str, cls: Any = None) -> Any:
        """Makes `model_id` name a class. A later registration wins. With no class given, a decorator."""
        if cls is None:
            return lambda decorated: ModelRegistry.register(model_id, decorated)
        if not (isinstance(cls, type) and issubclass(cls, PreTrainedModel)):
            raise PlanError(f"model_id={model_id!r} needs a subclass of PreTrainedModel, not {cls!r}.")
        _classes[model_id] = cls
        return cls

    @staticmethod
    def get_model_class(model_id: str) -> Any:
        if registered := registered_class(model_id):
            return registered
        model_type = MODEL_TYPES.get(model_id, model_id)
        if model_type in CONFIG_MAPPING and (found := default_class(CONFIG_MAPPING[model_type])):
            return found
        known = [*_classes, *entry_points(group=ENTRY_POINT_GROUP).names, *CONFIG_MAPPING.keys()]
        raise PlanError(
            f"model_id={model_id!r} is neither registered nor a model type of transformers. "
            f"{did_you_mean(model_id, known)}"
        )


def registered_class(model_id: str) -> Any:
    """The class that a call or an entry point gave for this id, or None."""
    if model_id in _classes:
        return _classes[model_id]
    return next((entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP, name=model_id)), None)


_PREFIX = "AutoModelFor"
_OTHER_NAMES = {
    "base": "AutoModel",
    "feature-extraction": "AutoModel",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "seq2seq-lm": "AutoModelForSeq2SeqLM",
    "text-classification": "AutoModelForSequenceClassification",
    "fill-mask": "AutoModelForMaskedLM",
}
DEFAULT_AUTO_CLASSES = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForImageTextToText",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModel",
)
"""For a model that names no class. Encoders and encoder-decoders have a causal class too, so it is late."""


def auto_class_name(task: str) -> str:
    """Case, dashes and underscores do not matter: `causal-lm`, `causal_lm` and `CausalLM` are one task."""
    autos = (name for name in dir(transformers) if name.startswith(_PREFIX))
    tasks = _OTHER_NAMES | {_dashed(name.removeprefix(_PREFIX)): name for name in autos}
    for known, name in tasks.items():
        if _letters(task) in (_letters(known), _letters(name)):
            return name
    raise PlanError(f"task={task!r} is unknown. {did_you_mean(task, tasks)}")


def class_for(auto_name: str, config_class: type) -> Any:
    return auto_class_for(getattr(transformers, auto_name), config_class)


def default_class(config_class: type) -> Any:
    return next(filter(None, (class_for(name, config_class) for name in DEFAULT_AUTO_CLASSES)), None)


def named_class(config: transformers.PreTrainedConfig) -> Any:
    """The class of transformers that wrote the checkpoint, or None."""
    for name in config.architectures or ():
        found = getattr(transformers, name.removeprefix("FSDP"), None)
        if isinstance(config, getattr(found, "config_class", None) or ()):
            return found
    return None


def _dashed(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower()


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def requested_class(args: ModelArguments, settings: Mapping[str, Any]) -> Any:
    """The class that the arguments ask for, or None if the checkpoint's `settings` decide."""
    model_type = settings.get("model_type", "")
    if args.model_id is None:
        return None if args.task else registered_class(model_type)
    if (registered := registered_class(args.model_id)) is None:
        if model_type in (args.model_id, MODEL_TYPES.get(args.model_id)):
            return None
        usual = ModelRegistry.get_model_class(args.model_id)
        if model_type not in CONFIG_MAPPING:  # such as Kimi K2, which is a DeepSeek-V3 under another name
            config = usual.config_class(architectures=settings.get("architectures"))
            own = class_for(auto_class_name(args.task), type(config)) if args.task else named_class(config)
            if own or not args.task:
                return own or usual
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
    auto = auto_class_name(args.task) if args.task else _remote_default(remote, config)
    if args.trust_remote_code and auto in remote:
        cls = get_class_from_dynamic_module(remote[auto], source.name, **source.hub_options)
        cls.register_for_auto_class(auto)
        return cls
    if args.task:
        found = class_for(auto, type(config)) or class_for(auto, type(config.get_text_config()))
    else:
        found = named_class(config) or default_class(type(config))
    if found is None:
        wanted = f"task={args.task!r}" if args.task else "any task"
        hint = "set trust_remote_code=True" if auto in remote else "register a class and name it in model_id"
        raise PlanError(
            f"transformers has no {config.model_type} model for {wanted}. Pick another, or {hint}."
        )
    return found


def _remote_default(remote: dict[str, str], config: PreTrainedConfig) -> str:
    named = (auto for auto, ref in remote.items() if ref.rpartition(".")[2] in (config.architectures or ()))
    usual = (auto for auto in DEFAULT_AUTO_CLASSES if auto in remote)
    # Remote code often maps its head class to AutoModel as well; the more exact name says more.
    return max(named, key=len, default=None) or next(usual, "AutoModel")
