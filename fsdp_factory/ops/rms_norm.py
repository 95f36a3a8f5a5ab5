"""RMS normalization over the last dimension. The input and the weight have one dtype."""

import torch.nn.functional as F
from torch import Tensor

from . import ascend


def reference(inputs: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normalized = inputs * (inputs.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (normalized if weight is None else normalized * weight).to(inputs.dtype)


def fused(inputs: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if not ascend.has(inputs):
        return F.rms_norm(inputs, inputs.shape[-1:], weight, eps)
    if not ascend.within_limits("npu_rms_norm", {"2 to 8 dimensions": 2 <= inputs.ndim <= 8}):
        return reference(inputs, weight, eps)
    gamma = inputs.new_ones(inputs.shape[-1]) if weight is None else weight
    return ascend.ops().npu_rms_norm(inputs, gamma, eps)[0]
