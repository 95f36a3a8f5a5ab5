"""A key-value cache under PP. A rank holds its own layers' entries, and the shapes of the others'.

Masks, positions and `generate` go by the lengths of any layer, so after each call all ranks learn what each
stage has changed. Until then every stage must see the cache as it was, and so works on a copy.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from fsdp_factory._base.compat.torch_internals import leaves_in
from ..context.deferred_cache import DeferredCache
from ..context.kv_cache import GatheringCache
from .messages import Absent, Pickled
from .nodes import Place, set_entry

Changes = list[tuple[Place, Any]]


def is_cache(value: object) -> bool:
    return isinstance(value, Cache) and not isinstance(value, GatheringCache | DeferredCache)


def copied(value: Any) -> Any:
    """It shares its tensors, but for counts."""
    if _is_count(value):
        return value.clone()
    if (parts := _parts(value)) is None:
        return value
    table = _table(twin := copy.copy(value))
    for key, own in parts.items():
        table[key] = copied(own)
    return twin


def changes(old: Any, new: Any) -> Changes:
    return list(_changes(old, new, ()))


def as_shapes(value: object) -> Pickled:
    pickled = Pickled.of(value)
    return pickled._replace(
        tensors=[own.detach() if _is_count(own) else Absent.of(own) for own in pickled.tensors]
    )


def from_shapes(shapes: Pickled, device: torch.device) -> Any:
    return shapes.value(lambda own: own.filled(device) if isinstance(own, Absent) else own)


def apply_changes(cache: Cache, made: Changes) -> None:
    for (*outer, key), value in made:
        owner: Any = cache
        for step in outer:
            owner = _table(owner)[step]
        # A cache that grows as it is filled adds empty layers for those of earlier stages.
        is_empty_layer = (
            hasattr(value, "__dict__") and _parts(value) is not None and not Pickled.of(value).tensors
        )
        if not (is_empty_layer and key in (_parts(owner) or ())):
            set_entry(_table(owner), key, value)


def _changes(old: Any, new: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    olds, news = _parts(old), _parts(new)
    if olds is None or news is None:
        ours, theirs = leaves_in(old), leaves_in(new)
        if len(ours) != len(theirs) or not all(map(_is_same, ours, theirs)):
            yield place, new
        return
    for key, value in news.items():
        yield from _changes(olds[key], value, (*place, key)) if key in olds else [((*place, key), value)]


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) or isinstance(new, Tensor):
        return old is new or (_is_count(old) and _is_count(new) and bool(old == new))
    return bool(old == new)


def _is_count(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point()


def _table(value: Any) -> Any:
    return value if isinstance(value, list | dict) else vars(value)


def _parts(value: Any) -> dict[Any, Any] | None:
    """Of a cache, of one of its layers, or of a list or dict in either."""
    if isinstance(value, list | dict):
        return dict(enumerate(value)) if isinstance(value, list) else dict(value)
    is_ours = any("Cache" in cls.__name__ for cls in type(value).__mro__)
    return dict(vars(value)) if is_ours else None
