"""Fused attention for full rows. Packed and split ones come through `parallel.context`."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fsdp_factory._base import log
from fsdp_factory._base.compat.hf_models import does_without_attention_weights
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.kept import first_call_only
from fsdp_factory.models.structure import enclosing
from fsdp_factory.ops.attention import attend, plain
from fsdp_factory.ops.attention.block import Block, Scoring
from fsdp_factory.parallel.collectives import Group
from fsdp_factory.parallel.context.attention import SpanMask, as_varlen, further_operand, scale_of
from fsdp_factory.parallel.context.blockwise import Operands, RingStep, attend_blockwise, one_launch
from .masks import MaskReader, Schedule, unmasked
from .rebinding import Call, intercept_attention
from .trials import alike, noise

FEWEST_SCORES = {"cpu": 2**19, "cuda": 2**27}
"""In the average tile. Below that, launches cost more than SDPA spends on hidden scores."""
_TRIAL_TOKENS = 6


def fuse_attention(model: nn.Module) -> list[str]:
    require_names("attention")
    owners = {name: module for name, module in model.named_modules() if isinstance(module, PreTrainedModel)}
    reader = MaskReader.of(model)
    return [
        name
        for name, module in model.named_modules()
        if does_without_attention_weights(owners[enclosing(name, owners)])
        and intercept_attention(module, functools.partial(_intercept, reader, {}))
    ]


def _intercept(reader: MaskReader, trials: dict[object, bool], call: Call) -> Any:
    if isinstance(call.mask, SpanMask):
        return call.run(on_ascend=True)
    device, is_decoding = call.query.device.type, call.query.shape[-2] == 1
    is_fused = call.implementation == "sdpa" and device != "npu"
    if is_decoding or call.implementation not in ("sdpa", "eager") or (is_fused and call.mask is None):
        return call.run()  # there is nothing to gain
    obstacle = _obstacle(call, trials)
    if obstacle or not (schedule := schedule_of(call, reader)):
        obstacle = obstacle or "a bias or gaps in its mask"
        log.warning_once(
            f"Attention with {obstacle} is left as it is by use_flash_attn. That only costs speed."
        )
        return call.run()
    scores = call.query.shape[:-1].numel() * call.key.shape[2]
    if is_fused and scores < FEWEST_SCORES.get(device, math.inf) * len(schedule.tiles):
        return call.run()
    return _attend(call, schedule), None


def _obstacle(call: Call, trials: dict[object, bool]) -> str | None:
    config = getattr(call.module, "config", None)
    if call.options.get("dropout"):
        return "dropout"
    if call.options.get("output_attentions") or getattr(config, "output_attentions", False):
        return "output_attentions"
    if call.further_args or further_operand(call.options):
        return "a bias"
    if call.query.ndim != 4 or len(call.query) != len(call.key) or not call.key.numel():
        return "unusual shapes"
    if (kind := (call.implementation, _scoring(call), call.options.get("s_aux") is None)) not in trials:
        trials[kind] = is_softmax_attention(call)
    return None if trials[kind] else "a formula of its own"


@torch.no_grad()
@first_call_only()
def is_softmax_attention(call: Call) -> bool:
    """A model's eager function may do more than its arguments say, or less."""
    device = call.query.device
    # Values that no matrix unit rounds, and scores large enough to meet a cap.
    query, key, value = (
        noise(1, like.shape[1], _TRIAL_TOKENS, like.shape[3], seed=seed).bfloat16().float().to(device) * size
        for seed, (like, size) in enumerate([(call.query, 8), (call.key, 1), (call.value, 1)])
    )
    mask = torch.full((1, 1, _TRIAL_TOKENS, _TRIAL_TOKENS), -torch.inf, device=device).triu(1)
    with torch.autocast(device.type, enabled=False):
        try:
            actual, _ = replace(call, query=query, key=key, value=value, mask=mask).run()
            query, key, value = as_varlen(query, key, value)
            expected = attend(
                plain, Block(query, key, value, _scoring(call), True), call.options.get("s_aux")
            )
        except (RuntimeError, ValueError):
            return False
    return alike(actual, expected[None], 5e-3)


def schedule_of(call: Call, reader: MaskReader) -> Schedule | None:
    rows, queries, keys = len(call.query), call.query.shape[2], call.key.shape[2]
    if call.mask is not None:
        return reader.read(call.mask, rows, queries, keys) if isinstance(call.mask, Tensor) else None
    # Without a mask, eager attention sees everything, and SDPA goes by a flag.
    if (flag := call.options.get("is_causal")) is None:
        flag = getattr(call.module, "is_causal", True)
    is_causal = call.implementation == "sdpa" and bool(flag)
    return (
        None if is_causal and queries != keys else unmasked(rows, queries, keys, is_causal, call.key.device)
    )


def _scoring(call: Call) -> Scoring:
    return Scoring(
        scale_of(call.query, call.options.get("scaling")), call.options.get("softcap"), on_ascend=True
    )


def _attend(call: Call, schedule: Schedule) -> Tensor:
    scoring, sinks = _scoring(call), call.options.get("s_aux")
    query, key, value = as_varlen(call.query, call.key, call.value)
    if schedule.keys is not None:
        key, value = (tensor.index_select(0, schedule.keys) for tensor in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        if launch := one_launch(query, key, value, scoring, schedule.tiles):
            output = attend(*launch, sinks)
        else:
            operands = Operands(query, torch.cat([key, value], -1), sinks, scoring)
            output = attend_blockwise(operands, [RingStep(len(key), schedule.tiles)], Group(None))
    output = output.unflatten(0, (len(call.query), -1)).contiguous()
    if schedule.blind is None or sinks is not None or not call.mask.is_floating_point():
        return output
    # Under an additive mask, a query that sees nothing attends everywhere. The last of a left padding is one,
    # and its logits may have a label.
    return call.redo(output, schedule.blind, Call.run)
