"""The best arithmetic that a device has for a scheme."""

import torch

from fsdp_factory._base.errors import PlanError

from . import cuda, npu
from .arithmetic import Arithmetic
from .formats import HiFloat8
from .recipes import Scheme

_KERNELS = {"cuda": (cuda.limits, cuda.OnCuda), "npu": (npu.limits, npu.OnAscend)}


def kernels_need(scheme: Scheme, device: torch.device) -> str | None:
    """What is lacking for real kernels."""
    if isinstance(scheme.weights.format, HiFloat8) and device.type != "npu":
        return "an Ascend 950"
    if device.type not in _KERNELS:
        return "a GPU or an NPU"
    return next(
        (limit for limit, holds in _KERNELS[device.type][0](scheme, device).items() if not holds), None
    )


def choose_arithmetic(scheme: Scheme, device: torch.device) -> Arithmetic:
    if not (need := kernels_need(scheme, device)):
        return _KERNELS[device.type][1](scheme)
    if isinstance(scheme.weights.format, HiFloat8):
        raise PlanError(f"HiFloat8 needs {need}. Use the recipe mxfp8 or float8.")
    return Arithmetic(scheme)
