"""The key-value cache of a call whose tokens were split or joined."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from transformers import Cache, DynamicCache

from fsdp_factory._base.errors import PlanError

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
        return DeferredCache, (_refuse_pickled,)  # one rank may pickle an output, and filling takes all

    def __repr__(self) -> str:
        return "DynamicCache(to be computed on all ranks when it is used)"


def _refuse_pickled() -> NoReturn:
    raise PlanError(
        "this cache was pickled before it was computed. Make its call under torch.no_grad() with "
        "use_cache=True, or call its get_seq_length() on all ranks before you save it."
    )


def fill_caches(inputs: Mapping[str, Any]) -> None:
    """Before a call of the model, within which it cannot be called again."""
    for value in inputs.values():
        if isinstance(value, DeferredCache):
            value.fill()
