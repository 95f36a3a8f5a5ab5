"""torch's attention kernels. The public function hides the log-sum-exp, without which blocks cannot merge."""

import torch

_aten = torch.ops.aten

cpu_flash = _aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
cuda_flash = _aten._scaled_dot_product_flash_attention
cuda_flash_backward = _aten._scaled_dot_product_flash_attention_backward
cuda_banded = _aten._flash_attention_forward
cuda_banded_backward = _aten._flash_attention_backward
cuda_efficient = _aten._scaled_dot_product_efficient_attention
cuda_efficient_backward = _aten._scaled_dot_product_efficient_attention_backward
