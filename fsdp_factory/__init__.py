"""One call turns a Hugging Face model into a sharded, trainable one, with the numbers of one process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._base.compat.names import explaining_moved_names
from .runtime.cann import explaining_torch_npu

if TYPE_CHECKING:
    from ._base.errors import PlanError as PlanError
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
    from .engine.engine import ParallelEngine as ParallelEngine
    from .engine.factory import AutoModelFactory as AutoModelFactory
    from .engine.factory import ModelFactory as ModelFactory
    from .engine.instruments.meter import StepMeter as StepMeter
    from .features.adaptor import FeatureAdaptor as FeatureAdaptor
    from .features.adaptor import repatch as repatch
    from .features.feature import Feature as Feature
    from .features.patches import PatchManager as PatchManager
    from .models.classes import ModelRegistry as ModelRegistry
    from .models.loader import ModelLoader as ModelLoader
    from .ops.builder import OpBuilder as OpBuilder
    from .ops.fp8.recipes import QuantRecipe as QuantRecipe
    from .parallel.fp8.converters import QuantConverter as QuantConverter
    from .toolkit.doctor.probing import probe as probe
    from .toolkit.doctor.report import ClusterReport as ClusterReport
    from .toolkit.notebook.ranks import Ranks as Ranks
    from .toolkit.notebook.session import RankError as RankError
    from .toolkit.plan.api import plan as plan
    from .toolkit.plan.result import Plan as Plan
    from .toolkit.verify.api import verify as verify
    from .toolkit.verify.result import Verification as Verification
    from .training.data.packing import PackingCollator as PackingCollator

# Resolved on first use, so that reading arguments never waits for torch.
_HOMES = {
    "AutoModelFactory": ".engine.factory",
    "CPPlanConfig": ".config.plans",
    "ClusterReport": ".toolkit.doctor.report",
    "EPPlanConfig": ".config.plans",
    "FSDPPlanConfig": ".config.plans",
    "Feature": ".features.feature",
    "FeatureAdaptor": ".features.adaptor",
    "ModelArguments": ".config.arguments",
    "ModelFactory": ".engine.factory",
    "ModelLoader": ".models.loader",
    "ModelRegistry": ".models.classes",
    "OpBuilder": ".ops.builder",
    "OptimizationArguments": ".config.arguments",
    "PackingCollator": ".training.data.packing",
    "ParallelArguments": ".config.arguments",
    "ParallelEngine": ".engine.engine",
    "ParallelEngineConfig": ".config.plans",
    "PatchManager": ".features.patches",
    "Plan": ".toolkit.plan.result",
    "PlanError": "._base.errors",
    "QuantConverter": ".parallel.fp8.converters",
    "QuantRecipe": ".ops.fp8.recipes",
    "QuantizeConfig": ".config.plans",
    "RankError": ".toolkit.notebook.session",
    "Ranks": ".toolkit.notebook.ranks",
    "StepMeter": ".engine.instruments.meter",
    "TPPlanConfig": ".config.plans",
    "Verification": ".toolkit.verify.result",
    "load_arguments": ".config.files",
    "plan": ".toolkit.plan.api",
    "probe": ".toolkit.doctor.probing",
    "repatch": ".features.adaptor",
    "verify": ".toolkit.verify.api",
}
__all__ = list(_HOMES)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext fsdp_factory` calls this."""
    import_module(".toolkit.notebook.magics", __name__).load(shell)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explaining_torch_npu(), explaining_moved_names():
        return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
