"""Grouped products and fused permutation for experts that are not dealt out."""

from torch import nn

from fsdp_factory.models.layers import is_experts
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.expert.tensor_parallel import apply_split_experts


def fuse_experts(model: nn.Module) -> list[str]:
    found = [name for name, module in model.named_modules() if is_experts(module)]
    for name in found:
        apply_split_experts(model.get_submodule(name), Group(None))
    return found
