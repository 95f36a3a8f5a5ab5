"""The key-value cache of a call whose tokens were split or joined."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Cache, DynamicCache

_ATTRIBUTES = frozenset(vars(DynamicCache()))


class DeferredCache(DynamicCache):
    """Becomes the real one when it is first used. Most callers never use it, and it would not fit."""

    def __init__(self, compute: Callable[[], Cache]) -> None:
        self._compute = compute

    def fill(self) -> None:
        real = self._compute()
        self.__dict__, self.__class__ = real.__dict__, type(real)

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            raise AttributeError(name)
        self.fill()
        return getattr(self, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.fill()
        return copy.deepcopy(self, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # one rank may pickle an output, and filling takes all

    def __repr__(self) -> str:
        return "DynamicCache(to be computed on all ranks when it is used)"


def fill_caches(inputs: Mapping[str, Any]) -> None:
    """Before a call of the model, within which it cannot be called again."""
    for value in inputs.values():
        if isinstance(value, DeferredCache):
            value.fill()
