"""From arguments to a ranked plan."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.errors import PlanError
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.features.models import apply_features, switched_on, with_features
from fsdp_factory.models.adapters.inject import adapt
from fsdp_factory.models.adapters.wrappers import bare, inner_model
from fsdp_factory.models.census import take_census
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.models.reduced_depth import ReducedDepth, reduce_depth
from fsdp_factory.parallel.defaults import plan_from_arguments

from . import inputs, wording
from .estimates import Details, Estimate, details_of
from .hardware import Hardware
from .notes import notes_on
from .result import Plan
from .search import Found, Search, smallest_cluster
from .study import Choice, Study, Untraceable


def plan(
    model_args: object,
    parallel_args: object = None,
    optimization_args: object = None,
    *,
    world_size: int | None = None,
    memory: int | str | None = None,
    seq_len: int | None = None,
    micro_batch: int = 1,
    micro_batches: int = 1,
    batch: Mapping[str, Any] | None = None,
    devices_per_node: int | None = None,
    device: str | None = None,
    cluster: inputs.Cluster | None = None,
) -> Plan:
    """Ranks the layouts that `parallel_args` leaves open, from the model's config alone.

    The first three are the arguments of `create`; `model_args` may be just a name or folder. A step has
    `micro_batches` of `micro_batch` rows of `seq_len` tokens on each data rank, or as many of `batch`.
    The ranks are `world_size` of `device`, or those of a probe's report in `cluster`. With neither it probes
    the cluster that it runs on, and all ranks must call it.
    """
    require_names("planner")
    args = inputs.parse_arguments(model_args, parallel_args, optimization_args)
    inputs.check_counts(
        world_size=world_size,
        seq_len=seq_len,
        micro_batch=micro_batch,
        micro_batches=micro_batches,
        devices_per_node=devices_per_node,
    )
    if (seq_len is None) == (batch is None):
        raise PlanError(
            "give either seq_len, the tokens in a row, or `batch`, one of your own micro-batches."
        )
    if batch is not None and micro_batch != 1:
        raise PlanError("`batch` already has its rows. Leave micro_batch out.")
    world, limit, hardware = inputs.choose_hardware(world_size, memory, devices_per_node, device, cluster)
    with _undisturbed():
        skeleton = build_skeleton(inputs.buildable_here(args.model, hardware), ModelSource(args.model))
        model = inner_model(adapt(skeleton, args.model))
        with bare(model):
            apply_features(model, tuple(switched_on(args.optimization)))
        batch = inputs.text_batch(model, micro_batch, seq_len) if seq_len else inputs.own_batch(batch)

        def plan_on(reduced: ReducedDepth) -> Plan:
            return _plan(model, _study(reduced, args, hardware, batch, micro_batches), args, world, limit)

        reduced = reduce_depth(model, _patterns(args))
        try:
            return plan_on(reduced)
        except Untraceable:
            if not reduced.prototypes:
                raise
            return plan_on(
                ReducedDepth(model)
            )  # its blocks may talk to each other in ways that stand-ins do not


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Traces neither depend on the caller's modes nor draw from its random numbers, and say nothing."""
    with log.quiet(), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        yield


def _patterns(args: Arguments) -> list[str]:
    return [
        pattern
        for section in (args.model, args.parallel)
        for field, patterns in section
        if field.endswith(("_modules", "wise"))
        for pattern in patterns or ()
    ]


def _study(
    reduced: ReducedDepth, args: Arguments, hardware: Hardware, batch: Mapping[str, Any], micro_batches: int
) -> Study:
    with bare(reduced.model):
        config = with_features(plan_from_arguments(reduced.model, args, switched_on(args.optimization)))
    return Study(reduced, config, hardware, batch, micro_batches)


def _plan(model: PreTrainedModel, study: Study, args: Arguments, world: int, memory: int) -> Plan:
    given = args.parallel.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    fixed = {field: value for field, value in given.items() if field in Choice._fields}
    search = Search(study, world, fixed, memory)
    layouts = tuple(_estimate(found, study, memory, given) for found in search.run())
    smallest = None if layouts[0].fits else smallest_cluster(study, world, fixed, memory)
    if layouts[0].fits:
        reason = wording.why_first(layouts, memory)
    else:
        reason = wording.why_none(layouts[0], memory, smallest)

    def details(layout: Estimate) -> Details:
        with _undisturbed():
            return details_of(model, study.reduced, study.layout(layout.choice, world), args.parallel)

    first = study.layout(layouts[0].choice, world)
    shape = " x ".join(map(str, next(v for v in study.batch.values() if isinstance(v, torch.Tensor)).shape))
    return Plan(
        model=f"{args.model.model_name_or_path} ({type(model).__name__})",
        parameters=take_census(model).parameters,
        world_size=world,
        memory=memory,
        hardware=study.hardware,
        work=f"{wording.counted(study.micro_batches, 'micro-batch')} of {shape} a step, "
        f"in {first.config.fsdp_plan.param_dtype}",
        layouts=layouts,
        reason=reason,
        smallest_cluster=smallest and smallest[0],
        notes=tuple(notes_on(model, args, first, study.hardware, search.refusals)),
        _arguments=args,
        _details=details,
    )


def _estimate(found: Found, study: Study, memory: int, given: Mapping[str, Any]) -> Estimate:
    cost = found.cost
    return Estimate(
        peak_bytes=found.peak,
        fits=found.peak <= memory,
        memory=cost.memory,
        at_peak=cost.at_peak,
        sent_bytes=cost.sent,
        step_seconds=cost.seconds,
        waiting_seconds=cost.waiting,
        tokens_per_second=study.tokens * study.micro_batches * found.batches / cost.seconds,
        is_traced=found.is_traced,
        choice=found.choice,
        given=given,
    )
