"""The features of one model: those that its plan names, and those that are on for the process."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError, did_you_mean
from fsdp_factory.config.arguments import HIGHEST_LEVEL, OptimizationArguments
from fsdp_factory.config.plans import ParallelEngineConfig

from . import flags, plugins
from .adaptor import FeatureAdaptor
from .feature import Feature, as_name, choose, is_within_level, several
from .kernels import KERNELS, REPAIRS


def switched_on(args: OptimizationArguments) -> Iterator[str]:
    for feature in KERNELS:
        name, needed = feature.name, feature.optimization_level
        if getattr(args, name) and is_within_level(name, needed, args.optimization_level):
            yield name


def with_features(config: ParallelEngineConfig) -> ParallelEngineConfig:
    """The plan with all the features that will change the model. Refuses those that cannot."""
    names = [feature.name for feature in _Selection.of(config).features if _changes_models(feature)]
    return config.model_copy(update={"features": tuple(names)})


def apply_features(model: Any, config: ParallelEngineConfig) -> dict[str, Sequence[str] | None]:
    """Returns the modules that each feature says it changed."""
    choice, changed = _Selection.of(config), dict[str, Sequence[str] | None]()
    for repair in choose(REPAIRS, choice.args):
        repair.patch_model(model, choice.args)
    # A kernel goes by what a module computes, so it comes after the features that may change that.
    required = {as_name(name) for feature in choice.features for name in several(feature.requires)}
    ordered = sorted(choice.features, key=lambda feature: feature in KERNELS and feature.name not in required)
    for feature in filter(_changes_models, ordered):
        if not isinstance(modules := feature.patch_model(model, choice.args), list | tuple | None):
            raise PlanError(
                f"{feature.name}'s patch_model returned a {type(modules).__name__}. "
                "Change the model in place, and return None or a list of module names."
            )
        if modules is None or modules:
            changed[feature.name] = modules
        else:
            log.warning(
                f"{feature.name} changes nothing: no part of {type(model).__name__} computes what it does."
            )
    return changed


@dataclass(frozen=True)
class _Selection:
    features: list[Feature]
    args: Namespace

    @classmethod
    def of(cls, config: ParallelEngineConfig) -> "_Selection":
        of_process = {feature.name: feature for feature in FeatureAdaptor.features()}
        known = {feature.name: feature for feature in KERNELS} | of_process
        if not known.keys() >= set(config.features):  # only then are other packages imported
            known = plugins.all_features() | of_process
        for name in config.features:
            if name not in known:
                raise PlanError(
                    f"the plan has the feature {name!r}, which is not installed. {did_you_mean(name, known)}"
                )
            if name not in of_process and _patches_the_process(known[name]):
                raise PlanError(
                    f"the plan's feature {name} patches the process. Turn it on with FeatureAdaptor.execute."
                )
        wanted = [feature for name, feature in known.items() if name in of_process or name in config.features]
        settings = vars(flags.parse(wanted, [], {})) | vars(FeatureAdaptor.get_args() or Namespace())
        switches = {feature.name: settings.get(feature.name) or True for feature in wanted}
        args = Namespace(**settings | switches | {"optimization_level": HIGHEST_LEVEL})
        return cls(choose(wanted, args), args)


def _changes_models(feature: Feature) -> bool:
    return type(feature).patch_model is not Feature.patch_model


def _patches_the_process(feature: Feature) -> bool:
    hooks = ("pre_register_patches", "register_patches")
    return any(getattr(type(feature), hook) is not getattr(Feature, hook) for hook in hooks)
