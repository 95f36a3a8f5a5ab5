"""Frozen weights in NF4 or int8. Along the last dimension, each 64 values are bytes that end in their scale.

So a block needs nothing but itself, and any cut between blocks is a cut of bytes. torchao's NF4 has the same
values, but quantizes the scales again around their mean over the tensor, which a shard would not know.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
_NF4 = (-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0)
_NF4 += (0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0)  # type: ignore[assignment]
"""Quantiles of the normal distribution, from the QLoRA paper."""
_SCALE = torch.bfloat16
"""Of a block's largest magnitude. Any compute dtype gives it back, so quantizing twice changes nothing."""


@dataclass(frozen=True)
class BlockFormat:
    name: str

    @property
    def block_bytes(self) -> int:
        return (BLOCK // 2 if self.name == "nf4" else BLOCK) + _SCALE.itemsize

    def width(self, columns: int) -> int:
        return -(-columns // BLOCK) * self.block_bytes

    def quantize(self, values: Tensor) -> Tensor:
        blocks = F.pad(values.float(), (0, -values.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
        scales = blocks.abs().amax(-1, keepdim=True).to(_SCALE)
        blocks = blocks / scales.float().clamp(min=torch.finfo(_SCALE).tiny)
        if self.name == "nf4":
            codes = torch.bucketize(blocks, _tables(blocks.device)[0], out_int32=True).to(torch.uint8)
            codes = codes[..., ::2] * 16 + codes[..., 1::2]
        else:
            codes = blocks.mul_(127).round_().clamp_(-127, 127).to(torch.int8).view(torch.uint8)
        return torch.cat([codes, scales.view(torch.uint8)], -1).flatten(-2)

    def dequantize(self, packed: Tensor) -> Tensor:
        """In fp32, with the last block's padding."""
        codes, scales = packed.unflatten(-1, (-1, self.block_bytes)).tensor_split([-_SCALE.itemsize], -1)
        if self.name == "nf4":
            values = F.embedding(codes.int(), _tables(packed.device)[1]).flatten(-2)
        else:
            values = codes.view(torch.int8).float().div_(127)
        return values.mul_(scales.contiguous().view(_SCALE)).flatten(-2)


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The bounds between NF4's values, and the two values of each byte."""
    with torch.inference_mode(False):
        values = torch.tensor(_NF4, device="cpu")
        return (values[:-1] + values.diff() / 2).to(device), torch.cartesian_prod(values, values).to(device)
