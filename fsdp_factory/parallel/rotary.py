"""Dynamic and long RoPE go by the last position of a batch, which is the last of all data ranks' rows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from fsdp_factory._base.chain import Forward, by_name, chain
from fsdp_factory.runtime.transfer import to_host
from .context.backbone import embed_up_to, is_rotary
from .context.documents import POSITIONS, restarts
from .forward_context import current_context
from .layout import Layout
from .mesh import Mesh

_BY_DOCUMENT = 2**62
"""Stands for the last position where documents are packed, since each of them goes by its own."""


class RotaryLength:
    def __init__(self, model: nn.Module, layout: Layout, mesh: Mesh) -> None:
        rotaries = [module for module in model.modules() if is_rotary(module) and _goes_by_length(module)]
        self.matters, self._packs, self._last = bool(rotaries), layout.context.plan.is_pack, 0
        for module in rotaries:
            chain(module).wrap("rotary.length", self._run)

    def last_position(self, inputs: Mapping[str, Any]) -> int:
        """Of this rank's rows."""
        given = (inputs.get(name) for name in (POSITIONS, "input_ids", "inputs_embeds"))
        if (
            not self.matters
            or (tokens := next((own for own in given if isinstance(own, Tensor)), None)) is None
        ):
            return 0
        if tokens is not inputs.get(POSITIONS):
            cached = (own.get_seq_length() for own in inputs.values() if isinstance(own, Cache))
            return int(next(cached, 0)) + tokens.shape[1] - 1
        positions, mask = torch.atleast_2d(to_host(inputs[POSITIONS])), inputs.get("attention_mask")
        is_real = torch.ones(positions.shape[-2:], dtype=torch.bool)
        if isinstance(mask, Tensor) and mask.shape == is_real.shape:
            is_real = to_host(mask).bool()
        return _BY_DOCUMENT if self._packs or restarts(positions, is_real).any() else int(positions.max())

    def follow(self, last_of_all_ranks: int) -> None:
        self._last = 0 if last_of_all_ranks == _BY_DOCUMENT else last_of_all_ranks

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        inputs = by_name(forward, args, kwargs)
        if not self._last or POSITIONS not in inputs or not current_context().is_of_a_call:
            return forward(*args, **kwargs)
        return embed_up_to(forward, inputs, inputs[POSITIONS], self._last)


def _goes_by_length(rotary: nn.Module) -> bool:
    kinds = str(getattr(rotary, "rope_type", ""))  # one, or one for each kind of layer
    return "dynamic" in kinds or "longrope" in kinds
