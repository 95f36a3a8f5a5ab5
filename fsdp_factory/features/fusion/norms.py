"""RMS norms, whatever they are called and wherever they keep their epsilon."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, chain
from fsdp_factory.ops import rms_norm
from .trials import as_tried, computes, has_own_forward, noise, tokens


@dataclass(frozen=True)
class _Norm:
    eps: float
    weight: str | None
    adds_one: bool
    """Gemma's kind, whose weight starts at zero."""

    def gain(self, weight: Tensor | None) -> Tensor | None:
        return weight + 1 if self.adds_one and weight is not None else weight


def fuse_norms(model: nn.Module) -> list[str]:
    found = {name: norm for name, module in model.named_modules() if (norm := _as_norm(module))}
    for name, norm in found.items():
        module = model.get_submodule(name)
        chain(module).wrap("kernel.norm", _forward, module, norm, as_tried(module))
    return list(found)


def _forward(
    module: nn.Module,
    norm: _Norm,
    is_as_tried: Callable[[], bool],
    own: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if len(args) != 1 or kwargs or not is_as_tried():  # a second input may be a gate
        return own(*args, **kwargs)
    inputs, weight = args[0], getattr(module, norm.weight) if norm.weight else None
    if weight is not None and (weight.dtype, weight.shape) != (inputs.dtype, inputs.shape[-1:]):
        log.warning_once(
            "A norm whose input differs from its weight in dtype or width is not fused. "
            "That only costs speed."
        )
        return own(inputs)
    return rms_norm.fused(inputs, norm.gain(weight), norm.eps)


def _as_norm(module: nn.Module) -> _Norm | None:
    weights = dict(module.named_parameters())
    if (
        any(module.children())
        or has_own_forward(module)
        or [w.ndim for w in weights.values()] not in ([], [1])
    ):
        return None
    name = next(iter(weights), None)
    candidates = [
        _Norm(eps, name, adds_one)
        for eps in vars(module).values()
        if isinstance(eps, float) and 0 < eps < 0.1
        for adds_one in (False, True)
    ]
    return next((norm for norm in candidates if _is(norm, module)), None)


def _is(norm: _Norm, module: nn.Module) -> bool:
    def own(inputs: Tensor, *weight: Tensor) -> Tensor:
        return torch.func.functional_call(module, {str(norm.weight): tensor for tensor in weight}, inputs)

    def reference(inputs: Tensor, weight: Tensor | None = None) -> Tensor:
        return rms_norm.reference(inputs, norm.gain(weight), norm.eps)

    # With no weight it could be given any width, and might treat each in its own way.
    widths = [len(getattr(module, norm.weight))] if norm.weight else [24, 1024]
    return all(
        computes(module, own, reference, [inputs, *[noise(width, seed=1)] * bool(norm.weight)])
        for width in widths
        for inputs in (tokens(width), tokens(width).unsqueeze(1))
    )
