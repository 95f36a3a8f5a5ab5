"""torchao's matmuls, which it does not export. It is imported late, since that takes seconds."""

import torch
from torch import Tensor


def float8_matmul(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, dtype: torch.dtype, is_fast: bool
) -> Tensor:
    from torchao.float8.float8_ops import addmm_float8_unwrapped

    return addmm_float8_unwrapped(left, left_scales, right, right_scales, dtype, use_fast_accum=is_fast)


def mx_matmul(left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.utils import to_blocked

    first, second = (to_blocked(own).view(torch.float8_e8m0fnu) for own in (left_scales, right_scales))
    return torch._scaled_mm(left, right, first, second, out_dtype=torch.bfloat16)
