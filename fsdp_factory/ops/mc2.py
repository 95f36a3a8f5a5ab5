"""Ascend's MC2 ops, which overlap the experts' all-to-all with their grouped GEMMs.

Each op is the other's adjoint. Weights are [this rank's experts, inputs, outputs].
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from fsdp_factory._base.compat.torch_internals import hccl_communicator
from . import ascend
from .grouped import weight_gradient

GROUP_SIZES = {"Ascend910_9": [8, 16, 32, 64, 128], "Ascend950": [2, 4, 8, 16, 32, 64]}
"""By how a chip's name begins."""
LEAST_TRAFFIC, MOST_TRAFFIC = 2 * 2**20, 100 * 2**20
"""Bytes that a rank sends to each rank, at the width of the op's input. Some releases of CANN insist."""


def limits(ranks: int, experts: int, widest: int, dtype: torch.dtype) -> dict[str, bool]:
    """These are the same on all ranks of a group, as they must be for a collective."""
    chip = ascend.ops().npu.get_device_name()
    sizes = next((own for prefix, own in GROUP_SIZES.items() if chip.startswith(prefix)), [])
    return {
        "an Atlas A3 or an Ascend 950": bool(sizes),
        "bf16 or fp16": dtype in (torch.bfloat16, torch.float16),
        f"an ep_size among {sizes}": ranks in sizes,
        "at most 256 experts, and 32 on a rank": experts <= min(256, 32 * ranks),
        "widths below 65,536": widest < 65536,
    }


def fewest_rows(experts_of_peer: int, row_bytes: int) -> int:
    """What a rank must send to each expert. Never 0, on which the ops are reported to hang."""
    return -(-LEAST_TRAFFIC // (experts_of_peer * row_bytes))


@dataclass(frozen=True)
class Traffic:
    group: dist.ProcessGroup
    sent: list[int]
    """Rows, by expert."""
    received: list[int]
    """Rows, by the rank that they come from and then by this rank's expert."""
    ends: Tensor
    """Where each of this rank's experts' rows end, on the device."""


def send_and_multiply(rows: Tensor, weight: Tensor, traffic: Traffic) -> Tensor:
    """From rows sorted by expert to the outputs of this rank's experts, sorted by expert."""
    return _SendAndMultiply.apply(rows.contiguous(), weight, traffic)


def multiply_and_return(rows: Tensor, weight: Tensor, traffic: Traffic) -> Tensor:
    """The second grouped GEMM, and the all-to-all that takes its rows back."""
    return _MultiplyAndReturn.apply(rows.contiguous(), weight, traffic)


class _SendAndMultiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, traffic: Traffic) -> Tensor:
        outputs, arrived = _outward(rows, weight, traffic, keep_arrived=weight.requires_grad)
        ctx.traffic = traffic
        ctx.save_for_backward(arrived, weight)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (arrived, weight), traffic, grad = ctx.saved_tensors, ctx.traffic, grad.contiguous()
        return (
            _homeward(grad, weight.mT, traffic) if ctx.needs_input_grad[0] else None,
            weight_gradient(arrived, grad, traffic.ends, weight) if ctx.needs_input_grad[1] else None,
            None,
        )


class _MultiplyAndReturn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, traffic: Traffic) -> Tensor:
        ctx.traffic = traffic
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return _homeward(rows, weight, traffic)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), traffic, is_trained = ctx.saved_tensors, ctx.traffic, ctx.needs_input_grad[1]
        grad_rows, arrived = _outward(grad.contiguous(), weight.mT, traffic, keep_arrived=is_trained)
        return grad_rows, weight_gradient(rows, arrived, traffic.ends, weight) if is_trained else None, None


def _outward(rows: Tensor, weight: Tensor, traffic: Traffic, keep_arrived: bool) -> tuple[Tensor, Tensor]:
    counts = {"send_counts": traffic.sent, "recv_counts": traffic.received}
    outputs, _, arrived = ascend.ops().npu_alltoallv_gmm(
        rows, **_arguments(weight, traffic), **counts, permute_out_flag=keep_arrived
    )
    return outputs, arrived


def _homeward(rows: Tensor, weight: Tensor, traffic: Traffic) -> Tensor:
    counts = {"send_counts": traffic.received, "recv_counts": traffic.sent}
    return ascend.ops().npu_gmm_alltoallv(rows, **_arguments(weight, traffic), **counts)[0]


def _arguments(weight: Tensor, traffic: Traffic) -> dict[str, Any]:
    is_transposed = not weight.is_contiguous()
    return {
        "gmm_weight": weight.mT.contiguous() if is_transposed else weight,
        "trans_gmm_weight": is_transposed,
        "hcom": hccl_communicator(traffic.group),
        "ep_world_size": traffic.group.size(),
    }
