"""Saying when experts will run one after another, with the host waiting for the device in every layer."""

from collections.abc import Iterator

import torch
from torch import nn

from ...kernels import grouped
from ...models.layers import is_experts
from ..layout import Layout


def slow_experts(model: nn.Module, layout: Layout, device: torch.device) -> Iterator[str]:
    found = {name for name, module in model.named_modules() if is_experts(module)}
    as_transformers_has_them = found - {*layout.experts.grids, *layout.tensor.experts}
    if device.type == "npu" and as_transformers_has_them and "moe_grouped_gemm" not in layout.config.features:
        yield "On an NPU, transformers runs the experts one by one. Set moe_grouped_gemm=True."
    if device.type == "cuda" and found and not grouped.has_cuda_kernel(device, layout.compute_dtype):
        yield "torch runs the experts one by one, except in bf16 on GPUs of compute capability 9 or 10."
