"""Private names that compiling needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

Hook = Callable[..., Any]


@contextmanager
def tracing_settings(recompile_limit: int) -> Iterator[None]:
    """By default a graph silently skips hooks that came after it, such as those that record router logits.

    With dynamic shapes it also starts tracing anew for each float, such as a norm's epsilon, and takes sizes
    that happen to be equal for one.
    """
    from torch.fx.experimental import _config as shape_config

    with (
        torch._dynamo.config.patch(
            skip_nnmodule_hook_guards=False, specialize_float=True, recompile_limit=recompile_limit
        ),
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def map_hooks(module: nn.Module, convert: Callable[[Hook], Hook]) -> None:
    """Of the module's forward."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        hooks.update({key: convert(hook) for key, hook in hooks.items()})


def hooks_of(module: nn.Module) -> tuple[list[Hook], list[Hook]]:
    """Those before its forward and those after it, each in the order in which they run."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())
