"""What each parameter is for, which decides its weight decay and whether Muon takes it."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from torch import nn

from fsdp_factory.models.adapters.wrappers import find_wrappers, is_auxiliary, layer_in
from fsdp_factory.models.structure import contains, find_blocks, is_experts, linear_weights

_VECTORS = re.compile(r"bias|norm")


class ParameterRole(Enum):
    MATRIX = auto()
    """Of a hidden layer, as [outputs, inputs], or a stack of such."""
    TRANSPOSED_MATRIX = auto()
    VECTOR = auto()
    """Gains and biases, which take no weight decay."""
    OTHER = auto()
    """Embeddings, heads, routers, convolutions, and the stacked factors of LoRA on experts."""

    @property
    def is_matrix(self) -> bool:
        return self in (ParameterRole.MATRIX, ParameterRole.TRANSPOSED_MATRIX)


def roles_of(model: Any) -> dict[str, ParameterRole]:
    blocks, inputs = find_blocks(model), dict(linear_weights(model))
    others = set(_stacked_factors(model))

    def role(name: str, parameter: nn.Parameter) -> ParameterRole:
        path, _, leaf = name.rpartition(".")
        if parameter.ndim < 2 or _VECTORS.search(
            f"{type(model.get_submodule(path)).__name__} {leaf}".lower()
        ):
            return ParameterRole.VECTOR
        if name not in inputs or name in others or not any(contains(block, name) for block in blocks):
            return ParameterRole.OTHER
        return ParameterRole.MATRIX if inputs[name] == -1 else ParameterRole.TRANSPOSED_MATRIX

    return {name: role(name, parameter) for name, parameter in model.named_parameters()}


def _stacked_factors(model: nn.Module) -> Iterator[str]:
    for path, wrapper in find_wrappers(model).items():
        if not is_auxiliary(wrapper) and is_experts(layer_in(wrapper)):
            yield from (name for name, _ in wrapper.named_parameters(path) if ".lora_" in name)
