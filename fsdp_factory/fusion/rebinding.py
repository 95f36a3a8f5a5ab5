"""Changing what a global name means to one module's methods, and to nobody else.

Attention layers call their rotary and attention functions through globals. Patching those would change every
model of the family in the process.
"""

import builtins
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedModel

_OWN_GLOBALS = "_fsdp_factory_globals"


def globals_used_by(module: nn.Module) -> dict[str, Any]:
    return {
        name: body.__globals__[name]
        for _, _, body in _methods(module)
        for name in body.__code__.co_names
        if name in body.__globals__
    }


def rebind(module: nn.Module, name: str, wrap: Callable[[Any], Any]) -> bool:
    """The module's methods see `wrap(what they saw before)`. Returns whether any could be reached."""
    scopes: dict[str, _Scope] = vars(module).get(_OWN_GLOBALS, {})
    is_reached = False
    for attribute, function, body in _methods(module):
        if name not in body.__code__.co_names or name not in body.__globals__:
            continue
        if attribute not in scopes:
            scope = _Scope(body.__globals__)
            if attribute in vars(module) or not (copy := _copied(function, scope)):
                continue  # somebody else's forward, or a decorator that hides what it wraps
            scopes[attribute], vars(module)[attribute] = scope, MethodType(copy, module)
        scopes[attribute][name], is_reached = wrap(scopes[attribute][name]), True
    if is_reached:
        vars(module)[_OWN_GLOBALS] = scopes
    return is_reached


class _Scope(dict[str, Any]):
    """Reads through to the real globals, so that later patches of those are seen."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(
            __builtins__=builtins, __name__=real["__name__"], __package__=real.get("__package__")
        )
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]


def _methods(module: nn.Module) -> Iterator[tuple[str, FunctionType, FunctionType]]:
    """Each with its name, and with the function inside its decorators."""
    own_classes = (cls for cls in reversed(type(module).__mro__) if cls not in PreTrainedModel.__mro__)
    for attribute, function in {k: v for cls in own_classes for k, v in vars(cls).items()}.items():
        is_method = isinstance(function, FunctionType) and not attribute.startswith("__")
        if is_method and isinstance(body := inspect.unwrap(function), FunctionType):
            yield attribute, function, body


def _copied(function: Any, scope: _Scope) -> FunctionType | None:
    """The function with `scope` as the globals of its body. Decorators are rebuilt around that."""
    if not isinstance(function, FunctionType):
        return None
    namespace, cells = (
        scope if inspect.unwrap(function) is function else function.__globals__,
        function.__closure__,
    )
    if wrapped := getattr(function, "__wrapped__", None):
        holders = [_holds(cell, wrapped) for cell in cells or ()]
        if not any(holders) or not (inner := _copied(wrapped, scope)):
            return None
        cells = tuple(
            CellType(inner) if holds else cell for cell, holds in zip(cells or (), holders, strict=True)
        )
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(copy).update(vars(function))
    return copy


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False
