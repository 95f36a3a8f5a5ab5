"""Recomputation, or activation checkpointing. There is no wrapper module, so parameter names stay."""

import functools
import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Cache, GradientCheckpointingLayer, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.hf_models import checkpoint_function, checkpoint_in_forward
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import contains
from .context.kv_cache import GatheringCache
from .forward_context import current_context, entered
from .layout import Layout
from .mesh import Mesh


def apply_recompute(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    recomputing = functools.partial(_recomputing, mesh.device)
    for name, module in model.named_modules():
        if isinstance(module, GradientCheckpointingLayer):
            checkpoint_in_forward(module)
            is_ours = any(contains(outer, name) for outer in layout.recomputed)
            chain(module).wrap("hf.checkpointing", _as_transformers_asks, module, is_ours, recomputing)
        if name in layout.recomputed:
            chain(module).wrap("recompute", recomputing, functools.partial(checkpoint, use_reentrant=False))
    if layout.recomputed or layout.compiled:  # neither can serve a call that fills a cache
        model.register_forward_pre_hook(_default_to_no_cache, with_kwargs=True)


def _as_transformers_asks(
    layer: Any, is_ours: bool, recomputing: Forward, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Its own checkpointing, which trainers switch on, would recompute outside the call's splits."""
    if not (layer.gradient_checkpointing and layer.training):
        return forward(*args, **kwargs)

    def plainly(*args: Any, **kwargs: Any) -> Any:
        with overridden(layer, "gradient_checkpointing", False):
            return forward(*args, **kwargs)

    if is_ours:
        return plainly(*args, **kwargs)
    return recomputing(checkpoint_function(layer), plainly, *args, **kwargs)


def _recomputing(
    device: torch.device, run_twice: Forward, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if any(isinstance(v, Cache) and not isinstance(v, GatheringCache) for v in (*args, *kwargs.values())):
        log.warning_once("A call that fills a key-value cache is not recomputed: it would fill it twice.")
        return forward(*args, **kwargs)
    context = current_context()

    def run_as_now(_: torch.Tensor, *args: Any) -> Any:
        with phase("recompute") if is_in_backward() else nullcontext(), entered(context):
            return forward(*args, **kwargs)

    # torch restores a device's generator only if a positional argument is on it, and attention gets none.
    return run_twice(run_as_now, torch.empty(0, device=device), *args)


def _default_to_no_cache(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, without_cache(model, kwargs) if torch.is_grad_enabled() else kwargs


def without_cache(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs with the config's `use_cache` turned off, unless the caller has a say of their own."""
    if (
        getattr(model.config.get_text_config(decoder=True), "use_cache", False)
        and inputs.get("use_cache") is None
        and _takes_use_cache(type(model).forward)
    ):
        return inputs | {"use_cache": False}
    return inputs


@functools.cache
def _takes_use_cache(forward: Forward) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
