"""The place that a dotted path names, and its aliases: those that `from module import name` left behind."""

import dis
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import CodeType, ModuleType
from typing import Any, NoReturn, Self

from fsdp_factory._base.errors import PatchError, did_you_mean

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


Alias = tuple[dict[str, Any], str]


def redirect_aliases(old: Any, new: Any, patch_code: Iterable[Any], undo: ExitStack) -> None:
    """Undoing it also reaches the modules that have imported `new` in the meantime."""
    # The patch's own way to the original must stay, or it would call itself.
    spared = set(_globals_reached([new, *patch_code]))
    its_own = {(id(names), name) for names, name in _aliases(new)}

    def restore() -> None:
        for names, name in _aliases(new):
            if (id(names), name) not in its_own:
                names[name] = old

    undo.callback(restore)
    for names, name in _aliases(old):
        if (id(names), name) not in spared:
            names[name] = new


def _aliases(value: Any) -> list[Alias]:
    # Not through getattr, which would wake lazy modules.
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    scopes = (ModuleType.__getattribute__(module, "__dict__") for module in modules)
    return [(names, name) for names in scopes for name, held in list(names.items()) if held is value]


def _globals_reached(pending: list[Any]) -> Iterator[tuple[int, str]]:
    """The globals that this code reads, with those of the helpers in its own module that it uses."""
    seen = set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if inspect.isfunction(item):
            for name in _names_in(item.__code__):
                yield id(item.__globals__), name
                if getattr(used := item.__globals__.get(name), "__module__", None) == item.__module__:
                    pending.append(used)
        elif inspect.isclass(item):
            pending += vars(item).values()
        elif callable(item):  # a partial, a bound or static method, or an object with a `__call__`
            pending += [getattr(item, "func", None), getattr(item, "__func__", None), type(item)]


def _names_in(code: CodeType) -> Iterator[str]:
    """Not the names of attributes, which `co_names` has too."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
