"""Private names of transformers' models."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from transformers import (
    GradientCheckpointingLayer,
    PreTrainedConfig,
    PreTrainedModel,
    initialization as hf_init,
)
from transformers.dynamic_module_utils import custom_object_save
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.utils import output_capturing

LOSS_FUNCTION_SLOT = "_loss_function"
"""The instance attribute behind the `loss_function` property."""
MODE_SLOTS = ("training", "_disable_adapters", "_active_adapter")
"""The attributes that `eval` and PEFT's switches set on a module."""
ATTENTION_SLOT = "_attn_implementation_internal"
"""The attribute that holds one config's choice of attention, and not that of its sub-configs."""
ORIGIN_KEY = "_name_or_path"
"""Where a config's dict says that it was read from."""

meta_device_safe_creation_ops = hf_init.meta_device_safe_creation_ops


def construct(cls: Any, config: PreTrainedConfig) -> PreTrainedModel:
    return cls._from_config(config, dtype=torch.float32)


def init_weights(owner: PreTrainedModel, module: nn.Module) -> None:
    owner._init_weights(module)


def block_class_names(model: nn.Module) -> set[str]:
    return set(getattr(model, "_no_split_modules", None) or ())


def may_be_missing(model: PreTrainedModel, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def never_saved(model: PreTrainedModel) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def never_save(model: PreTrainedModel, names: Collection[str]) -> None:
    if names:
        model._keys_to_ignore_on_save = {*never_saved(model), *names}


def extra_files(config: PreTrainedConfig) -> tuple[str, ...]:
    """Weight files beside the usual ones. They are the class's, which a config file cannot change."""
    return getattr(type(config), "extra_files", ())


def kept_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """The parameters that `from_pretrained(dtype=dtype)` leaves in fp32."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return [name for name, _ in model.named_parameters() if any(re.search(own, name) for own in patterns)]


def has_stock_causal_loss(model: PreTrainedModel) -> bool:
    """Asks what `model.loss_function` would be, without the warning that the property logs."""
    default = LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    return getattr(model, LOSS_FUNCTION_SLOT, default) is ForCausalLMLoss


def recorded_outputs() -> dict[str, Any]:
    """Where the call under way collects hidden states, attention weights and router logits."""
    return output_capturing._active_collector.get() or {}


def set_attention(config: PreTrainedConfig, implementation: str) -> None:
    config._attn_implementation = implementation


def auto_class_for(auto: Any, config_class: type) -> Any:
    """The class that an `AutoModelFor...` builds for a config class, or None."""
    if config_class not in auto._model_mapping:
        return None
    found = auto._model_mapping[config_class]
    return found[0] if isinstance(found, tuple | list) else found


def save_remote_code(model: PreTrainedModel, folder: str, config: PreTrainedConfig) -> None:
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)


def activate_experts(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    """The experts' own step between their two matmuls: gating, interleaving, clamping."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def has_post_expert_norm(experts: Any) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def normalize_experts(experts: Any, rows: torch.Tensor, expert_of_row: torch.Tensor) -> torch.Tensor:
    return experts._apply_post_expert_norm(rows, expert_of_row)


def gate_of_class(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    return type(experts)._apply_gate(experts, projected)


def has_own_gate(experts: Any) -> bool:
    return "_apply_gate" in vars(experts)


def set_experts_gate(experts: Any, gate: Callable[[torch.Tensor], torch.Tensor]) -> None:
    experts._apply_gate = gate


def does_without_attention_weights(model: PreTrainedModel) -> bool:
    """A model that runs with some fused attention cannot be computing with the weights."""
    return bool(model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn)


def attention_of(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def checkpoint_function(layer: Any) -> Any:
    """torch's `checkpoint`, with the options that `activation_checkpointing_enable` was given."""
    return layer._gradient_checkpointing_func


def checkpoint_in_forward(layer: GradientCheckpointingLayer) -> None:
    """Older releases checkpoint a layer's `__call__`, outside our wrappers. This leaves it to those."""
    if "__call__" in vars(GradientCheckpointingLayer):
        own_class: type = type(layer)
        layer.__class__ = under_own_name(own_class, __call__=nn.Module.__call__)


@functools.cache
def under_own_name(cls: type, *mixins: type, **members: Any) -> type:
    """A subclass. transformers goes by class name, to record router logits and shift labels for instance."""
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls.__name__, (*mixins, cls), namespace | members)
