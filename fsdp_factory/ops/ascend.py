"""What all of Ascend's kernels share."""

import importlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fsdp_factory._base import log


def has(tensor: Tensor) -> bool:
    """Whether it is on an NPU. The ops take no empty tensor, on which there is nothing to gain anyway."""
    return tensor.device.type == "npu" and tensor.numel() > 0


def has_float8() -> bool:
    return ops().npu.get_device_name().startswith("Ascend950")


def ops() -> Any:
    return importlib.import_module("torch_npu")


def within_limits(op: str, limits: Mapping[str, bool]) -> bool:
    """`limits` has what the op's documentation asks for, each with whether it holds."""
    if unmet := next((limit for limit, holds in limits.items() if not holds), None):
        log.warning_once(f"{op} needs {unmet}. Other inputs take the slower reference path.")
    return not unmet
