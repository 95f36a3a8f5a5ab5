"""The features that come with this package. Each changes one model, and patches nothing in the process."""

from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from .feature import Feature


class _Kernel(Feature):
    optimization_level = 1

    def __init__(self, name: str, module: str, function: str) -> None:
        super().__init__(name)
        self._module, self._function = module, function

    def patch_model(self, model: Any, args: Namespace) -> Sequence[str] | None:
        return getattr(import_module(f".fusion.{self._module}", __package__), self._function)(model)


class _AscendRepair(_Kernel):
    optimization_level, devices = 0, ("npu",)


KERNELS: list[Feature] = [
    _Kernel("use_fused_rmsnorm", "norms", "fuse_norms"),
    _Kernel("use_fused_rotary_pos_emb", "rotary", "fuse_rotary"),
    _Kernel("use_fused_swiglu", "swiglu", "fuse_swiglu"),
    _Kernel("use_flash_attn", "attention", "fuse_attention"),
    _Kernel("moe_grouped_gemm", "experts", "fuse_experts"),
]
REPAIRS: list[Feature] = [_AscendRepair("additive_masks", "additive", "keep_additive_masks")]
