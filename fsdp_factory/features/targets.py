"""The place that a dotted path names."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn, Self

from ..errors import PatchError, did_you_mean

_MISSING: Any = object()


@dataclass(frozen=True)
class Target:
    """A method is got and set as its plain function, and keeps its kind: static, class or property."""

    owner: Any
    name: str
    found: Any
    """As it is stored, with its descriptor."""

    @classmethod
    def at(cls, path: str, create_dummy: bool, undo: ExitStack) -> Self:
        *parents, name = path.split(".")
        owner = None
        for depth, part in enumerate(parents):
            inner = _step(owner, part, path)
            if inspect.isfunction(inner):  # `from .f import f` has hidden the submodule
                inner = sys.modules.get(".".join(parents[: depth + 1]), inner)
            if inner is _MISSING and create_dummy and (owner is None or isinstance(owner, ModuleType)):
                inner = _dummy_module(".".join(parents[: depth + 1]), undo)
                if owner is not None:
                    cls(owner, part, _MISSING).set(inner, undo)
            owner = _required(inner, owner, part, path)
        found = _step(owner, name, path)
        if not create_dummy:
            _required(found, owner, name, path)
        return cls(
            owner, name, inspect.getattr_static(owner, name, found) if inspect.isclass(owner) else found
        )

    @property
    def exists(self) -> bool:
        return self.found is not _MISSING

    @property
    def is_global(self) -> bool:
        return isinstance(self.owner, ModuleType)

    def get(self) -> Any:
        if isinstance(self.found, staticmethod | classmethod):
            return self.found.__func__
        if isinstance(self.found, cached_property):
            return self.found.func
        return self.found.fget if isinstance(self.found, property) else self.found

    def set(self, value: Any, undo: ExitStack) -> None:
        owner, name = self.owner, self.name
        is_own = name in vars(owner) if hasattr(owner, "__dict__") else self.exists
        try:
            setattr(owner, name, self._of_the_same_kind(value))
        except (TypeError, AttributeError) as error:
            raise PatchError(f"{name} of {owner!r} cannot be patched: {error}.") from None
        if is_own or (self.exists and name not in vars(owner)):  # the second through a slot or a setter
            undo.callback(setattr, owner, name, self.found)
        else:  # inherited, or made up
            undo.callback(_delete, owner, name)

    def _of_the_same_kind(self, value: Any) -> Any:
        if isinstance(value, cached_property):
            value.__set_name__(self.owner, self.name)
        if not callable(value) or isinstance(value, staticmethod) or not inspect.isclass(self.owner):
            return value
        if isinstance(self.found, staticmethod | classmethod):
            return type(self.found)(value)
        if isinstance(self.found, cached_property):
            (cached := cached_property(value)).__set_name__(self.owner, self.name)
            return cached
        return self.found.getter(value) if isinstance(self.found, property) else value


def stub_for(path: str) -> Callable[..., NoReturn]:
    def stub(*args: Any, **kwargs: Any) -> NoReturn:
        raise PatchError(f"{path} is a dummy, and cannot be called. Install its package, or patch it.")

    return stub


def _step(owner: Any, name: str, path: str) -> Any:
    """An attribute or a submodule, or with no owner, a top-level module."""
    if owner is not None and (found := getattr(owner, name, _MISSING)) is not _MISSING:
        return found
    if owner is not None and not (isinstance(owner, ModuleType) and hasattr(owner, "__path__")):
        return _MISSING
    module = name if owner is None else f"{owner.__name__}.{name}"
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return _MISSING
        raise PatchError(f"{path} cannot be patched, because importing {module} failed: {error}") from error


def _required(found: Any, owner: Any, name: str, path: str) -> Any:
    if found is not _MISSING:
        return found
    if owner is None:
        raise PatchError(
            f"{path} does not exist: there is no module {name}. Install it, or set create_dummy=True."
        )
    known = (attribute for attribute in dir(owner) if not attribute.startswith("__"))
    raise PatchError(f"{path} does not exist: nothing there is named {name}. {did_you_mean(name, known)}")


def _dummy_module(name: str, undo: ExitStack) -> ModuleType:
    sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
    undo.callback(sys.modules.pop, name, None)
    return module


def _delete(owner: Any, name: str) -> None:
    with suppress(AttributeError):
        delattr(owner, name)
