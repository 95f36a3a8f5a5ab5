"""How many parameters a model has, and in which modules. Reports hold one, so this imports no torch."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Census:
    model: str
    parameters: int
    trainable: int
    modules: dict[str, int]
    """The parameters that each module holds itself, which sum to `parameters`. The root is ""."""
    shared: dict[str, str]
    """For each further name of a parameter, the name under which it is counted."""


def take_census(model: "nn.Module") -> Census:
    modules: Counter[str] = Counter()
    first_names: dict[int, str] = {}
    shared, trainable = {}, 0
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (first := first_names.setdefault(id(parameter), name)) != name:
            shared[name] = first
            continue
        modules[name.rpartition(".")[0]] += parameter.numel()
        trainable += parameter.numel() * parameter.requires_grad
    return Census(type(model).__name__, modules.total(), trainable, dict(modules), shared)
