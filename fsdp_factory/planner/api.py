"""From arguments to a ranked plan."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.compat.torch_internals import map_tensors
from fsdp_factory._base.errors import PlanError, Problems
from fsdp_factory.cluster.probing import probe
from fsdp_factory.cluster.report import ClusterReport
from fsdp_factory.config.arguments import Arguments, ModelArguments
from fsdp_factory.engine.defaults import plan_for
from fsdp_factory.features.models import apply_features, switched_on
from fsdp_factory.models.adapters.inject import adapt
from fsdp_factory.models.adapters.wrappers import bare, inner_model
from fsdp_factory.models.census import take_census
from fsdp_factory.models.hf_files.hub import ModelSource
from fsdp_factory.models.loader import build_skeleton
from fsdp_factory.models.reduced_depth import ReducedDepth, reduce_depth
from fsdp_factory.runtime.device import device_type
from fsdp_factory.training.optim.build import known_optimizer
from . import wording
from .estimates import Details, Estimate, details_of
from .hardware import Hardware, installed, named, reported
from .result import Plan
from .search import Found, search, smallest_cluster
from .study import Choice, Study, Untraceable
from .wording import notes_on

Cluster = ClusterReport | str | os.PathLike[str]

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([KMGT])(i?))?B", re.IGNORECASE)
_LEAST_MEMORY = 1024
"""A smaller number without a unit was meant as gigabytes."""
_ONE_LABEL_A_ROW = ("ForSequenceClassification",)
_OWN_BATCH = "Give fsdp_factory.plan one of your own micro-batches as `batch`."


def parse_arguments(model: object, parallel: object, optimization: object) -> Arguments:
    """Only the fields that the user set count as set."""
    sections = (
        {name: getattr(given, name) for name in given.model_fields_set}
        if isinstance(given, BaseModel)
        else given
        for given in (model, parallel, optimization)
    )
    return Arguments.parse(*sections)  # type: ignore[arg-type]


def check_counts(**counts: object) -> None:
    problems = Problems(
        f"{name} must be a whole number of at least 1, not {count!r}."
        for name, count in counts.items()
        if count is not None and (type(count) is not int or count < 1)
    )
    problems.raise_if_any()


def parse_memory(memory: object) -> int:
    text = str(memory).strip()
    if text.isdecimal() and int(text) >= _LEAST_MEMORY:
        return int(text)
    if isinstance(memory, float) and _LEAST_MEMORY <= memory < float("inf"):
        return int(memory)
    if match := _SIZE.fullmatch(text):
        number, prefix, binary = match.groups()
        power = " KMGT".index((prefix or " ").upper())
        if size := int(Decimal(number) * (1024 if binary else 1000) ** power):
            return size
    raise PlanError(f"memory={memory!r} is not a size. Give it with a unit, as in '64GiB' or '80GB'.")


def choose_hardware(
    world_size: int | None,
    memory: object,
    devices_per_node: int | None,
    device: str | None,
    cluster: Cluster | None,
) -> tuple[int, int, Hardware]:
    """The world size, the bytes of a rank and the hardware. What is given wins over what a report says."""
    limit = None if memory is None else parse_memory(memory)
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


def buildable_here(args: ModelArguments, hardware: Hardware) -> ModelArguments:
    """FlashAttention need not be installed to be planned: torch's own fused attention holds the same."""
    if hardware.device_type == "cuda" and "flash" in (args.attn_implementation or ""):
        return args.model_copy(update={"attn_implementation": None})
    return args


def own_batch(batch: object) -> dict[str, Any]:
    if not (isinstance(batch, Mapping) and any(isinstance(v, Tensor) and v.ndim for v in batch.values())):
        raise PlanError("`batch` must be one micro-batch: a dict of tensors, as forward_backward takes them.")
    return map_tensors(lambda tensor: tensor.detach().cpu(), dict(batch))


def text_batch(model: PreTrainedModel, rows: int, length: int) -> dict[str, Tensor]:
    """Without padding, and with a target for every token."""
    if "input_ids" not in inspect.signature(model.forward).parameters:
        raise PlanError(f"{type(model).__name__} takes no input_ids, so seq_len says nothing. {_OWN_BATCH}")
    config = model.config.get_text_config()
    special = {
        value
        for c in (model.config, config)
        for name, value in vars(c).items()
        if "token_i" in name and isinstance(value, int)
    }
    token = next(token for token in range(len(special) + 1) if token not in special)
    tokens = torch.full((rows, length), token)
    if type(model).__name__.endswith(_ONE_LABEL_A_ROW):
        dtype = torch.float32 if model.config.num_labels == 1 else torch.long
        return {"input_ids": tokens, "labels": torch.zeros(rows, dtype=dtype)}
    return {"input_ids": tokens, "labels": tokens if model.can_generate() else torch.zeros_like(tokens)}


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
    cluster: Cluster | None = None,
    optimizer: str | None = None,
    reference: bool = False,
) -> Plan:
    """Ranks the layouts that `parallel_args` leaves open, from the model's config alone.

    The first three are the arguments of `create`; `model_args` may be just a name or folder. A step has
    `micro_batches` of `micro_batch` rows of `seq_len` tokens on each data rank, or as many of `batch`.
    The ranks are `world_size` of `device`, or those of a probe's report in `cluster`. With neither it probes
    the cluster that it runs on, and all ranks must call it. `optimizer` is a name of `engine.optimizer`,
    or None for torch's default AdamW. `reference` counts a frozen copy in `param_dtype` too.
    """
    require_names("planner")
    args = parse_arguments(model_args, parallel_args, optimization_args)
    check_counts(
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
    optimizer = None if optimizer is None else known_optimizer(optimizer)
    world, limit, hardware = choose_hardware(world_size, memory, devices_per_node, device, cluster)
    with _undisturbed():
        skeleton = build_skeleton(buildable_here(args.model, hardware), ModelSource(args.model))
        model = inner_model(adapt(skeleton, args.model))
        with bare(model):
            apply_features(model, tuple(switched_on(args.optimization)))
        batch = text_batch(model, micro_batch, seq_len) if seq_len else own_batch(batch)

        def plan_on(reduced: ReducedDepth) -> Plan:
            with bare(reduced.model):
                config = plan_for(reduced.model, args, hardware.device_type)
            study = Study(model, reduced, config, hardware, batch, micro_batches, optimizer, reference)
            return _plan(model, study, args, world, limit)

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


def _plan(model: PreTrainedModel, study: Study, args: Arguments, world: int, memory: int) -> Plan:
    given = args.parallel.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    fixed = {field: value for field, value in given.items() if field in Choice._fields}
    found, refusals = search(study, world, fixed, memory)
    layouts = tuple(_estimate(own, study, memory, given) for own in found)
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
        notes=tuple(notes_on(model, args, first, study.hardware, refusals)),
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
        stage_peaks=cost.stage_peaks,
        idle_share=cost.idle_share,
        choice=found.choice,
        given=given,
    )
