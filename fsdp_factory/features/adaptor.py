"""Turning features on for the whole process, from its command line."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fsdp_factory._base.errors import PlanError

from . import flags, plugins
from .feature import Feature, as_name, choose
from .kernels import KERNELS
from .patches import Patch, PatchManager

Given = TypeVar("Given", bound=Feature | type[Feature])


@dataclass(frozen=True)
class _Execution:
    words: list[object]
    changes: dict[str, Any]
    args: Namespace
    features: list[Feature]
    backends: list[Any]
    patches: PatchManager = field(default_factory=PatchManager)

    def apply(self) -> None:
        first_round = [*self.backends, *(feature.pre_register_patches for feature in self.features)]
        try:
            for hooks in (first_round, [feature.register_patches for feature in self.features]):
                for register in hooks:
                    register(self.patches, self.args)
                self.patches.apply_patches()
        except BaseException:
            self.patches.remove_patches()
            raise


_current: _Execution | None = None


class FeatureAdaptor:
    """Patches belong to the process, so this has one state. Nothing happens until `execute` is called."""

    @staticmethod
    def register(feature: Given) -> Given:
        """Adds a feature or its class, as an entry point would. Also a decorator."""
        instance = plugins.as_feature(feature)
        if any(instance.name == ours.name for ours in KERNELS):
            raise PlanError(f"{instance.name} is a feature of this package. Choose another name.")
        plugins.registered_features[instance.name] = instance
        return feature

    @staticmethod
    def execute(argv: Iterable[object] | None = None) -> Namespace:
        """Replaces the last call's patches with those of these flags, by default the command line's."""
        return _execute(sys.argv[1:] if argv is None else argv, {})

    @staticmethod
    def remove() -> None:
        """Undoes `execute`. Models that were built meanwhile stay as they are."""
        global _current
        if _current:
            _current.patches.remove_patches()
        _current = None

    @staticmethod
    def features() -> list[Feature]:
        """Those that are on."""
        return list(_current.features) if _current else []

    @staticmethod
    def list_patches() -> list[Patch]:
        return _current.patches.list_patches() if _current else []

    @staticmethod
    def get_args() -> Namespace | None:
        return _current.args if _current else None


def repatch(changes: Mapping[str, Any] | Namespace) -> Namespace:
    """`FeatureAdaptor.execute` again, with changed arguments. Changes add up until the next `execute`."""
    changes = vars(changes) if isinstance(changes, Namespace) else changes
    if not isinstance(changes, Mapping):
        raise PlanError(f"repatch takes a dict such as {{'use_flash_attn': True}}, not {changes!r}.")
    words, earlier = (_current.words, _current.changes) if _current else (sys.argv[1:], {})
    return _execute(words, earlier | {as_name(name): value for name, value in changes.items()})


def _execute(words: Iterable[object], changes: dict[str, Any]) -> Namespace:
    """After an error, the process is patched as it was before."""
    global _current
    if isinstance(words, str):
        raise PlanError("the flags must be a list of words, not one string.")
    words, known = list(words), plugins.all_features().values()
    args = flags.parse(known, words, changes)
    backends = plugins.backends_of(args.ai_framework)
    wanted, previous = _Execution(words, changes, args, choose(known, args), backends), _current
    FeatureAdaptor.remove()
    try:
        wanted.apply()
    except BaseException:
        if previous:
            previous.apply()
        _current = previous
        raise
    _current = wanted
    return args
