"""Wrapping a module's forward in place, which leaves its name, signature and parameters as they are."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Forward = Callable[..., Any]


def wrap_forward(module: Any, wrapper: Callable[..., Any], *bound: Any) -> None:
    """The module runs `wrapper(*bound, forward, *args, **kwargs)`, inside its own hooks and FSDP's."""
    module.forward = functools.wraps(module.forward)(functools.partial(wrapper, *bound, module.forward))


def by_name(forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, all as keywords."""
    names = inspect.signature(forward).parameters if args else ()
    return dict(zip(names, args, strict=False)) | dict(kwargs)
