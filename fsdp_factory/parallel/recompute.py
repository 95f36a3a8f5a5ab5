"""Recomputing activations in backward. No wrapper module, so parameter names stay as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedModel

from .. import log
from .layout import Layout


def apply_recompute(model: PreTrainedModel, layout: Layout) -> None:
    if not layout.recomputed:
        return
    for name in layout.recomputed:
        module = model.get_submodule(name)
        module.forward = _recomputing(module.forward)
    model.register_forward_pre_hook(_default_to_no_cache, with_kwargs=True)


def _recomputing(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
            log.warning_once("A call that fills a key-value cache is not recomputed: it would fill it twice.")
            return forward(*args, **kwargs)
        # Bound here, so that no keyword of the module can be taken for one of checkpoint's own.
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    return run


def _default_to_no_cache(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return args, without_cache(model, kwargs) if torch.is_grad_enabled() else kwargs


def without_cache(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs with the config's `use_cache` turned off, unless the caller has a say of their own."""
    if (
        getattr(model.config.get_text_config(decoder=True), "use_cache", False)
        and inputs.get("use_cache") is None
    ):
        return inputs | {"use_cache": False}
    return inputs
