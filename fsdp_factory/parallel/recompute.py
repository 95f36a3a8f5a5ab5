"""Recomputation, or activation checkpointing. There is no wrapper module, so parameter names stay."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, GradientCheckpointingLayer, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.hf_models import MODE_SLOTS, checkpoint_function, checkpoint_in_forward
from fsdp_factory._base.compat.torch_autograd import forward_hook_tables
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import contains
from .context.kv_cache import GatheringCache
from .forward_context import current_context, entered
from .layout import Layout
from .mesh import Mesh


def apply_recompute(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    for name, module in model.named_modules():
        recomputing = functools.partial(_recomputing, module, mesh.device)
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
    module: nn.Module,
    device: torch.device,
    run_twice: Forward,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if any(isinstance(v, Cache) and not isinstance(v, GatheringCache) for v in (*args, *kwargs.values())):
        log.warning_once("A call that fills a key-value cache is not recomputed: it would fill it twice.")
        return forward(*args, **kwargs)
    context, modes = current_context(), _Modes(module)

    def run_as_now(_: torch.Tensor, *args: Any) -> Any:
        if not is_in_backward():
            return forward(*args, **kwargs)
        with phase("recompute"), entered(context), modes.restored():
            return forward(*args, **kwargs)

    # torch restores a device's generator only if a positional argument is on it, and attention gets none.
    return run_twice(run_as_now, torch.empty(0, device=device), *args)


class _Modes:
    """Between forward and backward, a user may call `eval`, switch adapters or hooks, or freeze weights."""

    def __init__(self, module: nn.Module) -> None:
        self._slots = [
            (m, name, vars(m)[name]) for m in module.modules() for name in MODE_SLOTS if name in vars(m)
        ]
        inner = (m for m in module.modules() if m is not module)
        self._slots += [(m, *table) for m in inner for table in forward_hook_tables(m).items()]
        self._trains = [(parameter, parameter.requires_grad) for parameter in module.parameters()]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name, value in self._slots:
                if vars(module)[name] != value:
                    stack.enter_context(overridden(module, name, value))
            for parameter, trains in self._trains:
                if parameter.requires_grad != trains:
                    stack.callback(parameter.requires_grad_(trains).requires_grad_, not trains)
            yield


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
