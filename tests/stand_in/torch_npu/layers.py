"""Norm, rotary embedding and SwiGLU."""

import torch

from .contract import op, require, require_one_dtype


@op("Tensor input, Tensor gamma, float epsilon=1e-06", "(Tensor, Tensor)", has_backward=True)
def npu_rms_norm(input, gamma, epsilon):
    require_one_dtype(input, gamma)
    require(2 <= input.ndim <= 8 and input.numel(), "2 to 8 dimensions, none empty")
    require(gamma.shape == input.shape[-1:], "gamma as wide as the input")
    factor = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * factor * gamma).to(input.dtype), factor


@op(
    'Tensor input, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None',
    "Tensor",
    has_backward=True,
)
def npu_rotary_mul(input, r1, r2, rotary_mode, rotate):
    require_one_dtype(input, r1, r2)
    require(input.ndim == r1.ndim == 4 and r1.shape == r2.shape and rotate is None, "three 4-D tensors")
    rows, second, third, width = input.shape
    require(width % 2 == 0 and width < 896 and r1.shape[3] == width and input.numel(), "an even width < 896")
    shared = {(1, 1, third): second, (1, second, 1): third}  # the tables' shapes, with the heads that follow
    own = {(rows, 1, third): second, (rows, second, 1): third, (rows, second, third): min(second, third)}
    if rotary_mode == "half":
        require(max(rows, (own | shared).get(r1.shape[:3], 1000)) < 1000, "the tables' shape, B and N < 1000")
        turned = torch.cat([-input[..., width // 2 :], input[..., : width // 2]], -1)
    else:
        require(rotary_mode == "interleave", "a known mode")
        require(rows * shared.get(r1.shape[:3], 1000) < 1000, "shared tables, and B x N < 1000")
        turned = torch.stack([-input[..., 1::2], input[..., ::2]], -1).flatten(-2)
    return (input.float() * r1 + turned.float() * r2).to(input.dtype)


@op("Tensor input, int dim=-1", "Tensor", has_backward=True)
def npu_swiglu(input, dim):
    require_one_dtype(input)
    require(1 <= input.ndim <= 8 and input.numel(), "1 to 8 dimensions, none empty")
    require(input.shape[dim] % 2 == 0, "an even width")
    first, second = input.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(input.dtype)
