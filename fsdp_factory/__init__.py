"""One call turns a Hugging Face model into a sharded, trainable one, with the numbers of one process."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._base.compat.names import explaining_moved_names
from .runtime.backends import explaining_torch_npu

if TYPE_CHECKING:
    from ._base.errors import PlanError as PlanError
    from .cluster.probing import probe as probe
    from .cluster.report import ClusterReport as ClusterReport
    from .config.arguments import (
        ModelArguments as ModelArguments,
        OptimizationArguments as OptimizationArguments,
        ParallelArguments as ParallelArguments,
    )
    from .config.files import load_arguments as load_arguments
    from .config.plans import (
        CPPlanConfig as CPPlanConfig,
        EPPlanConfig as EPPlanConfig,
        FSDPPlanConfig as FSDPPlanConfig,
        ParallelEngineConfig as ParallelEngineConfig,
        PPPlanConfig as PPPlanConfig,
        QuantizeConfig as QuantizeConfig,
        TPPlanConfig as TPPlanConfig,
    )
    from .engine.engine import ParallelEngine as ParallelEngine
    from .engine.meter import StepMeter as StepMeter
    from .factory import AutoModelFactory as AutoModelFactory, ModelFactory as ModelFactory
    from .features.adaptor import FeatureAdaptor as FeatureAdaptor, repatch as repatch
    from .features.feature import Feature as Feature
    from .features.patches import PatchManager as PatchManager
    from .models.classes import ModelRegistry as ModelRegistry
    from .models.loader import ModelLoader as ModelLoader
    from .ops.builder import OpBuilder as OpBuilder
    from .ops.fp8.recipes import QuantRecipe as QuantRecipe
    from .parallel.fp8.converters import QuantConverter as QuantConverter
    from .planner.api import plan as plan
    from .planner.result import Plan as Plan
    from .toolkit.notebook.ranks import Ranks as Ranks
    from .toolkit.notebook.session import RankError as RankError
    from .toolkit.verify.api import verify as verify
    from .toolkit.verify.result import Verification as Verification
    from .training.data.encoding import SampleCollator as SampleCollator
    from .training.data.packing import PackingCollator as PackingCollator
    from .training.data.samples import read_samples as read_samples
    from .training.loss.scores import Scores as Scores

# Resolved on first use, so that reading arguments never waits for torch.
_NAMES = {
    "._base.errors": "PlanError",
    ".config.arguments": "ModelArguments OptimizationArguments ParallelArguments",
    ".config.files": "load_arguments",
    ".config.plans": "CPPlanConfig EPPlanConfig FSDPPlanConfig ParallelEngineConfig "
    "PPPlanConfig QuantizeConfig TPPlanConfig",
    ".engine.engine": "ParallelEngine",
    ".factory": "AutoModelFactory ModelFactory",
    ".engine.meter": "StepMeter",
    ".features.adaptor": "FeatureAdaptor repatch",
    ".features.feature": "Feature",
    ".features.patches": "PatchManager",
    ".models.classes": "ModelRegistry",
    ".models.loader": "ModelLoader",
    ".ops.builder": "OpBuilder",
    ".ops.fp8.recipes": "QuantRecipe",
    ".parallel.fp8.converters": "QuantConverter",
    ".cluster.probing": "probe",
    ".cluster.report": "ClusterReport",
    ".toolkit.notebook.ranks": "Ranks",
    ".toolkit.notebook.session": "RankError",
    ".planner.api": "plan",
    ".planner.result": "Plan",
    ".toolkit.verify.api": "verify",
    ".toolkit.verify.result": "Verification",
    ".training.data.encoding": "SampleCollator",
    ".training.data.packing": "PackingCollator",
    ".training.data.samples": "read_samples",
    ".training.loss.scores": "Scores",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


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
