"""Model classes by id: registered ones first, then every `model_type` of transformers."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, TypeVar, overload

from transformers import CONFIG_MAPPING, PreTrainedModel

from fsdp_factory._base.errors import PlanError, did_you_mean

from .classes import default_class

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
        if model_id in CONFIG_MAPPING and (found := default_class(CONFIG_MAPPING[model_id])):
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
