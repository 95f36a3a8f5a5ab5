"""The passes that change what a model computes, in their order. FSDP, which comes after, only stores."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedModel

from fsdp_factory.features.models import apply_features
from fsdp_factory.models.adapters.wrappers import bare
from fsdp_factory.ops.fp8.arithmetic import Arithmetic
from fsdp_factory.parallel.adapters import apply_expert_factors, linear_factors
from fsdp_factory.parallel.batch_norm import apply_batch_norm
from fsdp_factory.parallel.compile import apply_compile
from fsdp_factory.parallel.context.apply import ContextParallel
from fsdp_factory.parallel.expert.dispatch import apply_expert_parallel
from fsdp_factory.parallel.expert.usage import ExpertUsage
from fsdp_factory.parallel.fp8.apply import apply_fp8
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.parallel.recompute import apply_recompute
from fsdp_factory.parallel.tensor.apply import apply_tensor_parallel
from fsdp_factory.training.loss.objective import Objective


class Applied(NamedTuple):
    objective: Objective
    usage: ExpertUsage
    features: dict[str, Sequence[str] | None]
    arithmetic: Arithmetic | None


def apply_passes(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> Applied:
    factors = linear_factors(model)
    with bare(model):
        context_parallel = ContextParallel(model, layout.context, mesh)
    objective = Objective(model, layout, mesh, context_parallel)
    with bare(model):
        features = apply_features(model, layout.config)
        arithmetic = apply_fp8(model, layout.fp8, mesh.device)
    apply_expert_factors(model)
    with bare(model):
        apply_compile(model, layout)
        usage = ExpertUsage(model, mesh)
        sequences = apply_tensor_parallel(model, layout.tensor, mesh, factors)
        apply_expert_parallel(model, layout.experts, mesh, layout.compute_dtype)
    context_parallel.attach()
    apply_batch_norm(model, layout, mesh)
    with bare(model):
        apply_recompute(model, layout, sequences, mesh.device)
    return Applied(objective, usage, features, arithmetic)
