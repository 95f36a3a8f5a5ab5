"""Converting a model's modules. Their parameters stay as they are."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fsdp_factory._base import log
from fsdp_factory.models.layers import FP8_MATMULS
from fsdp_factory.ops.fp8.arithmetic import Arithmetic
from fsdp_factory.ops.fp8.matmul import matmul
from fsdp_factory.ops.fp8.selection import choose_arithmetic, kernels_need
from fsdp_factory.ops.grouped import GroupSizes

from .resolve import FP8Layout


def apply_fp8(model: nn.Module, layout: FP8Layout, device: torch.device) -> Arithmetic | None:
    if layout.scheme is None:
        return None
    arithmetic, recipe = choose_arithmetic(layout.scheme, device), layout.plan.recipe_name
    for name, conversion in layout.converted.items():
        module = model.get_submodule(name)
        multiply = functools.partial(_multiply, arithmetic, module, conversion.input_dims)
        # For split and dealt-out layers, which get another forward than the converter's.
        vars(module)[FP8_MATMULS] = {
            leaf: functools.partial(multiply, leaf) for leaf in conversion.input_dims
        }
        conversion.converter.convert(module, multiply)
    if need := kernels_need(layout.scheme, device):
        log.warning_once(
            f"{recipe} is emulated, which rounds alike but is slower than high precision. "
            f"Its kernels need {need}."
        )
    else:
        log.warning_once(
            f"{recipe} quantizes in steps of their own, which can cost more than its products save. "
            "Time a step with and without it."
        )
    return arithmetic


def _multiply(
    arithmetic: Arithmetic,
    module: nn.Module,
    input_dims: Mapping[str, int],
    name: str,
    inputs: Tensor,
    counts: Tensor | GroupSizes | None = None,
) -> Tensor:
    groups = GroupSizes(counts) if isinstance(counts, Tensor) else counts
    return matmul(arithmetic, inputs, getattr(module, name), input_dims[name], groups)
