"""The 8-bit number formats. Their values are held as uint8, which every device and collective can move."""

import functools
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .. import ascend

ASCEND_HIFLOAT8 = 290
_NAN, _SIGN = 0x7F, 0x80
_EXPONENT_BITS, _LOWEST = 0x7F800000, 0x00800000
"""Of fp32: the exponent's bits, and the lowest of them."""


class Format(Protocol):
    @property
    def largest(self) -> float:
        """What the largest value of a tile is scaled to."""

    def encode(self, values: Tensor) -> Tensor:
        """From fp32 no larger than `largest`, to the nearest value."""

    def decode(self, data: Tensor) -> Tensor:
        """To fp32."""


@dataclass(frozen=True)
class Float8:
    dtype: torch.dtype
    mantissa_bits: int
    least_exponent: int

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max

    def encode(self, values: Tensor) -> Tensor:
        if not ascend.has(values):
            return values.to(self.dtype).view(torch.uint8)
        if ascend.has_float8():
            return ascend.ops().npu_dtype_cast(values, self.dtype).view(torch.uint8)
        return self.encode_without_dtype(values)

    def encode_without_dtype(self, values: Tensor) -> Tensor:
        """For chips that have no cast to it. It shifts no bits, which they do on their slow CPU."""
        bits, sizes = values.view(torch.int32), values.abs().nan_to_num(0.0)
        powers = (sizes.view(torch.int32) & _EXPONENT_BITS).clamp(min=(127 + self.least_exponent) * _LOWEST)
        exponents = (powers.float() / _LOWEST).int() - 127
        steps = sizes * ((127 + self.mantissa_bits - exponents) * _LOWEST).view(torch.float32)
        # A mantissa that is rounded up to 2 carries into the exponent, as it should.
        codes = (exponents - self.least_exponent) * 2**self.mantissa_bits + steps.round().int()
        return (codes.masked_fill(values.isnan(), _NAN) + _SIGN * (bits < 0)).to(torch.uint8)

    def decode(self, data: Tensor) -> Tensor:
        if data.is_cuda or torch.compiler.is_compiling():
            return data.view(self.dtype).float()
        return look_up(_values(self.dtype, data.device), data)  # several times faster than the host's cast


@dataclass(frozen=True)
class HiFloat8:
    """Ascend's format reaches 32,768, but is finest near 1. So `largest` leaves most of its range unused."""

    largest: float

    def encode(self, values: Tensor) -> Tensor:
        return ascend.ops().npu_dtype_cast(values, ASCEND_HIFLOAT8)

    def decode(self, data: Tensor) -> Tensor:
        return ascend.ops().npu_dtype_cast(data, torch.float32, ASCEND_HIFLOAT8)


E4M3, E5M2 = Float8(torch.float8_e4m3fn, 3, -6), Float8(torch.float8_e5m2, 2, -14)
FORMATS: dict[str, Format] = {"E4M3": E4M3, "E5M2": E5M2, "HIF8": HiFloat8(15.0)}
GRADIENT_FORMATS = FORMATS | {"HIF8": HiFloat8(224.0)}


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    if codes.ndim > 1 and codes.stride(-2) < codes.stride(-1):  # read in the order of memory
        return look_up(table, codes.mT).mT
    return table.index_select(0, codes.int().flatten()).view(codes.shape)


@functools.cache
def _values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, device="cpu").to(torch.uint8).view(dtype).float().to(device)
