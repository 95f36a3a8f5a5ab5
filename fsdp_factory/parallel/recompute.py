"""Recomputation, or activation checkpointing. There is no wrapper module, so parameter names stay."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import Cache, GradientCheckpointingLayer, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, chain
from fsdp_factory._base.compat.hf_models import MODE_SLOTS, checkpoint_function, checkpoint_in_forward
from fsdp_factory._base.compat.torch_autograd import forward_hook_tables
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.kept import COSTLY, ROUTING, KeptResults, Store
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import contains, is_experts
from .context.kv_cache import GatheringCache
from .forward_context import current_context, entered
from .layout import Layout
from .mesh import Mesh
from .offload import Offloader, offloader_for


def apply_recompute(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> None:
    config = layout.config
    offloader = offloader_for(mesh.device) if config.activation_offload else None
    for name, module in model.named_modules():
        is_layer = isinstance(module, GradientCheckpointingLayer)
        if not (is_layer or name in layout.recomputed):
            continue
        routes = any(is_experts(inner) or "expert" in path for path, inner in module.named_modules())
        kept = COSTLY if config.recompute_policy == "selective" else ROUTING if routes else None
        recomputing = functools.partial(_recomputing, module, mesh.device, kept, offloader)
        if is_layer:
            checkpoint_in_forward(module)
            is_ours = any(contains(outer, name) for outer in layout.recomputed)
            chain(module).wrap("hf.checkpointing", _as_transformers_asks, module, is_ours, recomputing)
        if name in layout.recomputed:
            chain(module).wrap("recompute", recomputing, functools.partial(checkpoint, use_reentrant=False))
    # None of these can serve a call with gradients that fills a cache.
    if layout.recomputed or layout.compiled or layout.chunks.blocks or layout.pipeline:
        model.register_forward_pre_hook(_default_to_no_cache, with_kwargs=True)


def recomputed(module: nn.Module, device: torch.device, function: Forward) -> Any:
    """Calls a function that runs `module`, and calls it again in backward."""
    return _recomputing(
        module, device, None, None, functools.partial(checkpoint, use_reentrant=False), function
    )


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
    operators: re.Pattern[str] | None,
    offloader: Offloader | None,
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
    store: Store = offloader.new_call() if offloader else _on_device
    kept = KeptResults(operators, store) if operators else None
    # Only positional arguments are saved as tensors, and so can be offloaded.
    names = [name for name, value in kwargs.items() if offloader and getattr(value, "requires_grad", False)]
    passed = [*map(kwargs.pop, names), *args]

    def run_as_now(_: Tensor, *passed: Any) -> Any:
        with ExitStack() as stack:
            if is_in_backward():
                for manager in (phase("recompute"), entered(context), modes.restored()):
                    stack.enter_context(manager)
            stack.enter_context(kept.active(is_in_backward()) if kept else nullcontext())
            return forward(*passed[len(names) :], **kwargs, **dict(zip(names, passed, strict=False)))

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        """All blocks share the masks and the rotary tables."""
        return (store if tensor.requires_grad else _on_device)(tensor.detach())

    with saved_tensors_hooks(pack, operator.call) if offloader else nullcontext():
        # torch restores a device's generator only if a positional argument is on it, and attention gets none.
        return run_twice(run_as_now, torch.empty(0, device=device), *passed)


def _on_device(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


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
