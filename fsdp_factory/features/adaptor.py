"""Turning features on for the whole process, from a command line that also holds other people's flags."""

import argparse
import sys
from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import dropwhile
from typing import Any, NoReturn, TypeVar

from fsdp_factory._base import log
from fsdp_factory._base.compat.flags import actions_of
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import DEFAULT_FRAMEWORK, HIGHEST_LEVEL
from fsdp_factory.config.overrides import flag_value, group_by_flag
from . import plugins
from .feature import Feature, as_name, choose
from .patches import Patch, PatchManager
from .plugins import KERNELS

_TRUTH = {
    "true": True,
    "1": True,
    "yes": True,
    "on": True,
    "false": False,
    "0": False,
    "no": False,
    "off": False,
}


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PlanError(f"{message}.")


def parse(
    features: Collection[Feature], words: Iterable[object], changes: Mapping[str, Any]
) -> argparse.Namespace:
    """Flags that no feature knows are kept, as text. `changes` win over the words."""
    parser = _parser_for(features)
    actions = {
        as_name(flag[2:]): a for a in actions_of(parser) for flag in a.option_strings if flag[:2] == "--"
    }
    actions |= {action.dest: action for action in actions_of(parser) if action.dest not in actions}
    ours, settled = list[str](), dict[str, Any]()
    for flag, values in group_by_flag(dropwhile(lambda word: not str(word).startswith("--"), words)):
        if (action := actions.get(name := as_name(flag))) is None:
            settled[name] = flag_value(values)
        elif action.nargs == 0 and values and not _truth(name, values[0]):
            settled[action.dest] = not action.const
        else:
            ours += _words(action, name, values)
            settled.pop(action.dest, None)
    for name, value in changes.items():
        action = actions.get(name := as_name(name))
        if (
            action and action.nargs != 0 and value is not None
        ):  # through the parser, for its types and choices
            ours += _words(
                action, name, list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
            )
            settled.pop(action.dest, None)
        else:
            settled[action.dest if action else name] = (
                _truth(name, value) if action and action.nargs == 0 else value
            )
    for name in settled.keys() - actions.keys():
        for meant in get_close_matches(name, actions, n=1, cutoff=0.85):
            log.warning(f"No feature knows {name}, which is only kept. Did you mean {meant}?")
    return argparse.Namespace(**vars(parser.parse_known_args(ours)[0]) | settled)


def _parser_for(features: Collection[Feature]) -> argparse.ArgumentParser:
    parser = _FlagParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--optimization-level", type=int, choices=range(HIGHEST_LEVEL + 1), default=HIGHEST_LEVEL
    )
    parser.add_argument("--ai-framework", default=DEFAULT_FRAMEWORK)
    for feature in features:
        try:
            feature.register_args(parser)
        except argparse.ArgumentError as error:
            raise PlanError(f"the feature {feature.name} cannot add its arguments: {error}.") from None
        if all(action.dest != feature.name for action in actions_of(parser)):
            parser.add_argument(f"--{feature.name}", action="store_true")
    return parser


def _words(action: argparse.Action, name: str, values: list[str]) -> list[str]:
    """In the spelling that the action has."""
    flag = next(
        (flag for flag in action.option_strings if as_name(flag[2:]) == name), action.option_strings[0]
    )
    if action.nargs in (None, "?") and values:
        return [f"{flag}={values[0]}"]  # so that it may start with a dash
    return [flag, *values]


def _truth(name: str, value: object) -> bool:
    if (truth := _TRUTH.get(str(value).lower())) is None:
        raise PlanError(f"{name}={value!r}: use True or False.")
    return truth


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
    args = parse(known, words, changes)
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
