"""Our function in transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...errors import PlanError
from ...kernels.block_attention import Scoring
from .blockwise import Operands
from .masks import Visibility, describe_mask
from .passage import IMPLEMENTATION
from .positions import POSITIONS


def register_attention() -> None:
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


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
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Visibility):
        raise PlanError("its attention is not given a mask that transformers made")
    exchange = attention_mask.passage.exchange
    if any((len(tensor), tensor.shape[2]) != (1, len(exchange.own)) for tensor in (query, key, value)):
        raise PlanError("its attention does not have one query and one key for each token")
    for name, option in options.items():
        if isinstance(option, Tensor) and option.ndim > 2 and name != POSITIONS:  # a bias, or chosen keys
            raise PlanError(f"its attention takes {name}")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    operands = Operands(query, torch.cat([key, value], -1), s_aux, scoring)
    with torch.autocast(device, enabled=False):
        return exchange.attend(operands, attention_mask.visits)[None], None
