"""From arguments to a ranked plan."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from fsdp_factory._base import log
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.errors import PlanError, Problems
from fsdp_factory.cluster.probing import probe
from fsdp_factory.cluster.report import ClusterReport
from fsdp_factory.config.arguments import Arguments, AutoArguments, ModelArguments, step_with
from fsdp_factory.config.fields import parse_bytes
from fsdp_factory.config.files import set_fields
from fsdp_factory.engine.defaults import plan_for
from fsdp_factory.features.models import apply_features, switched_on
from fsdp_factory.models.adapters.inject import adapt
from fsdp_factory.models.adapters.wrappers import bare, inner_model
from fsdp_factory.models.census import take_census
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.models.reduced_depth import ReducedDepth, reduce_depth
from fsdp_factory.parallel.dry_run.run import DryRun
from fsdp_factory.runtime.device import device_type
from . import wording
from .choice import SEARCHED, Choice
from .estimates import Details, Estimate, details_of
from .hardware import Hardware, installed, named, reported
from .notes import notes_on
from .result import Plan
from .scoring import Found
from .search import Search, smallest_cluster
from .study import Study
from .trace import Untraceable
from .workload import Workload

Cluster = ClusterReport | str | os.PathLike[str]


def plan(
    model_args: object,
    parallel_args: object = None,
    optimization_args: object = None,
    *,
    world_size: int | None = None,
    memory: int | str | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    micro_batches: int | None = None,
    batch: Mapping[str, Any] | None = None,
    images: int | None = None,
    image_size: int | None = None,
    devices_per_node: int | None = None,
    device: str | None = None,
    cluster: Cluster | None = None,
    optimizer: str | None = None,
    reference: bool = False,
) -> Plan:
    """Ranks the layouts that `parallel_args` leaves open, from the model's config alone.

    The first three are the arguments of `create`; `model_args` may be just a name or folder. A step has
    `batch_size` rows of `seq_len` tokens, or of your own `batch`. Keywords that `auto` has too win over it.
    The ranks are `world_size` of `device`, or those of a probe's report in `cluster`. With neither it probes
    the cluster that it runs on, and all ranks must call it.
    """
    args = Arguments.parse(model_args, parallel_args, optimization_args)
    sizes = {"seq_len": seq_len, "batch_size": batch_size, "image_size": image_size}
    sizes |= {"micro_batch": micro_batch, "micro_batches": micro_batches}
    _check_counts(world_size=world_size, devices_per_node=devices_per_node, **sizes)
    keywords = sizes | {
        "images": images,
        "memory": memory,
        "optimizer": optimizer,
        "reference": reference or None,
    }
    step = step_with(args.parallel.auto, **keywords)
    if (step.seq_len is None) == (batch is None):
        raise PlanError(
            "give either seq_len, the tokens in a row, or `batch`, one of your own micro-batches."
        )
    if batch is not None and ((step.micro_batch or 1) != 1 or step.images or step.pairs):
        raise PlanError("`batch` already has its rows and images. Leave micro_batch, images and pairs out.")
    return plan_on(
        args, step, *choose_hardware(world_size, step.memory, devices_per_node, device, cluster), batch
    )


def plan_on(
    args: Arguments, step: AutoArguments, world: int, memory: int, hardware: Hardware, batch: object = None
) -> Plan:
    require_names("planner")
    with log.activity("Planning") as report, _undisturbed():
        skeleton = build_skeleton(_buildable_here(args.model, hardware), ModelSource(args.model))
        model = inner_model(adapt(skeleton, args.model))
        with bare(model):
            apply_features(model, tuple(switched_on(args.optimization)))

        def with_blocks(reduced: ReducedDepth) -> Plan:
            dry_run = DryRun(reduced.model, is_sampled=True)
            work = Workload.of(step, batch, dry_run)

            def study(args: Arguments) -> Study:
                with bare(reduced.model):
                    config = plan_for(reduced.model, args, hardware.device_type)
                return Study(model, reduced, dry_run, config, hardware, work, report)

            return _plan(study, args, world, memory)

        # An image's features are often those of a tower's last block but one.
        reduced = reduce_depth(model, _patterns(args), 2 if step.images else 1)
        try:
            return with_blocks(reduced)
        except Untraceable:
            if not reduced.prototypes:
                raise
            # Its blocks may talk to each other in ways that stand-ins do not.
            return with_blocks(ReducedDepth(model))


def _check_counts(**counts: object) -> None:
    problems = Problems(
        f"{name} must be a whole number of at least 1, not {count!r}."
        for name, count in counts.items()
        if count is not None and (type(count) is not int or count < 1)
    )
    problems.raise_if_any()


def choose_hardware(
    world_size: int | None,
    memory: object,
    devices_per_node: int | None,
    device: str | None,
    cluster: Cluster | None,
) -> tuple[int, int, Hardware]:
    """The world size, the bytes of a rank and the hardware. What is given wins over what a report says."""
    limit = None if memory is None else parse_bytes(memory)
    if cluster is not None and device is not None:
        raise PlanError("`cluster` and `device` both say what the devices are. Leave one of them out.")
    if device is not None and world_size is None:
        raise PlanError(f"device={device!r} needs a world size: the number of such devices.")
    if cluster is None and world_size is not None:
        hardware = named(device or device_type())
        if device is None and hardware.is_accelerator:
            hardware = installed(hardware.device_type)
    else:
        report = probe() if cluster is None else cluster
        report = report if isinstance(report, ClusterReport) else ClusterReport.read(report)
        hardware, world_size = reported(report), world_size or report.world_size
    if (limit := limit or hardware.memory) is None:
        raise PlanError(
            f"the memory of a {hardware.name} rank is not known. Give it, as in --memory 64GiB, or name a "
            "device, as in --device h100."
        )
    return (
        world_size,
        limit,
        replace(hardware, devices_per_node=devices_per_node or hardware.devices_per_node),
    )


def _buildable_here(args: ModelArguments, hardware: Hardware) -> ModelArguments:
    """FlashAttention need not be installed to be planned: torch's own fused attention holds the same."""
    if hardware.device_type == "cuda" and "flash" in (args.attn_implementation or ""):
        return args.model_copy(update={"attn_implementation": None})
    return args


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Traces neither depend on the caller's modes nor draw from its random numbers, and say nothing."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy host, several would spend their time waiting for one another
    try:
        with log.quiet(), torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)


def _patterns(args: Arguments) -> list[str]:
    return [
        pattern
        for section in (args.model, args.parallel)
        for field, patterns in section
        if field.endswith(("_modules", "wise"))
        for pattern in patterns or ()
    ]


def _plan(study_for: Callable[[Arguments], Study], args: Arguments, world: int, memory: int) -> Plan:
    study, given = study_for(args), set_fields(args.parallel)
    given.pop("auto", None)
    fixed = {field: value for field, value in given.items() if field in SEARCHED}
    if not study.work.step.batch_size:
        fixed = _as_it_would_run(fixed, study.work.step.micro_batches) | fixed
    found = (search := Search(study, world, fixed, memory)).run()
    layouts = tuple(_estimate(own, study, given) for own in found)
    first, work = layouts[0], search.candidates.work
    smallest = None if first.fits else smallest_cluster(study, world, fixed, memory)
    reason = (
        wording.why_first(layouts, memory) if first.fits else wording.why_none(first, memory, smallest, study)
    )

    def details(layout: Estimate) -> Details:
        with _undisturbed():
            return details_of(study.model, study.reduced, study.layout(layout.choice, world), args.parallel)

    return Plan(
        model=f"{args.model.model_name_or_path} ({type(study.model).__name__})",
        parameters=take_census(study.model).parameters,
        world_size=world,
        memory=memory,
        hardware=study.hardware,
        work=f"{work}, in {study.layout(first.choice, world).config.fsdp_plan.param_dtype}",
        layouts=layouts,
        reason=reason,
        smallest_cluster=smallest and smallest[0],
        notes=tuple(notes_on(study, study_for, args, first, world, search.candidates.refusals)),
        _arguments=args,
        _details=details,
    )


def _as_it_would_run(given: Mapping[str, Any], micro_batches: int | None) -> dict[str, Any]:
    """Who names a size asks about that size, and so its variants stay at their defaults."""
    variants = {
        "fsdp_size": ("cpu_offload", *["pp_size"] * (not micro_batches)),
        "tp_size": ("sequence_parallel",),
        "cp_size": ("cp_type",),
        "pp_size": ("pp_schedule",),
        "recompute": ("recompute_policy", "activation_offload"),
    }
    return {name: Choice._field_defaults[name] for field in given for name in variants.get(field, ())}


def _estimate(found: Found, study: Study, given: Mapping[str, Any]) -> Estimate:
    cost = found.cost
    return Estimate(
        micro_batch=found.choice.micro_batch,
        micro_batches=found.micro_batches,
        peak_bytes=found.peak,
        host_bytes=cost.on_host,
        fits=found.fits,
        memory=cost.memory,
        at_peak=cost.at_peak,
        sent_bytes=cost.sent,
        step_seconds=cost.seconds,
        waiting_seconds=cost.waiting,
        tokens_per_second=study.work.tokens(found.rows) / cost.seconds,
        is_traced=found.is_traced,
        stage_peaks=cost.stage_peaks,
        idle_share=cost.idle_share,
        choice=found.choice,
        given=given,
        step=study.work.step,
    )
