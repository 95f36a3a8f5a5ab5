"""Counting the tokens that each expert gets."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory.models.layers import is_experts

from ..forward_context import current_context
from ..mesh import Mesh
from .compute import count_tokens, routing_arguments


class ExpertUsage:
    """Must be built before the experts are dealt out, while their weights still tell how many there are."""

    def __init__(self, model: nn.Module, _: object, mesh: Mesh) -> None:
        self._mesh, self._counts = mesh, dict[str, Tensor]()
        for name, module in model.named_modules():
            if is_experts(module):
                self._counts[name] = torch.zeros(len(module.down_proj), dtype=torch.long, device=mesh.device)
                module.register_forward_pre_hook(functools.partial(self._count, name), with_kwargs=True)

    def take(self) -> dict[str, Tensor]:
        if not self._counts:
            return {}
        totals = self._mesh.cp.all_reduce(torch.cat(list(self._counts.values())))
        totals = self._mesh.sum_over_data_ranks(totals).cpu()
        sizes = [len(counts.zero_()) for counts in self._counts.values()]
        return dict(zip(self._counts, totals.split(sizes), strict=True))

    def _count(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = current_context().cp
        is_copy = self._mesh.cp.rank > 0 and not (state and state.sharding.group.size > 1)
        if module.training and not (is_in_backward() or is_copy):
            _, chosen, _ = routing_arguments(args, kwargs)
            self._counts[name] += count_tokens(chosen, len(self._counts[name]))
