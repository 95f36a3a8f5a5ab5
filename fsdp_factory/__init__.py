"""One call turns a Hugging Face model into a sharded, trainable one, with the numbers of one process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._compat.names import explaining_moved_names
from .devices.cann import explaining_torch_npu

if TYPE_CHECKING:
    from .cluster.probing import probe as probe
    from .cluster.report import ClusterReport as ClusterReport
    from .config.arguments import ModelArguments as ModelArguments
    from .config.arguments import OptimizationArguments as OptimizationArguments
    from .config.arguments import ParallelArguments as ParallelArguments
    from .config.files import load_arguments as load_arguments
    from .config.plans import CPPlanConfig as CPPlanConfig
    from .config.plans import EPPlanConfig as EPPlanConfig
    from .config.plans import FSDPPlanConfig as FSDPPlanConfig
    from .config.plans import ParallelEngineConfig as ParallelEngineConfig
    from .config.plans import QuantizeConfig as QuantizeConfig
    from .config.plans import TPPlanConfig as TPPlanConfig
    from .engine import ParallelEngine as ParallelEngine
    from .errors import PlanError as PlanError
    from .factory import AutoModelFactory as AutoModelFactory
    from .factory import ModelFactory as ModelFactory
    from .features.adaptor import FeatureAdaptor as FeatureAdaptor
    from .features.adaptor import repatch as repatch
    from .features.feature import Feature as Feature
    from .features.patches import PatchManager as PatchManager
    from .kernels.builder import OpBuilder as OpBuilder
    from .meter import StepMeter as StepMeter
    from .models.loader import ModelLoader as ModelLoader
    from .models.registry import ModelRegistry as ModelRegistry
    from .notebook.ranks import Ranks as Ranks
    from .notebook.report import RankError as RankError
    from .parallel.low_precision.converters import QuantConverter as QuantConverter
    from .planner.api import plan as plan
    from .planner.result import Plan as Plan
    from .quantization.recipes import QuantRecipe as QuantRecipe
    from .training.packing import PackingCollator as PackingCollator
    from .verification.api import verify as verify
    from .verification.result import Verification as Verification

# Resolved on first use, so that reading arguments never waits for torch.
_HOMES = {
    "AutoModelFactory": ".factory",
    "CPPlanConfig": ".config.plans",
    "ClusterReport": ".cluster.report",
    "EPPlanConfig": ".config.plans",
    "FSDPPlanConfig": ".config.plans",
    "Feature": ".features.feature",
    "FeatureAdaptor": ".features.adaptor",
    "ModelArguments": ".config.arguments",
    "ModelFactory": ".factory",
    "ModelLoader": ".models.loader",
    "ModelRegistry": ".models.registry",
    "OpBuilder": ".kernels.builder",
    "OptimizationArguments": ".config.arguments",
    "PackingCollator": ".training.packing",
    "ParallelArguments": ".config.arguments",
    "ParallelEngine": ".engine",
    "ParallelEngineConfig": ".config.plans",
    "PatchManager": ".features.patches",
    "Plan": ".planner.result",
    "PlanError": ".errors",
    "QuantConverter": ".parallel.low_precision.converters",
    "QuantRecipe": ".quantization.recipes",
    "QuantizeConfig": ".config.plans",
    "RankError": ".notebook.report",
    "Ranks": ".notebook.ranks",
    "StepMeter": ".meter",
    "TPPlanConfig": ".config.plans",
    "Verification": ".verification.result",
    "load_arguments": ".config.files",
    "plan": ".planner.api",
    "probe": ".cluster.probing",
    "repatch": ".features.adaptor",
    "verify": ".verification.api",
}
__all__ = list(_HOMES)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fsdp_factory` calls this."""
    import_module(".notebook.magics", __name__).load(shell)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explaining_torch_npu(), explaining_moved_names():
        return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
