"""Which batches that are neither packed nor split gain from one varlen call in place of a dense mask.

A mask rules out flash attention, repeats the key heads, and has cuDNN build a plan for each new length.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from fsdp_factory._base.chain import Forward, has_foreign_forward
from fsdp_factory._base.compat.hf_models import attention_of
from fsdp_factory._base.compat.torch_autograd import has_users_hooks
from fsdp_factory._base.errors import PlanError
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.configuration import all_configs
from fsdp_factory.ops.attention import Band, Block, Scoring, kernel_for
from fsdp_factory.runtime.transfer import to_device, to_host
from ..dry_run.run import DryRun
from ..forward_context import current_context
from ..layout import Layout
from ..mesh import Mesh
from .check import check_varlen

_TEXT = {"input_ids", "attention_mask", "position_ids", "labels", "use_cache", "num_items_in_batch"}
_DROPOUT = re.compile("att.*drop")


class Unpadding:
    def __init__(self, model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
        self._model, self._config, self._mesh = model, model.config.get_text_config(), mesh
        self.is_on = (
            layout.context.plan.is_varlen
            and not layout.chunks.blocks
            and layout.head.is_transformers_own
            and takes_bands(mesh.device, layout.compute_dtype)
            and self._has_plain_scores()
            and _can_pack(layout.context.dry_run)
        )

    def suits(self, inputs: Mapping[str, Any]) -> bool:
        gains = self._is_plain(inputs) and self._gains(inputs["input_ids"], inputs.get("attention_mask"))
        return gains and not self._is_watched()

    def run_full_rows(self, forward: Forward, inputs: Mapping[str, Any]) -> Any:
        """For full rows, which transformers would wait for the device to find neither padded nor packed."""
        with overridden(masking_utils, "find_packed_sequence_indices", lambda _: None):
            return forward(**{**inputs, "attention_mask": None})

    def has_full_rows(self, inputs: Mapping[str, Any]) -> bool:
        mask = inputs.get("attention_mask")
        if not self._is_plain(inputs) or inputs.get("position_ids") is not None:
            return False
        if mask is not None:  # a model that is given none may make one from its pad token
            tokens, pad = to_host(inputs["input_ids"]), getattr(self._config, "pad_token_id", None)
            if (
                mask.shape != tokens.shape
                or (to_host(mask) != 1).any()
                or (pad is not None and pad in tokens)
            ):
                return False
        return not self._is_watched()

    def _is_plain(self, inputs: Mapping[str, Any]) -> bool:
        """Only text of which the caller takes just the loss. Nothing else is known to stay the same."""
        given, tokens = {name for name, own in inputs.items() if own is not None}, inputs.get("input_ids")
        if not (self.is_on and current_context().loss and given <= _TEXT):
            return False
        if not isinstance(tokens, Tensor) or tokens.ndim != 2 or not tokens.numel():
            return False
        return self._has_plain_scores()

    def _has_plain_scores(self) -> bool:
        config, attention = self._config, attention_of(self._config)
        drops = any(rate for name, rate in vars(config).items() if _DROPOUT.search(name))
        caps = attention == "eager" and getattr(config, "attn_logit_softcapping", None)
        return attention in ("sdpa", "eager") and not (drops or caps or config.output_attentions)

    def _gains(self, tokens: Tensor, mask: Tensor | None) -> bool:
        config, attention = self._config, attention_of(self._config)
        if mask is not None and (mask.shape != tokens.shape or to_host(mask).max() > 1):
            return False
        # Without a mask, SDPA has CUDA's fastest kernel.
        has_window = (getattr(config, "sliding_window", None) or torch.inf) < tokens.shape[1]
        is_padded = mask is not None and not to_host(mask).all()
        return is_padded or has_window or attention == "eager" or self._mesh.device.type == "npu"

    def _is_watched(self) -> bool:
        if self._mesh.batch.size > 1:  # these ranks must decide alike
            return bool(current_context().hooked)
        inner = (module for module in self._model.modules() if module is not self._model)
        return any(has_users_hooks(module) or has_foreign_forward(module) for module in inner)


def takes_bands(device: torch.device, dtype: torch.dtype) -> bool:
    heads = torch.empty(2, 1, 64, dtype=dtype, device=device)
    block = Block(heads, heads, heads, Scoring(1.0, on_ascend=True), True, band=Band([1, 2], None, device))
    return kernel_for(block) is not None


def _can_pack(dry_run: DryRun | None) -> bool:
    """There is no dry run left if all batches take varlen attention anyway."""
    if dry_run is None:
        return False
    try:
        backbone = dry_run.recall("varlen", lambda: check_varlen(dry_run))
    except PlanError:
        return False
    return backbone.has_only_attention and not backbone.counting_sites


def with_ordinary_padding(model: PreTrainedModel, tokens: Tensor, is_real: Tensor) -> Tensor:
    """For padding that nothing depends on.

    The pad token's embedding may be zero, and stay so where it sees no text. A square root of that, as in
    Gemma 3n, would turn its gradient of zero into NaN.
    """
    settings = (item for config in all_configs(model.config) for item in vars(config).items())
    special = {value for name, value in settings if "token" in name and isinstance(value, int)}
    ordinary = min(set(range(len(special) + 1)) - special)
    return tokens.where(to_device(is_real.view(tokens.shape), tokens.device), ordinary)
