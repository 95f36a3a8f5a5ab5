"""torch's flash attention for the CPU."""

from torch import Tensor

from fsdp_factory._base.compat import torch_attention as ops
from .block import Block, Gradients, for_torch, from_torch


def accepts(block: Block) -> bool:
    return block.is_plain_softmax and not block.band


def forward(block: Block) -> tuple[Tensor, Tensor]:
    inputs = _equally_wide(block, block.query, block.key, block.value)
    output, lse = ops.cpu_flash(
        *inputs, 0.0, block.is_causal, attn_mask=block.bias(), scale=block.scoring.scale
    )
    return from_torch(output, block.value), lse[0].T


def backward(block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
    inputs = _equally_wide(block, grad, block.query, block.key, block.value, output)
    query, key, value = ops.cpu_flash_backward(
        *inputs, lse.T[None], 0.0, block.is_causal, attn_mask=block.bias(), scale=block.scoring.scale
    )
    return from_torch(query, block.query), from_torch(key, block.key), from_torch(value, block.value)


def _equally_wide(block: Block, *tensors: Tensor) -> list[Tensor]:
    return [for_torch(tensor, block.features) for tensor in tensors]
