"""Recomputing activations in backward. No wrapper module, so parameter names stay as they are."""

import functools
import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Cache, GradientCheckpointingLayer, PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.chain import Forward, wrap_forward
from fsdp_factory._base.compat.hf_models import checkpoint_function, checkpoint_in_forward
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory._base.phases import phase
from fsdp_factory._base.scoped import overridden
from fsdp_factory.models.structure import contains

from .context.kv_cache import GatheringCache
from .context.state import current_cp_state, within
from .layout import Layout
from .tensor.sequence import SequenceParallel


def apply_recompute(
    model: PreTrainedModel, layout: Layout, sequences: Sequence[SequenceParallel], device: torch.device
) -> None:
    recomputing = functools.partial(_recomputing, sequences, device)
    for name, module in model.named_modules():
        if isinstance(module, GradientCheckpointingLayer):
            checkpoint_in_forward(module)
            is_ours = any(contains(outer, name) for outer in layout.recomputed)
            wrap_forward(module, _as_transformers_asks, module, is_ours, recomputing)
        if name in layout.recomputed:
            wrap_forward(module, recomputing, functools.partial(checkpoint, use_reentrant=False))
    if layout.recomputed or layout.compiled:  # neither can serve a call that fills a cache
        model.register_forward_pre_hook(_default_to_no_cache, with_kwargs=True)


def _as_transformers_asks(
    layer: Any,
    is_ours: bool,
    recomputing: Forward,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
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
    sequences: Sequence[SequenceParallel],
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
    flat, passages = current_cp_state(), [sequence.state for sequence in sequences]

    def run_as_now(_: torch.Tensor, *args: Any) -> Any:
        with ExitStack() as stack:
            if is_in_backward():
                stack.enter_context(phase("recompute"))
            # Other sequences may have passed through the model by the time this one is recomputed.
            stack.enter_context(within(flat))
            for sequence, state in zip(sequences, passages, strict=True):
                stack.enter_context(overridden(sequence, "passage", state))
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
