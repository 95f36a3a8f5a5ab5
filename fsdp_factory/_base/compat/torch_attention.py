"""torch's attention kernels. The public function hides the log-sum-exp, without which blocks cannot merge.

Each is looked up when it is used, so a release that lacks one still serves whatever does not need it.
"""

from typing import Any

import torch

_OPERATORS = {
    "cpu_flash": "_scaled_dot_product_flash_attention_for_cpu",
    "cpu_flash_backward": "_scaled_dot_product_flash_attention_for_cpu_backward",
    "cuda_flash": "_scaled_dot_product_flash_attention",
    "cuda_flash_backward": "_scaled_dot_product_flash_attention_backward",
    "cuda_banded": "_flash_attention_forward",
    "cuda_banded_backward": "_flash_attention_backward",
    "cuda_efficient": "_scaled_dot_product_efficient_attention",
    "cuda_efficient_backward": "_scaled_dot_product_efficient_attention_backward",
}


def __getattr__(name: str) -> Any:
    if name not in _OPERATORS:
        raise AttributeError(name)
    return getattr(torch.ops.aten, _OPERATORS[name])
