"""transformers' mapping between the tensors of a checkpoint and those of a model."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel, core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

Join = tuple[Literal["stack", "cat"], int]


class MetaSource:
    """All that conversions ask of a model. It keeps the full shapes, which a split model loses."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.config, self.base_model_prefix = model.config, model.base_model_prefix
        state = model.state_dict().items()
        self.tensors = {
            n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in state if isinstance(t, Tensor)
        }
        self._weight_conversions: list[Any] = []

    def get_parameter(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise AttributeError(name)
        return self.tensors[name]


@dataclass
class KeyConversion:
    """Checkpoint tensors that only become model tensors through tensor operations."""

    model: MetaSource
    converter: Any
    first_target: str
    keys_by_pattern: dict[str, list[str]] = field(default_factory=dict)

    @property
    def key_lists(self) -> list[list[str]]:
        """In the order in which the converter joins them."""
        return [self.keys_by_pattern[p] for p in self.converter.source_patterns if p in self.keys_by_pattern]

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.key_lists for key in keys]

    def joins(self) -> list[Join] | None:
        """The operations, if they do no more than stack and concatenate."""
        kinds: dict[type, Any] = {loading.MergeModulelist: "stack", loading.Concatenate: "cat"}
        operations = self.converter.operations
        if all(type(operation) in kinds for operation in operations):
            return [(kinds[type(operation)], operation.dim) for operation in operations]
        return None

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for pattern, keys in self.keys_by_pattern.items():
            for key in keys:
                converter.add_tensor(self.first_target, key, pattern, tensors[key])
        results = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


@dataclass
class Routes:
    """Where each checkpoint key leads."""

    model: MetaSource
    renamed: dict[str, str] = field(default_factory=dict)
    """Model name to checkpoint key."""
    conversions: dict[str, KeyConversion] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)

    def revert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Model tensors in the form that the checkpoint has."""
        return loading.revert_weight_conversion(self.model, dict(tensors))


def route_keys(model: PreTrainedModel, keys: Iterable[str]) -> Routes:
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    routes = Routes(source_model := MetaSource(model))
    state, prefix = source_model.tensors, model.base_model_prefix
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state or (pattern is None and name in routes.renamed):
            routes.unused.append(key)
        elif pattern is None:
            routes.renamed[name] = key
        else:
            conversion = routes.conversions.setdefault(
                name, KeyConversion(source_model, by_pattern[pattern], name)
            )
            conversion.keys_by_pattern.setdefault(pattern, []).append(key)
    source_model._weight_conversions = [transform for transform in transforms if transform.was_used()]
    return routes


def usual_form(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Model tensors as transformers would save them."""
    return loading.revert_weight_conversion(model, dict(tensors))
