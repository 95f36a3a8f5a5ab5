"""Running a model's constructor without paying for its weights."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel

from fsdp_factory._base.compat import hf_models

from .structure import map_parameters, tensor_at


def construct_on_meta(cls: Any, config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"), hf_models.meta_device_safe_creation_ops():
        model = hf_models.construct(cls, copy.deepcopy(config))
    if not all(parameter.is_meta for parameter in model.parameters()):
        drop_parameters(model)  # a few factories, such as torch.normal, ignore the default device
    return model


def drop_parameters(model: nn.Module) -> None:
    map_parameters(
        model, lambda parameter: torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    )


def constructor_values(model: PreTrainedModel, names: Collection[str]) -> dict[str, Tensor]:
    """The values that a new instance gives these tensors. Of its parameters, only these get memory."""
    # A parameter has no name while it is being registered, so a first run finds out its turn.
    turns: dict[int, int] = {}
    wanted: set[int] = set()
    if parameter_names := set(names) & dict(model.named_parameters(remove_duplicate=False)).keys():
        trial, turns = _construct_keeping(model, lambda turn: False)
        wanted = {
            turns[id(p)] for n, p in trial.named_parameters(remove_duplicate=False) if n in parameter_names
        }
    twin, _ = _construct_keeping(model, wanted.__contains__)
    values = {}
    for name in names:
        try:
            values[name] = tensor_at(twin, name).detach()
        except AttributeError:  # added after construction
            continue
    return values


def _construct_keeping(
    model: PreTrainedModel, keep: Callable[[int], bool]
) -> tuple[PreTrainedModel, dict[int, int]]:
    turns: dict[int, int] = {}
    seen: list[nn.Parameter] = []  # keeps the ids in `turns` taken

    def register(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if id(parameter) not in turns:
            if not keep(len(seen)):
                parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            turns[id(parameter)] = len(seen)
            seen.append(parameter)
        return parameter

    with register_module_parameter_registration_hook(register):  # type: ignore[arg-type]
        return hf_models.construct(type(model), copy.deepcopy(model.config)), turns
