"""One rank's varlen attention as an operator, so that a compiled block stays one graph.

Its tiles differ from batch to batch. So it takes the spans as a tensor on the host, and makes them itself.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fsdp_factory.ops.attention.block import Scoring, backward_with_sinks, forward_with_sinks
from ..collectives import Group
from .blockwise import RingSchedule, RingStep, one_launch
from .documents import Spans, Tile, cover_levels


@torch.library.custom_op("fsdp_factory::varlen_attention", mutates_args=())
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    spans: Tensor,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The output and its LSE. `spans` is [2 x levels, tokens]."""
    tiles, scoring = _tiles(spans.numpy().tobytes(), len(query), query.device), Scoring(scale, softcap)
    with torch.autocast(query.device.type, enabled=False):
        if launch := one_launch(query, key, value, scoring, tiles):
            output, lse = forward_with_sinks(*launch, sinks)
        else:
            output, lse = _schedule(key, scoring, tiles).attend(query, torch.cat([key, value], -1), sinks)
    return output.contiguous(), lse.contiguous()


@torch.library.custom_op("fsdp_factory::varlen_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    spans: Tensor,
    scale: float,
    softcap: float | None,
) -> list[Tensor]:
    tiles, scoring = _tiles(spans.numpy().tobytes(), len(query), query.device), Scoring(scale, softcap)
    with torch.autocast(query.device.type, enabled=False):
        if launch := one_launch(query, key, value, scoring, tiles):
            grads = backward_with_sinks(*launch, sinks, output, lse, grad)
        else:
            of_query, of_key_value, of_sinks = _schedule(key, scoring, tiles).gradients(
                query, torch.cat([key, value], -1), sinks, output, lse, grad
            )
            grads = of_query, *of_key_value.tensor_split([key.shape[-1]], -1), of_sinks
    pairs = zip(grads, (query, key, value, sinks), strict=True)
    return [own.to(like.dtype).contiguous() for own, like in pairs if own is not None and like is not None]


@functools.lru_cache(maxsize=8)
def _tiles(spans: bytes, tokens: int, device: torch.device) -> list[Tile]:
    """Made once for all the layers that have the same mask."""
    bounds = torch.frombuffer(bytearray(spans), dtype=torch.long).view(-1, 2, tokens)
    return cover_levels([Spans(*own) for own in bounds], device)


def _schedule(key: Tensor, scoring: Scoring, tiles: list[Tile]) -> RingSchedule:
    return RingSchedule([RingStep(len(key), tiles)], Group(None), scoring, seed=0)


@varlen_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _width = query.shape
    return query.new_empty(tokens, heads, value.shape[-1]), query.new_empty(
        tokens, heads, dtype=torch.float32
    )


@_backward.register_fake
def _(grad: Tensor, output: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    return [own.new_empty(own.shape) for own in inputs[:4] if own is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.scoring = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
    grads = _backward(grad, *ctx.saved_tensors, *ctx.scoring)
    return *grads, *[None] * (7 - len(grads))


varlen_attention.register_autograd(_differentiate, setup_context=_save)
