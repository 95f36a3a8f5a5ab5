"""Wrapping a module's forward in place, which leaves its name, signature and parameters as they are."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .scoped import overridden

Forward = Callable[..., Any]


def wrap_forward(module: Any, wrapper: Callable[..., Any], *bound: Any) -> None:
    """The module runs `wrapper(*bound, forward, *args, **kwargs)`, inside its own hooks and FSDP's."""
    wrap_method(module, "forward", wrapper, *bound)


def wrap_method(module: Any, name: str, wrapper: Callable[..., Any], *bound: Any) -> None:
    method = getattr(module, name)
    setattr(module, name, functools.wraps(method)(functools.partial(wrapper, *bound, method)))


def by_name(forward: Forward, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, all as keywords."""
    names = inspect.signature(forward).parameters if args else ()
    return dict(zip(names, args, strict=False)) | dict(kwargs)


class Outermost:
    """Keeps a model's wrappers around any forward that is given to it later, as accelerate and TRL do.

    Build it before the wrappers are added, `seal` it after them, and call the model `around` it.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._plain = model, model.forward
        self._later: Forward | None = None
        self._is_in_later = False
        wrap_forward(model, self._last)

    def seal(self) -> None:
        wrap_forward(self._model, self._first)
        self._sealed = self._model.forward

    @contextmanager
    def around(self) -> Iterator[None]:
        if (later := self._model.forward) is self._sealed:
            yield
        else:
            with overridden(self._model, "forward", self._sealed), overridden(self, "_later", later):
                yield

    def _first(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return (self._plain if self._is_in_later else forward)(*args, **kwargs)

    def _last(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._later is None:
            return forward(*args, **kwargs)
        with overridden(self, "_is_in_later", True):  # it may call what it replaced
            return self._later(*args, **kwargs)
