"""The arithmetic that training on text needs, whatever is done to get it: no padding, no recomputation."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory.models.layers import is_experts, output_dim, projection_names
from fsdp_factory.models.structure import ancestors, first_names, parameter_aliases
from fsdp_factory.parallel.layout import Layout

_PASSES = 3
"""A product in forward has two like it in backward. A frozen weight spares one."""


@dataclass(frozen=True)
class FlopCount:
    """In floating-point operations."""

    per_token: float
    per_pair: Mapping[int | None, float]
    """For each pair of a query and a key that it sees, by the window of the layers."""
    is_causal: bool

    def of(self, is_real: Tensor, positions: Tensor | None) -> Tensor:
        """Both are [rows, tokens]. The result stays on their device."""
        if not self.is_causal:
            seen = is_real.sum(1, keepdim=True).expand_as(is_real)
        else:
            seen = is_real.cumsum(1) if positions is None else positions + 1
        total = is_real.sum() * self.per_token
        for window, cost in self.per_pair.items():
            total = total + ((seen if window is None else seen.clamp(max=window)) * is_real).sum() * cost
        return total


def count_flops(model: PreTrainedModel, layout: Layout) -> FlopCount | None:
    """None unless one sequence of tokens passes through all layers. Towers for images are left out."""
    config = model.config.get_text_config()
    if (
        model.main_input_name != "input_ids"
        or model.config.is_encoder_decoder
        or layout.modalities.idle is None
    ):
        return None
    stored, per_token = first_names(parameter_aliases(model)), 0.0
    for path, module in model.named_modules():
        if path in layout.modalities.idle:
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            shape = layout.placements[stored[f"{path}.{leaf}" if path else leaf]].shape
            if (share := _share_used(model, path, leaf, shape, config)) is None:
                return None
            per_token += 2 * math.prod(shape) * share * (_PASSES - (not parameter.requires_grad))
    is_causal = model.can_generate() or any(getattr(m, "is_causal", False) is True for m in model.modules())
    return FlopCount(per_token, _attention(config), is_causal)


def _share_used(model: nn.Module, path: str, leaf: str, shape: tuple[int, ...], config: Any) -> float | None:
    """Of a parameter's entries, by which one token is multiplied. None if that cannot be told."""
    module = model.get_submodule(path)
    if len(shape) < 2 or isinstance(module, nn.Embedding) or leaf.endswith("bias"):
        return 0.0
    chosen = getattr(config, "num_experts_per_tok", None)
    if is_experts(module) and leaf in projection_names(module):
        return chosen / shape[0] if isinstance(chosen, int) else None
    is_routed = any("expert" in n.rpartition(".")[2] and "shared" not in n for n in (path, *ancestors(path)))
    is_plain = output_dim(module) is not None or len(shape) == 2 or isinstance(module, nn.Conv1d)
    return 1.0 if is_plain and not is_routed else None


def _attention(config: Any) -> dict[int | None, float]:
    if not isinstance(heads := getattr(config, "num_attention_heads", None), int):
        return {}
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    widths = (getattr(config, "qk_head_dim", None) or head) + (getattr(config, "v_head_dim", None) or head)
    window = getattr(config, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    kinds = Counter(getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers)
    windows = {
        "full_attention": None,
        "attention": None,
        "chunked_attention": None,
        "sliding_attention": window,
    }
    per_pair: Counter[int | None] = Counter()
    for kind, window in windows.items():
        per_pair[window] += kinds[kind] * _PASSES * 2 * heads * widths
    return {window: float(cost) for window, cost in per_pair.items() if cost}
