"""Copying a model, and undoing changes to one, with the hooks and forwards that others have given it."""

import copy
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from fsdp_factory._base.chain import Chain, existing_chain
from .adapters.wrappers import inner_model
from .origin import Origin, origin_of


def copy_model(model: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """As `copy.deepcopy`, which would leave the closures of those pointing at the original modules."""
    memo, functions = memo or {}, list[FunctionType]()
    refers = dict.fromkeys(map(id, (*model.modules(), *model.parameters())), True)

    def search(value: Any) -> bool:
        if id(value) not in refers:
            refers[id(value)] = False
            refers[id(value)] = any([search(part) for part in _parts(value)])  # noqa: C419 (each is searched)
            if refers[id(value)] and isinstance(value, FunctionType):
                functions.append(value)
        return refers[id(value)]

    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if refers.get(id(value)) else value

    for module in model.modules():
        search(vars(module))
    for old in functions:
        cells = tuple(CellType() if refers[id(cell)] else cell for cell in old.__closure__ or ())
        memo[id(old)] = FunctionType(old.__code__, old.__globals__, old.__name__, None, cells)
    result = copy.deepcopy(model, memo)
    for old in functions:
        new = memo[id(old)]
        vars(new).update(vars(old))
        new.__defaults__, new.__kwdefaults__ = copied(old.__defaults__), copied(old.__kwdefaults__)
        for cell, own in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
            if own is not cell:
                own.cell_contents = copied(cell.cell_contents)
    return result


def weightless_copy(model: Any, origin: Origin | None = None) -> Any:
    shared: dict[int, Any] = {id(origin_of(inner_model(model))): origin}
    shared |= {id(p): nn.Parameter(torch.empty(p.shape, device="meta")) for p in model.parameters()}
    shared |= {id(b): b.to("cpu", copy=True) for b in model.buffers() if not b.is_meta}
    return copy_model(model, shared)


@contextmanager
def restored(model: nn.Module, only_after_errors: bool = False) -> Iterator[None]:
    """Puts back each module's class, attributes, hooks and chain, and the configs' settings."""
    modules = [(module, type(module)) for module in model.modules()]
    owners = [own for m, _ in modules for own in (m, existing_chain(m), vars(m).get("config"))]
    attributes = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    tables = [value for own in attributes for value in own.values() if isinstance(value, dict)]
    saved = [(table, dict(table)) for table in (*attributes, *tables)]
    try:
        yield
        if only_after_errors:
            saved, modules = [], []
    finally:
        for table, contents in saved:
            table.clear()
            table.update(contents)
        for module, cls in modules:
            module.__class__ = cls


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, FunctionType):
        return value.__defaults__, value.__kwdefaults__, value.__closure__
    if isinstance(value, Chain | dict):
        return [vars(value)] if isinstance(value, Chain) else list(value.values())
    return (
        gc.get_referents(value) if isinstance(value, MethodType | partial | CellType | list | tuple) else ()
    )
