"""What a feature is, and which of those that are asked for may be on together."""

import argparse
from collections.abc import Collection, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from importlib import metadata
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, Problems

if TYPE_CHECKING:
    from .patches import PatchManager


class Feature:
    """Subclass it, give it a `name`, and override the hooks that it needs."""

    name: str
    """Also its switch: `my_feature` is turned on by `--my-feature`."""
    optimization_level: int = 2
    """It is left out of a run with a lower level. At 0 it needs no switch, and is on wherever it can be."""
    devices: Collection[str] | None = None
    ai_frameworks: Collection[str] | None = None
    versions: Mapping[str, str] = MappingProxyType({})
    """By library, such as `{"transformers": ">=5.27"}`."""
    requires: Collection[str] = ()
    """Features that must be on too. Their patches come first."""
    conflicts: Collection[str] = ()

    def __init__(self, name: str | None = None, optimization_level: int | None = None) -> None:
        name = name or getattr(self, "name", None)
        if not isinstance(name, str) or not as_name(name).isidentifier():
            raise PlanError(f"{type(self).__name__} needs a name such as 'my_feature', not {name!r}.")
        self.name = as_name(name)
        if optimization_level is not None:
            self.optimization_level = optimization_level

    def register_args(self, parser: argparse.ArgumentParser) -> None:
        """Adds its own arguments."""

    def validate_args(self, args: argparse.Namespace) -> None:
        """Raises a `PlanError`, before anything is patched."""

    def pre_register_patches(self, patches: "PatchManager", args: argparse.Namespace) -> None:
        """The first round, for what must be in place before a library is imported."""

    def register_patches(self, patches: "PatchManager", args: argparse.Namespace) -> None:
        """The second round, which begins when the first is applied."""

    def patch_model(self, model: Any, args: argparse.Namespace) -> Sequence[str] | None:
        """Changes one model before it is sharded and loaded. May return the modules' names."""
        return None


def as_name(flag: str) -> str:
    return flag.replace("-", "_")


def choose(features: Collection[Feature], args: argparse.Namespace) -> list[Feature]:
    """Those that are on, each after those that it requires."""
    problems, chosen = Problems(), dict[str, Feature]()
    for feature in features:
        is_asked_for = bool(getattr(args, feature.name, False))
        if not is_asked_for and feature.optimization_level > 0:
            continue
        if not is_within_level(feature.name, feature.optimization_level, args.optimization_level):
            continue
        if not (unmet := list(_unmet_conditions(feature, args))):
            chosen[feature.name] = feature
        elif is_asked_for:
            problems.append(f"{feature.name} needs {' and '.join(unmet)}. Leave it out.")
    order = TopologicalSorter[str]()
    for name, feature in chosen.items():
        requires, conflicts = (
            list(map(as_name, several(names))) for names in (feature.requires, feature.conflicts)
        )
        problems.extend(
            f"{name} requires {other}. Turn that on too." for other in requires if other not in chosen
        )
        problems.extend(f"{name} conflicts with {other}. Keep one." for other in conflicts if other in chosen)
        order.add(name, *requires)
        with problems.collect():
            feature.validate_args(args)
    problems.raise_if_any()
    try:
        return [chosen[name] for name in order.static_order()]
    except CycleError as error:
        raise PlanError(f"these features require one another: {', '.join(error.args[1][1:])}.") from None


def is_within_level(name: str, needed: int, level: int) -> bool:
    if needed > level:
        log.warning(f"{name} stays off: it needs optimization_level={needed}, and this run has {level}.")
    return needed <= level


def _unmet_conditions(feature: Feature, args: argparse.Namespace) -> Iterator[str]:
    if feature.ai_frameworks is not None and args.ai_framework not in several(feature.ai_frameworks):
        yield f"the ai_framework {' or '.join(several(feature.ai_frameworks))} (not {args.ai_framework})"
    for library, wanted in feature.versions.items():
        try:
            found = metadata.version(library)
        except metadata.PackageNotFoundError:
            found = None
        try:
            allowed = SpecifierSet(wanted)
        except InvalidSpecifier:
            raise PlanError(
                f"{feature.name} asks for {library} {wanted!r}. Write it as in '>=2.13'."
            ) from None
        if found is None or not allowed.contains(found, prereleases=True):
            yield f"{library}{wanted} ({found or 'none'} is installed)"
    if feature.devices is not None:
        from fsdp_factory.runtime.device import device_type

        if (device := device_type()) not in several(feature.devices):
            yield f"the device {' or '.join(several(feature.devices))} (not {device})"


def several(names: Collection[str]) -> Collection[str]:
    return [names] if isinstance(names, str) else names
