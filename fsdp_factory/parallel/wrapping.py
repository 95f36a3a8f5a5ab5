"""Wrapping a module's forward in place, which leaves its name, signature and parameters as they are."""

import functools
from collections.abc import Callable
from typing import Any

Forward = Callable[..., Any]


def wrap_forward(module: Any, wrapper: Callable[..., Any], *bound: Any) -> None:
    """The module runs `wrapper(*bound, forward, *args, **kwargs)`, inside its own hooks and FSDP's."""
    module.forward = functools.wraps(module.forward)(functools.partial(wrapper, *bound, module.forward))
