"""The FP8 ops of the Ascend 950."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ascend
from ..grouped import OVER_ROWS, OVER_THE_SUM, GroupSizes, multiply_on_ascend, suits_ascend
from .formats import ASCEND_HIFLOAT8, Float8
from .recipes import Arithmetic, Scheme
from .scaling import Quantized, Scaling

_BLOCK, _E8M0 = 32, 293
_ROUND_SCALES_UP = 1
"""The ops' `scale_alg`."""


def limits(scheme: Scheme, device: torch.device) -> dict[str, bool]:
    return {
        "an Ascend 950": ascend.has_float8(),
        "blocks of 32": not scheme.is_mx or scheme.alignment == _BLOCK,
    }


class OnAscend(Arithmetic):
    name = "with torch_npu's kernels"

    def quantize(self, matrices: Tensor, scaling: Scaling) -> Quantized:
        if scaling.tile not in ((1, _BLOCK), (_BLOCK, 1)):
            return super().quantize(matrices, scaling)
        if not matrices.is_contiguous() and matrices.mT.is_contiguous():  # the op would copy it
            return self.quantize(matrices.mT, scaling.mT).mT
        axis = scaling.tile.index(_BLOCK) - 2
        data, pairs = ascend.ops().npu_dynamic_mx_quant(
            matrices, axis=axis, dst_type=_dtype(scaling), block_size=_BLOCK, scale_alg=_ROUND_SCALES_UP
        )
        scales = pairs.movedim(-1, axis).flatten(axis - 1, axis).narrow(axis, 0, data.shape[axis] // _BLOCK)
        return Quantized(data.view(torch.uint8), scales, scaling)

    def multiply(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        if not ascend.within_limits(
            "npu_quant_matmul", {"sizes below 65,536": max(right.data.shape) < 65536}
        ):
            return super().multiply(left, right, dtype)
        options: dict[str, Any] = {}
        if self.scheme.is_mx:
            (one, first), (other, second) = _as_it_lies(left), _as_it_lies(right)
            second = second.transpose(0, 1)
            options = {"pertoken_scale_dtype": _E8M0, "scale_dtype": _E8M0, "group_sizes": [1, 1, _BLOCK]}
        else:
            one, other = left.typed(), right.typed()
            first, second = left.scales_by_row().reciprocal().flatten(), right.scales.reciprocal().flatten()
            if not isinstance(left.scaling.format, Float8):
                options = {"x1_dtype": ASCEND_HIFLOAT8, "x2_dtype": ASCEND_HIFLOAT8}
        return ascend.ops().npu_quant_matmul(
            one, other.T, second, pertoken_scale=first, output_dtype=dtype, **options
        )

    def by_weight(
        self, rows: Tensor, scaling: Scaling, weight: Quantized, groups: GroupSizes | None
    ) -> Tensor:
        if groups is None or not self._takes_groups(rows, weight.data.shape):
            return super().by_weight(rows, scaling, weight, groups)
        left = self.quantize(rows, scaling)
        options = _grouped_mx(_paired(left), _paired(weight).transpose(1, 2), rows.dtype)
        return multiply_on_ascend(left.typed(), weight.typed().mT, groups.ends.long(), OVER_ROWS, **options)

    def over_rows(
        self, left: Tensor, right: Tensor, scalings: Sequence[Scaling], groups: GroupSizes | None
    ) -> Tensor:
        if groups is None or not self._takes_groups(
            left, (len(groups.counts), left.shape[1], right.shape[1])
        ):
            return super().over_rows(left, right, scalings, groups)
        (first, first_scales), (second, second_scales) = (
            ascend.ops().npu_grouped_dynamic_mx_quant(
                rows.contiguous(),
                groups.ends,
                dst_type=_dtype(own),
                blocksize=_BLOCK,
                scale_alg=_ROUND_SCALES_UP,
            )
            for rows, own in zip((left, right), scalings, strict=True)
        )
        options = _grouped_mx(first_scales.transpose(0, 1), second_scales, left.dtype)
        return multiply_on_ascend(first.T, second, groups.ends.long(), OVER_THE_SUM, **options)

    def _takes_groups(self, rows: Tensor, weight_shape: Sequence[int]) -> bool:
        return (
            self.scheme.is_mx and len(rows) > 0 and rows.dtype != torch.float32 and suits_ascend(weight_shape)
        )


def _dtype(scaling: Scaling) -> torch.dtype:
    return cast(Float8, scaling.format).dtype


def _paired(operand: Quantized) -> Tensor:
    """The ops take a row's scales two by two."""
    scales = operand.scales_by_row()
    return F.pad(scales, (0, scales.shape[-1] % 2)).unflatten(-1, (-1, 2))


def _as_it_lies(operand: Quantized) -> tuple[Tensor, Tensor]:
    """Values and paired scales. The op takes a transposed matrix, if its scales are transposed too."""
    if operand.data.is_contiguous() or not operand.data.T.is_contiguous():
        return operand.typed(), _paired(operand)
    return operand.mT.typed().T, _paired(operand).transpose(0, 1).contiguous().transpose(0, 1)


def _grouped_mx(left_scales: Tensor, right_scales: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "per_token_scale": [left_scales],
        "scale": [right_scales],
        "per_token_scale_dtype": _E8M0,
        "scale_dtype": _E8M0,
        "output_dtype": dtype,
    }
