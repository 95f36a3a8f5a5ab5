"""Replacing and wrapping things by their dotted path, in a way that can be listed and undone."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

from fsdp_factory._base import log
from fsdp_factory._base.errors import PatchError
from .targets import Target, redirect_aliases, stub_for


@dataclass(frozen=True, eq=False)
class Patch:
    """All that one manager does to one path."""

    path: str
    replacement: Any = None
    wrappers: tuple[Callable[[Any], Any], ...] = ()
    """The first is innermost, directly around the replacement or the original."""
    force_patch: bool = False
    create_dummy: bool = False

    @property
    def applied(self) -> bool:
        return any(live.patch is self for live in _live)

    def __str__(self) -> str:
        steps = [] if self.replacement is None else [f"replaced by {_named(self.replacement)}"]
        steps += [f"wrapped by {_named(wrapper)}" for wrapper in self.wrappers]
        return f"{self.path}: {', '.join(steps) or 'a dummy'}" + " (not applied)" * (not self.applied)


@dataclass(frozen=True)
class _Live:
    manager: "PatchManager"
    patch: Patch
    installed: Any
    is_replaced: bool
    """By this patch or by one beneath it."""
    undo: ExitStack


_live: list[_Live] = []
"""Of all managers, in order. One patch may rest on another, so they come off from the top."""


class PatchManager:
    """As a context manager, it applies what is registered on entry, and undoes everything on exit."""

    def __init__(self) -> None:
        self._patches: dict[str, Patch] = {}
        self._entries: list[tuple[dict[str, Patch], list[Patch]]] = []

    def register_patch(
        self, path: str, new: Any = None, force_patch: bool = False, create_dummy: bool = False
    ) -> None:
        """With `create_dummy`, what the path lacks is made up. With no `new` either, it raises if called."""
        patch = self._at(path)
        if new is None and not create_dummy:
            raise PatchError(f"the patch of {path} has no replacement. Give one, or set create_dummy=True.")
        if (
            new is not None
            and patch.replacement is not None
            and patch.replacement is not new
            and not force_patch
        ):
            raise PatchError(_second_replacement(path, patch.replacement))
        if _looks_like_a_wrapper(new):
            log.warning(f"{_named(new)} replaces {path}. If it should wrap it, use register_wrapper.")
        self._patches[path] = replace(
            patch,
            replacement=patch.replacement if new is None else new,
            force_patch=force_patch or patch.force_patch,
            create_dummy=create_dummy or patch.create_dummy,
        )

    def register_wrapper(self, path: str, wrapper: Callable[[Any], Any]) -> None:
        """What is at the path becomes `wrapper(what was there)`. The same wrapper is added only once."""
        if not callable(wrapper):
            raise PatchError(f"the wrapper of {path} must be a function of the original, not {wrapper!r}.")
        if wrapper not in (patch := self._at(path)).wrappers:
            self._patches[path] = replace(patch, wrappers=(*patch.wrappers, wrapper))

    def apply_patches(self) -> None:
        """Applies all that is new since the last call, or after an error, none of it."""
        self._make_live(list(self._patches.values()))

    def remove_patches(self) -> None:
        """Restores what was there, and forgets the registrations."""
        self._make_live([])
        self._patches = {}

    def list_patches(self) -> list[Patch]:
        return list(self._patches.values())

    def __enter__(self) -> Self:
        before = dict(self._patches), [live.patch for live in _live if live.manager is self]
        self.apply_patches()
        self._entries.append(before)
        return self

    def __exit__(self, *_: object) -> None:
        self._patches, were_live = self._entries.pop()
        self._make_live(were_live if self._entries else [])

    def _at(self, path: str) -> Patch:
        if not isinstance(path, str) or "." not in path or not all(map(str.isidentifier, path.split("."))):
            raise PatchError(f"{path!r} is no dotted path such as 'package.module.function'.")
        return self._patches.get(path) or Patch(path)

    def _make_live(self, patches: list[Patch]) -> None:
        """A path keeps its place among other managers' patches."""
        before = [(live.manager, live.patch) for live in _live]
        pending = {patch.path: patch for patch in patches}
        after = [
            (manager, pending.pop(patch.path) if manager is self else patch)
            for manager, patch in before
            if manager is not self or patch.path in pending
        ]
        try:
            _settle(after + [(self, patch) for patch in pending.values()])
        except BaseException:
            if patches:
                _settle(before)
            raise


def _settle(wanted: list[tuple[PatchManager, Patch]]) -> None:
    while [(live.manager, live.patch) for live in _live] != wanted[: len(_live)]:
        _live.pop().undo.close()
    for manager, patch in wanted[len(_live) :]:
        _live.append(_apply(manager, patch))


def _apply(manager: PatchManager, patch: Patch) -> _Live:
    with ExitStack() as undo:
        target = Target.at(patch.path, patch.create_dummy, undo)
        new = old = target.get()
        beneath = next((live for live in reversed(_live) if live.installed is old and callable(old)), None)
        beneath = beneath or next((live for live in reversed(_live) if live.patch.path == patch.path), None)
        was_replaced = bool(beneath and beneath.is_replaced)
        if patch.replacement is not None:
            if was_replaced and not patch.force_patch and old is not patch.replacement:
                raise PatchError(_second_replacement(patch.path, old))
            new = patch.replacement
        elif not target.exists:
            new = stub_for(patch.path)
        for wrapper in patch.wrappers:
            if (new := wrapper(new)) is None:
                raise PatchError(
                    f"the wrapper {_named(wrapper)} of {patch.path} returned None, not a replacement."
                )
        if target.is_global and callable(old) and new is not old:
            redirect_aliases(old, new, [patch.replacement, *patch.wrappers], undo)
        target.set(new, undo)
        return _Live(manager, patch, new, was_replaced or patch.replacement is not None, undo.pop_all())


def _second_replacement(path: str, first: Any) -> str:
    return f"{path} is already replaced by {_named(first)}. Set force_patch=True, or use register_wrapper."


def _looks_like_a_wrapper(new: Any) -> bool:
    """MindSpeed goes by such a name."""
    is_named_so = inspect.isfunction(new) and new.__name__.endswith(("wrapper", "decorator"))
    return is_named_so and [p.kind for p in inspect.signature(new).parameters.values()] == [
        inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]


def _named(value: Any) -> str:
    return (
        f"{value.__module__}.{value.__qualname__}"
        if inspect.isfunction(value) or inspect.isclass(value)
        else repr(value)
    )
