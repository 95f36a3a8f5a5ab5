"""Our function in transformers' attention interface."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ... import log
from ...errors import PlanError
from ...kernels.block_attention import Scoring
from ...phases import phase
from .blockwise import Operands
from .masks import Visibility, describe_mask
from .passage import IMPLEMENTATION
from .positions import POSITIONS


def register_attention() -> None:
    AttentionInterface.register(IMPLEMENTATION, _never_compiled)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


@phase("attention")
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    on_ascend: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Visibility):
        raise PlanError("its attention is not given a mask that transformers made")
    exchange = attention_mask.passage.exchange
    if any((len(tensor), tensor.shape[2]) != (1, len(exchange.own)) for tensor in (query, key, value)):
        raise PlanError("its attention does not have one query and one key for each token")
    if name := further_operand(options):
        raise PlanError(f"its attention takes {name}")
    if query.device.type == "npu" and not on_ascend:
        log.warning_once(
            "Without use_flash_attn=True, packed and split sequences use slow, unfused attention."
        )
    query, key, value = as_streams(query, key, value)
    softcap = softcap if attention_mask.passage.backbone.caps_scores else None
    scoring = Scoring(scale_of(query, scaling), softcap, dropout, on_ascend)
    operands = Operands(query, torch.cat([key, value], -1), s_aux, scoring)
    with torch.autocast(query.device.type, enabled=False):
        return exchange.attend(operands, attention_mask.visits)[None], None


_never_compiled = torch.compiler.disable(attend)  # its tiles differ from batch to batch


def further_operand(options: Mapping[str, Any]) -> str | None:
    """The name of a bias, or of chosen keys, neither of which tiles can follow."""
    names = (name for name, option in options.items() if isinstance(option, Tensor) and option.ndim > 2)
    return next((name for name in names if name != POSITIONS), None)


def scale_of(query: Tensor, scaling: float | None) -> float:
    return query.shape[-1] ** -0.5 if scaling is None else scaling


def as_streams(*tensors: Tensor) -> list[Tensor]:
    """From [rows, heads, tokens, features] to [all tokens, heads, features], in the dtype to compute in."""
    device = tensors[0].device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensors[0].dtype
    return [tensor.transpose(1, 2).flatten(0, 1).to(dtype) for tensor in tensors]
