"""The kinds of layer that can be split, recognised by what they compute."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fsdp_factory._base.chain import has_foreign_implementation

FP8_MATMULS = "_fsdp_factory_low_precision"
"""The attribute under which a converted module finds, by weight, the function that multiplies by it."""
_EXPERT_FLAGS = ("has_gate", "has_bias", "is_transposed")


def output_dim(module: nn.Module) -> int | None:
    """The dimension of `weight` that counts outputs, or None if the module is more than a linear map."""
    if has_foreign_implementation(module):
        return None
    if type(module).forward is Conv1D.forward:
        return 1
    if isinstance(module, nn.Linear) and (
        type(module).forward is nn.Linear.forward or _acts_as_linear(module)
    ):
        return 0
    return None


def widths(linear: Any) -> tuple[int, int]:
    """Inputs and outputs."""
    rows, columns = linear.weight.shape
    return (rows, columns) if isinstance(linear, Conv1D) else (columns, rows)


def matmul(linear: Any, inputs: Tensor) -> Tensor:
    """The layer without its bias."""
    if multiply := vars(linear).get(FP8_MATMULS, {}).get("weight"):
        return multiply(inputs)
    return inputs @ linear.weight if isinstance(linear, Conv1D) else F.linear(inputs, linear.weight)


def is_batch_norm(module: nn.Module) -> bool:
    return type(module).forward is nn.BatchNorm2d.forward  # shared by all dimensions


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' experts interface: stacked weights, described by these flags."""
    return all(hasattr(module, flag) for flag in _EXPERT_FLAGS) and hasattr(module, "down_proj")


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stacked_names(experts: Any) -> list[str]:
    """The parameters whose first dimension counts experts."""
    suffixes = ("", "_bias") if experts.has_bias else ("",)
    return [name + suffix for name in projection_names(experts) for suffix in suffixes]


def _acts_as_linear(module: nn.Linear) -> bool:
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, generator=generator) for shape in ((2, 2, 3), (4, 3), (4,)))
    small = {id(module.weight): nn.Parameter(weight)}
    if module.bias is not None:
        small[id(module.bias)] = nn.Parameter(bias)
    try:
        twin = copy.deepcopy(module, small)
        return torch.allclose(twin.forward(inputs), F.linear(inputs, twin.weight, twin.bias), atol=1e-5)
    except Exception:
        return False
