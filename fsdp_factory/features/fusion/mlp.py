"""MLPs and experts: fused SwiGLU, and grouped GEMMs for experts without EP."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_factory._base.chain import Forward, chain, has_foreign_implementation
from fsdp_factory._base.compat.hf_models import activate_experts, gate_of_class, set_experts_gate
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import is_experts, output_dim, widths
from fsdp_factory.ops import swiglu
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.expert.compute import apply_split_experts, matrices
from .trials import as_tried, computes, has_own_forward, tokens


def fuse_experts(model: nn.Module) -> list[str]:
    found = [name for name, m in model.named_modules() if is_experts(m) and not has_foreign_implementation(m)]
    for name in found:
        apply_split_experts("kernel.experts", model.get_submodule(name), Group(None))
    return found


Layers = tuple[str, ...]
"""The gate and the up projection, or their joint layer, and then the down projection."""


def fuse_swiglu(model: nn.Module) -> list[str]:
    fused = []
    for name, module in model.named_modules():
        if is_experts(module) and _gates_with_silu(module):
            set_experts_gate(module, functools.partial(_gate, module, as_tried(module)))
        elif layers := _as_mlp(module):
            chain(module).wrap("kernel.swiglu", _forward, module, layers, as_tried(module, layers))
        else:
            continue
        fused.append(name)
    return fused


def _forward(
    mlp: nn.Module,
    layers: Layers,
    is_as_tried: Callable[[], bool],
    own: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if len(args) != 1 or kwargs or not is_as_tried():
        return own(*args, **kwargs)
    *first, last = (getattr(mlp, name) for name in layers)  # by name, so that adapters take part
    return last(swiglu.fused(*(layer(*args) for layer in first)))


def _gate(experts: nn.Module, is_as_tried: Callable[[], bool], projected: Tensor) -> Tensor:
    return swiglu.fused(projected) if is_as_tried() else gate_of_class(experts, projected)


def _gates_with_silu(experts: Any) -> bool:
    if not experts.has_gate:
        return False
    projected = tokens(matrices(experts, "gate_up_proj").shape[-1]).flatten(0, 1)
    return computes(experts, functools.partial(activate_experts, experts), swiglu.reference, [projected])


def _as_mlp(module: nn.Module) -> Layers | None:
    linears = {name: child for name, child in module.named_children() if output_dim(child) is not None}
    if len(linears) not in (2, 3) or has_own_forward(module):
        return None
    if set(module.parameters()) != {p for linear in linears.values() for p in linear.parameters()}:
        return None
    return next((layers for layers in permutations(linears) if _is(layers, module)), None)


def _is(layers: Layers, mlp: nn.Module) -> bool:
    """The layers are given outputs to return. What goes into them and comes out of the MLP is compared."""
    linears = [mlp.get_submodule(name) for name in layers]
    *first, (inner, outer) = map(widths, linears)
    if len(set(first)) > 1 or first[0][1] * len(first) != 2 * inner:
        return False

    def own(inputs: Tensor, *outputs: Tensor) -> Tensor:
        given: dict[nn.Module, Tensor] = {}

        def stand_in(linear: nn.Module, output: Tensor, tensor: Tensor) -> Tensor:
            given[linear] = tensor
            return output.clone()

        with ExitStack() as stack:
            for linear, output in zip(linears, outputs, strict=True):
                stack.enter_context(
                    overridden(linear, "forward", functools.partial(stand_in, linear, output))
                )
            result = mlp.forward(inputs.clone())
        return _side_by_side(*(given[linear] for linear in linears), result)

    def reference(inputs: Tensor, *outputs: Tensor) -> Tensor:
        return _side_by_side(*[inputs] * len(first), swiglu.reference(*outputs[:-1]), outputs[-1])

    sizes = [first[0][0], *(width for _, width in first), outer]
    return computes(mlp, own, reference, [tokens(width, seed) for seed, width in enumerate(sizes)])


def _side_by_side(*tensors: Tensor) -> Tensor:
    """As rows of their own, so that each is judged by its own size."""
    width = max(tensor.shape[-1] for tensor in tensors)
    return torch.stack([nn.functional.pad(tensor, (0, width - tensor.shape[-1])) for tensor in tensors])
