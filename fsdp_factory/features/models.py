"""The features of one model: those that its plan names, and those that are on for the process."""

from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fsdp_factory._base import log
from fsdp_factory._base.chain import chain
from fsdp_factory._base.compat.hf_models import never_save
from fsdp_factory._base.errors import PlanError, abridge, did_you_mean
from fsdp_factory.config.arguments import HIGHEST_LEVEL, OptimizationArguments
from fsdp_factory.config.plans import ParallelEngineConfig
from . import adaptor, plugins
from .adaptor import FeatureAdaptor
from .feature import Feature, as_name, choose, is_within_level, several
from .plugins import KERNELS, REPAIRS

Changed = dict[str, Sequence[str] | None]
"""By feature, the modules that it says it changed."""


def switched_on(args: OptimizationArguments) -> Iterator[str]:
    for feature in KERNELS:
        name, needed = feature.name, feature.optimization_level
        if getattr(args, name) and is_within_level(name, needed, args.optimization_level):
            yield name


def with_features(config: ParallelEngineConfig) -> ParallelEngineConfig:
    """The plan with all the features that will change the model. Refuses those that cannot."""
    names = [feature.name for feature in _Selection.of(config.features).features if _changes_models(feature)]
    return config.model_copy(update={"features": tuple(names)})


def apply_features(model: Any, names: Collection[str]) -> Changed:
    """Users' features, and the kernels that they require. The dry run comes after, and so checks them."""
    selection, stored = _Selection.of(names), model.state_dict().keys()
    before = {name for name, _ in model.named_parameters()}
    changed = _apply(model, selection.split()[0], selection.args)
    if odd := before ^ {name for name, _ in model.named_parameters()}:
        raise PlanError(
            f"a feature's patch_model has added or removed {abridge(sorted(odd))}. "
            "For other parameters than the checkpoint's, register a model class that has them."
        )
    never_save(model, model.state_dict().keys() - stored)  # a feature's buffers are its own to fill
    return changed


def apply_kernels(model: Any, config: ParallelEngineConfig) -> Changed:
    """A kernel goes by what a module computes, so it comes after the features that may change that."""
    selection = _Selection.of(config.features)
    return _apply(model, selection.split()[1], selection.args, config.default_features)


def _apply(
    model: Any, features: Sequence[Feature], args: Namespace, unasked: Collection[str] = ()
) -> Changed:
    changed = Changed()
    for feature in features:
        with ExitStack() as stack:
            for module in () if feature in (*KERNELS, *REPAIRS) else list(model.modules()):
                stack.enter_context(chain(module).exposed())
            modules = feature.patch_model(model, args)
        if not isinstance(modules, list | tuple | None):
            raise PlanError(
                f"{feature.name}'s patch_model returned a {type(modules).__name__}. "
                "Change the model in place, and return None or a list of module names."
            )
        if feature.name in unasked and not modules:
            continue
        if modules is not None and not modules:
            log.warning(
                f"{feature.name} changes nothing: no part of {type(model).__name__} computes what it does."
            )
        elif feature not in REPAIRS:
            changed[feature.name] = modules
    return changed


@dataclass(frozen=True)
class _Selection:
    features: list[Feature]
    args: Namespace

    @classmethod
    def of(cls, names: Collection[str]) -> "_Selection":
        of_process = {feature.name: feature for feature in FeatureAdaptor.features()}
        known = {feature.name: feature for feature in KERNELS} | of_process
        if not known.keys() >= set(names):  # only then are other packages imported
            known = plugins.all_features() | of_process
        for name in names:
            if name not in known:
                raise PlanError(
                    f"the plan has the feature {name!r}, which is not installed. {did_you_mean(name, known)}"
                )
            if name not in of_process and _patches_the_process(known[name]):
                raise PlanError(
                    f"the plan's feature {name} patches the process. Turn it on with FeatureAdaptor.execute."
                )
        wanted = [feature for name, feature in known.items() if name in of_process or name in names]
        settings = vars(adaptor.parse(wanted, [], {})) | vars(FeatureAdaptor.get_args() or Namespace())
        switches = {feature.name: settings.get(feature.name) or True for feature in wanted}
        args = Namespace(**settings | switches | {"optimization_level": HIGHEST_LEVEL})
        return cls(choose(wanted, args), args)

    def split(self) -> tuple[list[Feature], list[Feature]]:
        """Those before the dry run and those after it. The repairs come before any kernel."""
        required = {as_name(name) for feature in self.features for name in several(feature.requires)}
        late = [feature for feature in self.features if feature in KERNELS and feature.name not in required]
        early = [feature for feature in self.features if feature not in late and _changes_models(feature)]
        repairs = choose(REPAIRS, self.args)
        return (repairs + early, late) if set(early) & set(KERNELS) else (early, repairs + late)


def _changes_models(feature: Feature) -> bool:
    return type(feature).patch_model is not Feature.patch_model


def _patches_the_process(feature: Feature) -> bool:
    hooks = ("pre_register_patches", "register_patches")
    return any(getattr(type(feature), hook) is not getattr(Feature, hook) for hook in hooks)
