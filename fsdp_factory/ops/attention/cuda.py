"""torch's fused attention kernels for CUDA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsdp_factory._base.compat import torch_attention as ops
from .block import Block, Gradients, for_torch, from_torch, widened

_FEATURE_ALIGNMENT, _BIAS_ALIGNMENT, _LOG_TOTAL_ALIGNMENT = 8, 16, 32


class Flash:
    """Half precision on Ampere or later, with no mask."""

    def accepts(self, block: Block) -> bool:
        return not block.band and _suits_flash(block)

    def forward(self, block: Block) -> tuple[Tensor, Tensor]:
        inputs = _prepared(block, block.query, block.key, block.value)
        output, lse, *_ = ops.cuda_flash(*inputs, 0.0, block.is_causal, scale=block.scoring.scale)
        return from_torch(output, block.value), lse[0].T

    def backward(self, block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        unused_state = torch.empty(2, dtype=torch.uint64, device=grad.device)
        query, key, value = ops.cuda_flash_backward(
            *_prepared(block, grad, block.query, block.key, block.value, output),
            lse.T[None].contiguous(),
            *(None, None, len(block.query), len(block.key)),  # one sequence, so no table of lengths
            *(0.0, block.is_causal, unused_state, unused_state),
            scale=block.scoring.scale,
        )
        return from_torch(query, block.query), from_torch(key, block.key), from_torch(value, block.value)


class Banded:
    """The same kernel, through the entry that takes documents and a window."""

    def accepts(self, block: Block) -> bool:
        return block.band is not None and not torch.version.hip and _suits_flash(block)

    def forward(self, block: Block) -> tuple[Tensor, Tensor]:
        inputs = _widened(block, block.query, block.key, block.value)
        output, lse, *_ = ops.cuda_banded(*inputs, return_debug_mask=False, **self._options(block))
        return output[..., : block.value.shape[-1]], lse.T

    def backward(self, block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        unused_state = torch.empty(2, dtype=torch.uint64, device=grad.device)
        grads = ops.cuda_banded_backward(
            *_widened(block, grad, block.query, block.key, block.value, output),
            lse.T.contiguous(),
            rng_state=unused_state,
            unused=unused_state,
            **self._options(block),
        )
        return block.narrowed(*grads)

    def _options(self, block: Block) -> dict[str, Any]:
        band = block.band
        assert band is not None
        return {
            "cum_seq_q": band.bounds,
            "cum_seq_k": band.bounds,
            "max_q": band.longest,
            "max_k": band.longest,
            "dropout_p": 0.0,
            "is_causal": block.is_causal,
            "scale": block.scoring.scale,
        } | ({"window_size_left": band.window - 1, "window_size_right": 0} if band.window else {})


class Efficient:
    """Takes masks and fp32, but needs a key head for every query head."""

    def accepts(self, block: Block) -> bool:
        has_dtype = block.query.dtype != torch.bfloat16 or _capability(block) >= (8, 0)
        return block.is_plain_softmax and not block.band and has_dtype

    def forward(self, block: Block) -> tuple[Tensor, Tensor]:
        output, lse, *_ = ops.cuda_efficient(
            *_prepared(block, block.query, *_ungrouped(block)),
            *(_aligned_bias(block), True, 0.0, block.is_causal),
            scale=block.scoring.scale,
        )
        return from_torch(output, block.value), lse[0, :, : len(block.query)].T

    def backward(self, block: Block, output: Tensor, lse: Tensor, grad: Tensor) -> Gradients:
        padding = (0, -len(lse) % _LOG_TOTAL_ALIGNMENT * (not torch.version.hip))
        unused_state = torch.empty((), dtype=torch.long, device="cpu")
        query, key, value, _ = ops.cuda_efficient_backward(
            *_prepared(block, grad, block.query, *_ungrouped(block)),
            _aligned_bias(block),
            *_prepared(block, output),
            F.pad(lse.T[None], padding, value=torch.inf).contiguous(),
            *(unused_state, unused_state, 0.0, [True, True, True, False], block.is_causal),
            scale=block.scoring.scale,
        )
        return from_torch(query, block.query), _regrouped(key, block.key), _regrouped(value, block.value)


def _suits_flash(block: Block) -> bool:
    return (
        block.is_plain_softmax
        and block.mask is None
        and block.query.dtype != torch.float32
        # Backward on wider heads needs a data-centre card.
        and _features(block) <= (256 if _capability(block) in ((8, 0), (9, 0)) else 192)
        and _capability(block) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )


def _capability(block: Block) -> tuple[int, int]:
    return torch.cuda.get_device_capability(block.query.device)


def _features(block: Block) -> int:
    return block.features + -block.features % _FEATURE_ALIGNMENT


def _widened(block: Block, *tensors: Tensor) -> list[Tensor]:
    # The kernels assume aligned, dense rows, which views of a joint key-value tensor need not have.
    return [widened(tensor.contiguous(), _features(block)) for tensor in tensors]


def _prepared(block: Block, *tensors: Tensor) -> list[Tensor]:
    return [for_torch(tensor, _features(block)) for tensor in _widened(block, *tensors)]


def _ungrouped(block: Block) -> list[Tensor]:
    group = block.query.shape[1] // block.key.shape[1]
    return [tensor.repeat_interleave(group, 1) for tensor in (block.key, block.value)]


def _regrouped(grad: Tensor, like: Tensor) -> Tensor:
    return from_torch(grad, like).unflatten(1, (like.shape[1], -1)).sum(2, dtype=torch.float32)


def _aligned_bias(block: Block) -> Tensor | None:
    if (bias := block.bias()) is None:
        return None
    keys = bias.shape[1]
    return F.pad(bias, (0, -keys % _BIAS_ALIGNMENT))[:, :keys].expand(1, block.query.shape[1], -1, -1)
