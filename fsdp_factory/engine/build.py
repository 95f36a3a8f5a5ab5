"""From a plan and a model to a sharded, loaded one. `build` reads top down, and runs `PASSES`."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from fsdp_factory._base.chain import naming_conflicts
from fsdp_factory._base.compat.hf_models import extra_files
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.plans import ParallelEngineConfig
from fsdp_factory.features.models import Changed, apply_features, apply_kernels
from fsdp_factory.models.adapters.files import choose_exports
from fsdp_factory.models.adapters.inject import AdaptedWeights
from fsdp_factory.models.adapters.wrappers import bare, inner_model, is_peft_model
from fsdp_factory.models.copies import restored, weightless_copy
from fsdp_factory.models.hf_files.save import Export, Saver, Source
from fsdp_factory.models.origin import origin_of
from fsdp_factory.models.weights import ExistingWeights, NewWeights, Weights
from fsdp_factory.parallel.adapters import apply_expert_factors
from fsdp_factory.parallel.batch_norm import apply_batch_norm
from fsdp_factory.parallel.chunk_batch import apply_chunk_batch
from fsdp_factory.parallel.compile import apply_compile, check_compiler, hide_passes
from fsdp_factory.parallel.context.apply import ContextParallel
from fsdp_factory.parallel.expert.dispatch import ExpertUsage, apply_expert_parallel
from fsdp_factory.parallel.expert.replay import RouterReplay
from fsdp_factory.parallel.forward_context import open_context
from fsdp_factory.parallel.fp8.apply import apply_fp8, apply_fp8_all_gather
from fsdp_factory.parallel.fsdp.lifecycle import FullySharded
from fsdp_factory.parallel.layout import Layout, resolve_layout
from fsdp_factory.parallel.lockstep import Calls, generate_in_step, share_batches
from fsdp_factory.parallel.mesh import Mesh
from fsdp_factory.parallel.modalities import apply_modalities
from fsdp_factory.parallel.pipeline.apply import Pipeline
from fsdp_factory.parallel.recompute import apply_recompute
from fsdp_factory.parallel.rng import seed_each_forward
from fsdp_factory.parallel.tensor.apply import apply_tensor_parallel
from fsdp_factory.runtime.ranks import downloading, require_agreement, together
from fsdp_factory.training.checkpoint.frozen import FrozenWeights
from fsdp_factory.training.checkpoint.record import Run
from fsdp_factory.training.checkpoint.saving import background_saver
from fsdp_factory.training.gradients import LossScaler
from fsdp_factory.training.loss.objective import Objective
from fsdp_factory.training.sleep import Sleep
from fsdp_factory.training.step import Stepper
from .agreement import require_same_config, require_same_weights
from .root_module import admit_stock_trainer, prepare_root
from .summary import Summary, summarize
from .undo import Changes

WeightsPath = str | os.PathLike[str] | None

_ATTRIBUTE = "_fsdp_factory_parts"


class Pass(NamedTuple):
    name: str
    apply: Callable[[PreTrainedModel, Layout, Mesh], Any]
    is_bare: bool = False
    """Whether it sees the model without PEFT's wrappers."""
    is_planned: bool = True
    """Whether the planner runs it. That works out the share of FSDP and of the compiler itself."""


PASSES = (
    # What the model computes. A pass's place in a module's forward is in the chain's `ORDER`, not here.
    Pass("context", open_context),
    Pass("loss", Objective),
    Pass("kernels", lambda model, layout, _: apply_kernels(model, layout.config), is_bare=True),
    Pass("fp8", apply_fp8, is_bare=True),
    Pass("lora.experts", apply_expert_factors),
    Pass("compile", apply_compile, is_bare=True, is_planned=False),
    Pass("expert_usage", ExpertUsage, is_bare=True),
    Pass("tp", apply_tensor_parallel),
    Pass("ep", apply_expert_parallel, is_bare=True),
    Pass("routing", RouterReplay, is_planned=False),
    Pass("cp", ContextParallel),
    Pass("batch_norm", apply_batch_norm),
    Pass("recompute", apply_recompute, is_bare=True),
    Pass(
        "chunk_batch", lambda model, layout, mesh: apply_chunk_batch(model, layout.chunks, mesh), is_bare=True
    ),
    # What keeps the ranks in step.
    Pass("rng", seed_each_forward, is_planned=False),
    Pass("call", Calls, is_planned=False),
    Pass("batch", share_batches, is_planned=False),
    Pass("generate", generate_in_step, is_planned=False),
    # How it is stored. From here on the parameters are shards.
    Pass("fsdp", FullySharded, is_planned=False),
    Pass("fp8.all_gather", apply_fp8_all_gather, is_planned=False),
    Pass("modalities", apply_modalities, is_planned=False),
    Pass("compile.skip", hide_passes, is_planned=False),
)


@dataclass(frozen=True)
class Parts:
    """What `build` leaves, for the engine, the meter and the integrations."""

    layout: Layout
    run: Run
    stepper: Stepper
    calls: Calls
    context: ContextParallel
    usage: ExpertUsage
    summary: Summary
    saver: Saver
    sleep: Sleep
    asked: ParallelEngineConfig
    """The plan as it was given, which leaves open what other adapters may change."""
    features: Changed
    changes: Changes


class Applied(NamedTuple):
    """A model after the passes, whose shards are still to be filled."""

    outer: Any
    layout: Layout
    mesh: Mesh
    made: dict[str, Any]
    changes: Changes


def build(
    config: ParallelEngineConfig, outer: Any, device: torch.device, fetch: Callable[[], WeightsPath] | None
) -> Parts:
    """`outer` is the model, or its `PeftModel`. It is left as it was if the plan is refused.

    Without `fetch` it has its weights. Otherwise that gives their folder, or None to draw them from the seed.
    """
    model, world = inner_model(outer), dist.get_world_size()
    with restored(model, only_after_errors=True), naming_conflicts(model):
        # 1. Users' features, and then the layout. Its dry run checks the model that will train.
        with together(device):
            weights = None if fetch else _with_adapters(outer, lambda: ExistingWeights(model, device), device)
            with bare(model):
                features = apply_features(model, config.features)
            layout = resolve_layout(config, model, world, device.type)
            if layout.compiled:
                check_compiler(device)

        # 2. The weights' source. Nothing is downloaded for a plan that is refused.
        with downloading(device):
            path = Path(found).expanduser() if fetch and (found := fetch()) is not None else None
        require_same_config(outer)
        require_same_weights(path, extra_files(model.config), device)
        with together(device):
            weights = weights or _with_adapters(outer, lambda: NewWeights(model, path), device)
            if layout.placements.keys() != dict(model.named_parameters()).keys():  # the files untied some
                layout = resolve_layout(layout.config, model, world, device.type)
        require_same_layout(outer, layout)
        if device.type != "cpu" and world > 1:
            background_saver()  # or a wrong network interface would show at the first save, hours into a run
        applied = apply_passes(outer, layout, device)
    parts = assemble(applied, weights, config, features)
    outer.train()
    return parts


def require_same_layout(outer: Any, layout: Layout) -> None:
    trainable = sum(parameter.numel() for parameter in outer.parameters() if parameter.requires_grad)
    agreed = {"seed": origin_of(inner_model(outer)).seed, "trainable parameters": trainable}
    require_agreement(layout.config.model_dump(mode="json") | agreed)


def apply_passes(
    outer: Any, layout: Layout, device: torch.device, kept: Mapping[str, nn.Parameter] = {}
) -> Applied:
    """3. The process groups, and the passes. FSDP allocates the parameters that are not `kept`."""
    grids, holders = (
        (own.grid for own in layout.units.values()),
        (own.pp_ranks for own in layout.placements.values()),
    )
    mesh, changes = Mesh(layout.sizes, device, grids, holders), Changes(outer)
    fsdp = functools.partial(FullySharded, kept=kept)
    passes = (each._replace(apply=fsdp) if each.apply is FullySharded else each for each in PASSES)
    with together(device):
        return Applied(outer, layout, mesh, run_passes(passes, inner_model(outer), layout, mesh), changes)


def assemble(
    applied: Applied,
    weights: Weights,
    asked: ParallelEngineConfig,
    features: Changed,
    scaler: LossScaler | None = None,
) -> Parts:
    outer, layout, mesh, made, changes = applied
    model, sharded, shards, arithmetic = inner_model(outer), made["fsdp"], made["fsdp"].shards, made["fp8"]

    # 4. Each rank reads or draws its own chunks.
    with together(mesh.device):
        weights.fill(shards.destinations())

    # 5. What the model shows to its callers.
    def unsharded() -> PreTrainedModel:
        with changes.undone():
            return weightless_copy(model)

    def choose(*options: Any) -> dict[str, Export]:
        frozen.note_changes()
        return choose_exports(outer, unsharded, weights.keymap, shards.full_tensor, None, *options)

    frozen = FrozenWeights(model, weights.keymap, shards, mesh)
    files = origin_of(model).files
    source = Source.if_finer(files.folder, weights.keymap, shards.parameters.values())
    saver = Saver(choose, mesh.device, files, source, sharded.require_awake)
    outer.save_pretrained = model.save_pretrained = saver.save_pretrained
    scaler = scaler or (LossScaler() if layout.config.fsdp_plan.param_dtype == "fp16" else None)
    run = Run(outer, layout.config, weights.keymap, mesh, sharded, shards, scaler, frozen)
    pipeline = Pipeline(model, layout, mesh, sharded) if layout.pipeline else None
    stepper = Stepper(
        run, made["loss"], made["cp"], made["call"], made["routing"], pipeline, arithmetic is not None
    )
    prepare_root(outer, sharded, stepper, functools.partial(admit_stock_trainer, layout.config, mesh))
    summary = summarize(run, layout, features | made["kernels"], arithmetic, made["cp"].unpadding.is_on)
    own = (made["call"], made["cp"], made["expert_usage"], summary, saver, Sleep(run))
    parts = vars(model)[_ATTRIBUTE] = Parts(layout, run, stepper, *own, asked, features, changes)
    changes.close()
    return parts


def run_passes(passes: Iterable[Pass], model: PreTrainedModel, layout: Layout, mesh: Mesh) -> dict[str, Any]:
    """Returns what each of them made, by name."""
    made = {}
    for each in passes:
        with bare(model) if each.is_bare else nullcontext():
            made[each.name] = each.apply(model, layout, mesh)
    return made


def parts_of(model: nn.Module) -> Parts:
    if (parts := getattr(model, _ATTRIBUTE, None)) is None:
        raise PlanError(f"this {type(model).__name__} has no engine. Build it with ModelFactory.create.")
    return parts


def _with_adapters(outer: Any, source: Callable[[], Weights], device: torch.device) -> Weights:
    return AdaptedWeights(inner_model(outer), source, device) if is_peft_model(outer) else source()
