"""Reading quantized checkpoints: FP8 and MXFP4 are dequantized slice by slice, and the rest is refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdp_factory._base.boxes import Box
from fsdp_factory._base.errors import PlanError
from .files import Stored

_METHODS = ("fp8", "mxfp4")
_DEQUANTIZE_FIRST = "Dequantize the checkpoint first, or start from its unquantized release."
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BLOCK = 32


def check_quantization(settings: Mapping[str, Any] | None) -> None:
    if settings and settings.get("quant_method") not in _METHODS:
        raise PlanError(
            f"the checkpoint is quantized with quant_method={settings.get('quant_method')!r}; only "
            f"{' and '.join(_METHODS)} can be read. {_DEQUANTIZE_FIRST}"
        )


def dequantized(tensors: Mapping[str, Tensor], settings: Mapping[str, Any] | None) -> dict[str, Stored]:
    """The tensors with each quantized weight and its scales replaced by one readable weight."""
    check_quantization(settings)
    result: dict[str, Stored] = dict(tensors)
    for key, tensor in tensors.items():
        if (scale_key := f"{key}_scale_inv") in tensors:
            result[key] = _Fp8.checked(
                key, tensor, tensors[scale_key], (settings or {}).get("weight_block_size")
            )
            del result[scale_key]
        elif key.endswith("_blocks") and (scale_key := key.removesuffix("blocks") + "scales") in tensors:
            result[key.removesuffix("_blocks")] = _Mxfp4.checked(key, tensor, tensors[scale_key])
            del result[key], result[scale_key]
    return result


def refuse_raw(key: str, dtype: torch.dtype) -> None:
    """For a tensor that is about to fill a floating-point weight."""
    if dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex):
        raise PlanError(f"{key} is stored as {dtype} with no scales that can be read. {_DEQUANTIZE_FIRST}")


def _as_float(scales: Tensor) -> Tensor:
    """Scales of one byte are exponents."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


@dataclass(frozen=True)
class _Fp8:
    """One scale per block of the last two dimensions; the last blocks may be partial."""

    values: Tensor
    scales: Tensor
    block: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def checked(cls, key: str, values: Tensor, scales: Tensor, block: Sequence[int] | None) -> "_Fp8":
        if values.dtype not in (torch.float8_e4m3fn, torch.float8_e5m2) or values.ndim < 2:
            raise PlanError(f"{key} has scales but is no FP8 matrix ({values.dtype}). {_DEQUANTIZE_FIRST}")
        if scales.numel() == 1:
            return cls(values, scales.reshape([1] * values.ndim), tuple(values.shape))
        sizes = (*[1] * (values.ndim - 2), *(block or values.shape[-2:]))
        if scales.shape != tuple(math.ceil(n / size) for n, size in zip(values.shape, sizes, strict=True)):
            raise PlanError(
                f"{key} of shape {list(values.shape)} has scales of shape {list(scales.shape)}, which do "
                f"not fit the config's weight_block_size={block}. {_DEQUANTIZE_FIRST}"
            )
        return cls(values, scales, sizes)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, box: Box, /) -> Tensor:
        scales = _as_float(self.scales)
        for dim, (span, size) in enumerate(zip(box, self.block, strict=True)):
            scales = scales.index_select(dim, torch.arange(span.start, span.stop) // size)
        return self.values[box].float().mul_(scales)


@dataclass(frozen=True)
class _Mxfp4:
    """Experts as `[expert, out, in / 32, 16]` pairs of E2M1 values; the model has `[expert, in, out]`."""

    pairs: Tensor
    scales: Tensor
    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def checked(cls, key: str, pairs: Tensor, scales: Tensor) -> "_Mxfp4":
        is_bytes = pairs.dtype == scales.dtype == torch.uint8
        if not is_bytes or scales.ndim != 3 or pairs.shape != (*scales.shape, _MX_BLOCK // 2):
            raise PlanError(f"{key} and its scales are not laid out as MXFP4 experts. {_DEQUANTIZE_FIRST}")
        return cls(pairs, scales)

    @property
    def shape(self) -> torch.Size:
        experts, outputs, blocks = self.scales.shape
        return torch.Size((experts, blocks * _MX_BLOCK, outputs))

    def __getitem__(self, box: Box, /) -> Tensor:
        experts, inputs, outputs = box
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        matrices = []
        for pairs, scales in zip(self.pairs[experts, outputs], self.scales[experts, outputs], strict=True):
            codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)
            values = table[codes.int()].mul_(_as_float(scales).unsqueeze(-1))
            matrices.append(values.flatten(-2).T[inputs].to(self.dtype))
        return torch.stack(matrices)
