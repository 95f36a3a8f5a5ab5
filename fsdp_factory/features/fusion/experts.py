"""Grouped products and fused permutation for experts that are not dealt out."""

from torch import nn

from fsdp_factory._base.chain import has_foreign_implementation
from fsdp_factory.models.layers import is_experts
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.expert.tensor_parallel import apply_split_experts


def fuse_experts(model: nn.Module) -> list[str]:
    found = [name for name, m in model.named_modules() if is_experts(m) and not has_foreign_implementation(m)]
    for name in found:
        apply_split_experts("kernel.experts", model.get_submodule(name), Group(None))
    return found
