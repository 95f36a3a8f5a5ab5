"""CUDA's FP8 matmuls, through torchao."""

import importlib.util

import torch
from torch import Tensor

from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.compat.torchao_matmul import float8_matmul, mx_matmul
from fsdp_factory._base.errors import PlanError
from .formats import E4M3, E5M2
from .recipes import Arithmetic, Scheme
from .scaling import Quantized


def limits(scheme: Scheme, device: torch.device) -> dict[str, bool]:
    capability = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
    if not scheme.is_mx:
        return {
            "an NVIDIA GPU of capability 8.9 or later": capability >= (8, 9),
            "weights and inputs in E4M3": scheme.weights.format != E5M2,
        }
    return {
        "an NVIDIA GPU of capability 10.0 or later": capability >= (10, 0),
        "E4M3": scheme.weights.format == scheme.gradients.format == E4M3,
        "blocks of 32": scheme.alignment == 32,
    }


class OnCuda(Arithmetic):
    name = "with torchao's kernels"

    def __init__(self, scheme: Scheme, is_fast: bool = False) -> None:
        if importlib.util.find_spec("torchao") is None:
            raise PlanError("this GPU's FP8 kernels need torchao. Install fsdp-factory[torchao].")
        require_names("torchao")
        super().__init__(scheme)
        self._is_fast = is_fast
        # As in torchao, forward sums with fewer bits, and backward in fp32.
        self.in_forward = self if is_fast else OnCuda(scheme, is_fast=True)

    def multiply(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        first, second = left.typed(), right.typed().T
        if self.scheme.is_mx:
            return mx_matmul(first, left.scales_by_row(), second, right.scales_by_row()).to(dtype)
        if left.scaling.tile[0] is right.scaling.tile[0] is None:
            return float8_matmul(
                first, left.scales.view(()), second, right.scales.view(()), dtype, self._is_fast
            )
        return float8_matmul(
            first, left.scales_by_row(), second, right.scales_by_row().T, dtype, self._is_fast
        )
