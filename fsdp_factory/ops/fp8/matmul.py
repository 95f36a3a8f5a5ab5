"""A linear layer's FP8 matmul and both of its backward matmuls, in the device's best arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fsdp_factory._base import log
from fsdp_factory._base.compat.torch_internals import DispatchingTensor, map_tensors
from fsdp_factory._base.errors import PlanError
from ..grouped import GroupSizes
from . import cuda, npu
from .formats import HiFloat8
from .recipes import Arithmetic, Scheme
from .scaling import Quantized, Scaling


class GatheredWeight(DispatchingTensor):
    """Has the weight's shape and dtype, and takes its gradient, but holds only quantized copies.

    Code that was not foreseen to read it as a tensor gets the values of a copy.
    """

    copies: dict[Scaling, Quantized]
    """Filled at each gather, and emptied when the weight is resharded."""

    def copy_in(self, scaling: Scaling) -> Quantized:
        if scaling in self.copies:
            return self.copies[scaling]
        # To gather now could hang, since other ranks may not be running this layer.
        log.warning_once(
            "A layer ran in a pass that its weight was not gathered for, as under a checkpoint of your own, "
            "so the weight is rounded twice. Set fsdp_low_precision_all_gather_mode='all'."
        )
        return scaling.quantize(self._restored())

    def _restored(self) -> Tensor:
        if not self.copies:
            raise RuntimeError("this weight was read after it had been resharded.")
        return next(iter(self.copies.values())).restored().to(self.dtype).contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            twin = cls(args[0].shape, args[0].dtype, args[0].device)
            twin.copies = args[0].copies
            return twin
        if func is torch.ops.aten.zeros_like.default:  # the gradient of an unused weight
            return torch.zeros(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        log.warning_once(
            "A weight that was gathered in FP8 was read outside its layer, and gave its rounded values. "
            "Put the layer in quant_ignored_modules, or set enable_fsdp_low_precision_all_gather=False."
        )
        args, kwargs = map_tensors(
            lambda own: cls._restored(own) if isinstance(own, cls) else own, (args, kwargs)
        )
        return func(*args, **kwargs or {})


def matmul(
    arithmetic: Arithmetic, inputs: Tensor, weight: Tensor, input_dim: int, groups: GroupSizes | None = None
) -> Tensor:
    """`input_dim` is the weight's dimension, -1 or -2, that meets the inputs' last."""
    rows = inputs.reshape(-1, inputs.shape[-1]).to(weight.dtype)
    outputs = _FP8Matmul.apply(rows, weight, input_dim, arithmetic, groups)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def weight_scalings(scaling: Scaling, input_dim: int) -> tuple[Scaling, Scaling]:
    """Of the weight as it is stored, for forward and for backward. Square tiles make the two equal."""
    return (scaling, scaling.mT) if input_dim == -1 else (scaling.mT, scaling)


class _FP8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        input_dim: int,
        arithmetic: Arithmetic,
        groups: GroupSizes | None,
    ) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        ctx.settings = input_dim, arithmetic, groups
        return arithmetic.in_forward.by_weight(
            rows, arithmetic.scheme.inputs, _summed_over(input_dim, weight, arithmetic), groups
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (input_dim, arithmetic, groups) = ctx.saved_tensors, ctx.settings
        scheme, grad_rows, grad_weight = arithmetic.scheme, None, None
        if ctx.needs_input_grad[0]:
            turned = _summed_over(-3 - input_dim, weight, arithmetic)
            grad_rows = arithmetic.by_weight(grad, scheme.gradients, turned, groups)
        if ctx.needs_input_grad[1] and input_dim == -1:
            grad_weight = arithmetic.over_rows(grad, rows, (scheme.gradients, scheme.inputs), groups)
        elif ctx.needs_input_grad[1]:
            grad_weight = arithmetic.over_rows(rows, grad, (scheme.inputs, scheme.gradients), groups)
        return grad_rows, grad_weight, None, None, None


def _summed_over(dim: int, weight: Tensor, arithmetic: Arithmetic) -> Quantized:
    """With that dimension last."""
    scaling, _ = weight_scalings(arithmetic.scheme.weights, dim)
    copy = (
        weight.copy_in(scaling)
        if isinstance(weight, GatheredWeight)
        else arithmetic.quantize(weight, scaling)
    )
    return copy if dim == -1 else copy.mT


_KERNELS = {"cuda": (cuda.limits, cuda.OnCuda), "npu": (npu.limits, npu.OnAscend)}


def kernels_need(scheme: Scheme, device: torch.device) -> str | None:
    """What is lacking for real kernels."""
    if isinstance(scheme.weights.format, HiFloat8) and device.type != "npu":
        return "an Ascend 950"
    if device.type not in _KERNELS:
        return "a GPU or an NPU"
    return next(
        (limit for limit, holds in _KERNELS[device.type][0](scheme, device).items() if not holds), None
    )


def choose_arithmetic(scheme: Scheme, device: torch.device) -> Arithmetic:
    if not (need := kernels_need(scheme, device)):
        return _KERNELS[device.type][1](scheme)
    if isinstance(scheme.weights.format, HiFloat8):
        raise PlanError(f"HiFloat8 needs {need}. Use the recipe mxfp8 or float8.")
    return Arithmetic(scheme)
