"""Which values of a matrix share a scale, and how that scale is chosen. The rounding is torchao's."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from .formats import Float8, Format, look_up

_BIAS, _NOT_A_NUMBER = 127, 255
_LEAST_PEAK = 1e-12


@dataclass(frozen=True)
class Scaling:
    format: Format
    tile: tuple[int | None, int | None]
    """Rows and columns that share a scale. None is all of them."""
    kind: Literal["mx", "float", "power of 2"]
    """An `mx` scale is the E8M0 byte that restores a value. The others are the fp32 factor that made it."""

    @property
    def mT(self) -> "Scaling":
        return replace(self, tile=self.tile[::-1])

    def magnitudes(self, matrices: Tensor) -> Tensor:
        return self._tiles(matrices).abs().amax((-3, -1)).float()

    def peaks(self, magnitudes: Tensor) -> Tensor:
        """What scales depend on, in a dtype that HCCL reduces. A tile's is the largest of its parts'."""
        if self.kind != "mx":
            return magnitudes
        exponents = (magnitudes / self.format.largest).log2().ceil().clamp(-_BIAS, _BIAS) + _BIAS
        return (exponents.nan_to_num(_NOT_A_NUMBER) - 128).to(torch.int8)

    def scales(self, peaks: Tensor) -> Tensor:
        if self.kind == "mx":
            return (peaks.short() + 128).to(torch.uint8)
        factors = torch.full_like(peaks, self.format.largest) / peaks.clamp(min=_LEAST_PEAK)
        return factors if self.kind == "float" else factors.log2().floor().exp2()

    def quantize(self, matrices: Tensor, scales: Tensor | None = None) -> "Quantized":
        if scales is None:
            scales = self.scales(self.peaks(self.magnitudes(matrices)))
        factors = look_up(_mx_factors(scales.device)[0], scales) if self.kind == "mx" else scales
        scaled = (self._tiles(matrices) * factors[..., None, :, None]).flatten(-4, -3).flatten(-2)
        largest = self.format.largest
        return Quantized(self.format.encode(scaled.clamp_(-largest, largest)), scales, self)

    def restore(self, data: Tensor, scales: Tensor) -> Tensor:
        values = self.format.decode(data)
        if self.kind == "mx":
            self._tiles(values).mul_(look_up(_mx_factors(scales.device)[1], scales)[..., None, :, None])
        else:
            self._tiles(values).div_(scales[..., None, :, None])
        return values

    def _tiles(self, matrices: Tensor) -> Tensor:
        """A view as [..., tiles down, rows, tiles across, columns]."""
        rows, columns = (
            (full // size, size) if size else (1, full)
            for size, full in zip(self.tile, matrices.shape[-2:], strict=True)
        )
        return matrices.unflatten(-1, columns).unflatten(-3, rows)


@dataclass(frozen=True)
class Quantized:
    """A matrix or a stack of them, with a scale for each tile."""

    data: Tensor
    scales: Tensor
    scaling: Scaling

    @property
    def mT(self) -> "Quantized":
        return Quantized(self.data.mT, self.scales.mT, self.scaling.mT)

    def __getitem__(self, index: int) -> "Quantized":
        return Quantized(self.data[index], self.scales[index], self.scaling)

    def restored(self) -> Tensor:
        """In fp32."""
        return self.scaling.restore(self.data, self.scales)

    def typed(self) -> Tensor:
        """As kernels take it: contiguous, and in the format's own dtype if torch has one."""
        data, format = self.data.contiguous(), self.scaling.format
        return data.view(format.dtype) if isinstance(format, Float8) else data

    def scales_by_row(self) -> Tensor:
        rows = self.scaling.tile[0] or self.data.shape[-2]
        return self.scales.contiguous() if rows == 1 else self.scales.repeat_interleave(rows, -2)


@functools.cache
def _mx_factors(device: torch.device) -> Tensor:
    """By scale, the factor that quantizes and the one that restores. The least scale flushes to zero."""
    exponents = range(-_BIAS, _BIAS + 1)
    quantizing = [1.0, *(2.0**-exponent for exponent in exponents[1:]), torch.nan]
    return torch.tensor([quantizing, [*(2.0**exponent for exponent in exponents), torch.nan]], device=device)
