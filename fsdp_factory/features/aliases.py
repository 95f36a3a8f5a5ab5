"""The other names of a patched function or class: those that `from module import name` left behind."""

import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from types import CodeType, ModuleType
from typing import Any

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
