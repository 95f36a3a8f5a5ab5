"""Checking what a plan is asked for, and filling in the rest."""

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_internals import map_tensors
from fsdp_factory._base.errors import PlanError, Problems
from fsdp_factory.config.arguments import Arguments, ModelArguments
from fsdp_factory.runtime.device import device_type

from ..doctor.probing import probe
from ..doctor.report import ClusterReport
from .hardware import Hardware, installed, named, reported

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
