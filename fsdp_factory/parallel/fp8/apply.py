"""Converting a model's modules. Their parameters stay as they are."""

import functools
from collections.abc import Mapping

from torch import Tensor, nn

from fsdp_factory._base import log
from fsdp_factory._base.chain import chain
from fsdp_factory.models.layers import FP8_MATMULS
from fsdp_factory.ops.fp8.arithmetic import Arithmetic
from fsdp_factory.ops.fp8.matmul import matmul
from fsdp_factory.ops.fp8.selection import choose_arithmetic, kernels_need
from fsdp_factory.ops.grouped import GroupSizes

from ..expert.compute import GROUPED_FORWARDS
from ..layout import Layout
from ..mesh import Mesh


def apply_fp8(model: nn.Module, layout: Layout, mesh: Mesh) -> Arithmetic | None:
    fp8, device = layout.fp8, mesh.device
    if fp8.scheme is None:
        return None
    arithmetic, recipe = choose_arithmetic(fp8.scheme, device), fp8.plan.recipe_name
    for name, conversion in fp8.converted.items():
        module = model.get_submodule(name)
        multiply = functools.partial(_multiply, arithmetic, module, conversion.input_dims)
        # For split and dealt-out layers, which get another forward than the converter's.
        vars(module)[FP8_MATMULS] = {
            leaf: functools.partial(multiply, leaf) for leaf in conversion.input_dims
        }
        own = chain(module)
        conversion.converter.convert(module, multiply)
        if (forward := vars(module).get("forward")) and forward is not own.installed:  # a user's sets it
            own.replace("fp8", forward, supersedes=GROUPED_FORWARDS)
    if need := kernels_need(fp8.scheme, device):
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
