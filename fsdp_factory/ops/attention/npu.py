"""Ascend's fused attention, in its TND layout, which is that of a block."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import ascend
from .block import Block, Gradients, widened

_OWN_MASK, _CAUSAL, _WINDOW = 1, 3, 4
"""Values of `sparse_mode`."""
_MOST_DOCUMENTS, _MOST_TOKENS = 1024, 2**20
_LANES = 8
"""Copies of each softmax statistic."""


def accepts(block: Block) -> bool:
    if not block.scoring.on_ascend:
        return False
    if block.band and (len(block.band.ends) > _MOST_DOCUMENTS or len(block.key) > _MOST_TOKENS):
        return False  # its documents will come one by one
    limits = {
        "scores without soft-capping or dropout": block.is_plain_softmax,
        "at most 256 heads": block.query.shape[1] <= 256,
        "at most 512 features in a head": block.features <= 512,
        "at most 1,048,576 tokens": max(len(block.query), len(block.key)) <= _MOST_TOKENS,
    }
    return ascend.within_limits("npu_fusion_attention", limits)


def forward(block: Block) -> tuple[Tensor, Tensor]:
    output, largest, total, *_ = ascend.ops().npu_fusion_attention(
        *_equally_wide(block, block.query, block.key, block.value),
        scale=block.scoring.scale,
        **_options(block),
    )
    return output[..., : block.value.shape[-1]], largest[..., 0] + total[..., 0].log()


def backward(block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
    *inputs, output = _equally_wide(block, block.query, block.key, block.value, grad, output)
    # The op takes a weight to be exp(score - max) / sum, so these give it the softmax over all blocks.
    largest = lse.unsqueeze(-1).repeat(1, 1, _LANES)
    grads = ascend.ops().npu_fusion_attention_grad(
        *inputs,
        softmax_max=largest,
        softmax_sum=torch.ones_like(largest),
        attention_in=output,
        scale_value=block.scoring.scale,
        **_options(block),
    )
    return block.narrowed(*grads[:3])


def _options(block: Block) -> dict[str, Any]:
    """With no mask the op attends everywhere, whatever the mode. In a mask, true means hidden."""
    options: dict[str, Any] = {
        "head_num": block.query.shape[1],
        "input_layout": "TND",
        "softmax_layout": "TND",
        "actual_seq_qlen": block.band.ends if block.band else [len(block.query)],
        "actual_seq_kvlen": block.band.ends if block.band else [len(block.key)],
    }
    if block.mask is not None:
        options |= {"sparse_mode": _OWN_MASK, "atten_mask": ~block.mask}
    elif block.is_causal:
        options |= {"sparse_mode": _CAUSAL, "atten_mask": _triangle(block.query.device)}
    if block.band and block.band.window:
        options |= {"sparse_mode": _WINDOW, "pre_tockens": block.band.window - 1, "next_tockens": 0}
    return options


@functools.cache
def _triangle(device: torch.device) -> Tensor:
    """Stands for a causal mask of any size."""
    return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1).to(device)


def _equally_wide(block: Block, *tensors: Tensor) -> list[Tensor]:
    return [widened(tensor, block.features) for tensor in tensors]
