"""Quantizing and multiplying in plain torch. This is the emulation, and what real kernels override."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..grouped import GroupSizes
from .recipes import Scheme
from .scaling import Quantized, Scaling


class Arithmetic:
    """No scale is shared between groups, so an expert's result does not depend on which rank has it."""

    name = "emulated"

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    def quantize(self, matrices: Tensor, scaling: Scaling) -> Quantized:
        return scaling.quantize(matrices)

    def multiply(self, left: Quantized, right: Quantized, dtype: torch.dtype) -> Tensor:
        """left @ right.T"""
        # A power of two changes no mantissa, so bf16 holds such values exactly.
        exact = dtype if dtype == torch.bfloat16 and left.scaling.kind != "float" else torch.float32
        with torch.autocast(left.data.device.type, enabled=False):
            return (left.restored().to(exact) @ right.restored().to(exact).T).to(dtype)

    def by_weight(
        self, rows: Tensor, scaling: Scaling, weight: Quantized, groups: GroupSizes | None
    ) -> Tensor:
        """rows @ weight.T"""
        if not len(rows):
            return rows.new_empty(0, weight.data.shape[-2])
        if groups is None:
            return self.multiply(self.quantize(rows, scaling), weight, rows.dtype)
        parts = enumerate(rows.split(groups.sizes))
        return torch.cat([self.by_weight(own, scaling, weight[index], None) for index, own in parts])

    def over_rows(
        self, left: Tensor, right: Tensor, scalings: Sequence[Scaling], groups: GroupSizes | None
    ) -> Tensor:
        """left.T @ right"""
        if groups is not None:
            parts = zip(left.split(groups.sizes), right.split(groups.sizes), strict=True)
            return torch.stack([self.over_rows(*own, scalings, None) for own in parts])
        if not len(left):
            return left.new_zeros(left.shape[1], right.shape[1])
        if missing := -len(left) % self.scheme.alignment:
            left, right = (F.pad(rows, (0, 0, 0, missing)) for rows in (left, right))
        first, second = (
            self.quantize(rows, own.mT).mT for rows, own in zip((left, right), scalings, strict=True)
        )
        return self.multiply(first, second, left.dtype)
