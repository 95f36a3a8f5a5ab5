"""The features that come with this package, and what other packages add through entry points or a call."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import DEFAULT_FRAMEWORK
from .feature import Feature


class _KernelSwitch(Feature):
    optimization_level = 1

    def __init__(self, name: str, module: str, function: str) -> None:
        super().__init__(name)
        self._module, self._function = module, function

    def patch_model(self, model: Any, args: Namespace) -> Sequence[str] | None:
        return getattr(import_module(f".fusion.{self._module}", __package__), self._function)(model)


class _AscendRepair(_KernelSwitch):
    optimization_level, devices = 0, ("npu",)


KERNELS: list[Feature] = [
    _KernelSwitch("use_fused_rmsnorm", "norms", "fuse_norms"),
    _KernelSwitch("use_fused_rotary_pos_emb", "rotary", "fuse_rotary"),
    _KernelSwitch("use_fused_swiglu", "mlp", "fuse_swiglu"),
    _KernelSwitch("use_flash_attn", "attention", "fuse_attention"),
    _KernelSwitch("moe_grouped_gemm", "mlp", "fuse_experts"),
]
REPAIRS: list[Feature] = [_AscendRepair("additive_masks", "masks", "keep_additive_masks")]


FEATURES, BACKENDS, FACTORIES = "fsdp_factory.features", "fsdp_factory.backends", "fsdp_factory.factories"

registered_features: dict[str, Feature] = {}
registered_factories: dict[str, Any] = {}


def all_features() -> dict[str, Feature]:
    features = {feature.name: feature for feature in KERNELS}
    for entry in entry_points(group=FEATURES):
        feature = as_feature(_load(entry))
        if features.setdefault(feature.name, feature) is not feature:
            raise PlanError(f"{entry.value} is a second feature named {feature.name}. Uninstall one of them.")
    return features | registered_features


def as_feature(given: Any) -> Feature:
    feature = given() if isinstance(given, type) and issubclass(given, Feature) else given
    if not isinstance(feature, Feature):
        raise PlanError(f"{given!r} is neither a subclass of Feature nor an instance of one.")
    Feature.__init__(feature)  # a subclass may not have
    return feature


def backends_of(framework: str) -> list[Callable[..., None]]:
    require_framework(framework)
    return [_load(entry) for entry in entry_points(group=BACKENDS, name=framework)]


def factory_of(framework: str) -> Any:
    """None if it has only patches, and so uses the usual factory."""
    require_framework(framework)
    loaded = map(_load, entry_points(group=FACTORIES, name=framework))
    return registered_factories.get(framework) or next(loaded, None)


def require_framework(framework: str) -> None:
    plugins = (name for group in (FACTORIES, BACKENDS) for name in sorted(entry_points(group=group).names))
    installed = dict.fromkeys([DEFAULT_FRAMEWORK, *registered_factories, *plugins])
    if framework not in installed:
        raise PlanError(
            f"ai_framework={framework!r} has no factory and no patch set. Installed: {', '.join(installed)}."
        )


def _load(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except Exception as error:
        package = entry.dist.name if entry.dist else "its package"
        raise PlanError(
            f"the entry point {entry.name} = {entry.value} failed to load ({type(error).__name__}: {error}). "
            f"Repair or uninstall {package}."
        ) from error
