"""From the mask that a model made to tiles, which skip what it hides, or to a mask that an NPU can take."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import PreTrainedModel

from fsdp_factory._base.compat.torch_internals import writes_to
from fsdp_factory.ops.attention.block import Band
from fsdp_factory.parallel.context.attention import PAIRS_AT_ONCE, extents
from fsdp_factory.parallel.context.documents import Spans, Tile, cover_with_bands
from fsdp_factory.parallel.fsdp.apply import cast_mask
from .rebinding import Call, intercept_attention

T = TypeVar("T")
_HIDDEN = torch.finfo(torch.float16).min
"""An additive mask hides a key with this or less."""


@dataclass(frozen=True)
class Schedule:
    """For all rows' queries and keys, joined end to end."""

    tiles: Sequence[Tile]
    keys: Tensor | None = None
    """Those that the tiles count, if there are some that nobody sees."""
    blind: Tensor | None = None
    """The positions at which some row's query sees nothing."""


@dataclass(frozen=True)
class BooleanMask:
    is_seen: Tensor
    """A query that sees nothing sees everything here, since kernels do not define its result."""
    blind: Tensor | None
    """The positions of those queries."""


class MaskReader:
    """Reading a mask makes the host wait, so it is done once for all the layers that share it."""

    def __init__(self) -> None:
        self._known = WeakTensorKeyDictionary()

    @classmethod
    def of(cls, model: nn.Module) -> "MaskReader":
        reader = cls()
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.register_forward_pre_hook(reader.forget)
        return reader

    def forget(self, *_: object) -> None:
        """Before each call of the model, since changes to an inference tensor leave no trace."""
        self._known.clear()

    def read(self, mask: Tensor, rows: int, queries: int, keys: int) -> Schedule | None:
        """None if the mask adds a bias, differs by head, or has gaps between the keys of one query."""
        if mask.shape not in ((rows, 1, queries, keys), (1, 1, queries, keys)) or mask.requires_grad:
            return None
        return self._recall(mask, rows, lambda: _read(mask[:, 0], rows))

    def as_boolean(self, mask: Tensor) -> BooleanMask | None:
        """Of an additive mask. None if it adds a bias."""
        return None if mask.requires_grad else self._recall(mask, bool, lambda: _as_boolean(mask))

    def _recall(self, mask: Tensor, question: Hashable, read: Callable[[], T]) -> T:
        known, state = self._known.setdefault(mask, {}), (question, mask.is_inference() or writes_to(mask))
        if state not in known:
            known[state] = read()
        return known[state]


@functools.lru_cache(maxsize=16)
def unmasked(rows: int, queries: int, keys: int, is_causal: bool, device: torch.device) -> Schedule:
    """If it is causal, the rows are square."""
    tiles = [
        Tile(slice(row * queries, (row + 1) * queries), slice(row * keys, (row + 1) * keys), is_causal)
        for row in range(rows)
    ]
    if rows == 1 or queries != keys:
        return Schedule(tiles)
    everything, band = slice(0, rows * keys), Band([tile.keys.stop for tile in tiles], None, device)
    return Schedule([Tile(everything, everything, is_causal, band=band, parts=lambda: tiles)])


def _as_boolean(mask: Tensor) -> BooleanMask | None:
    is_seen = mask == 0
    if not (is_seen | (mask <= _HIDDEN)).all():
        return None
    is_blind = ~is_seen.any(3, keepdim=True)
    blind = is_blind.flatten(0, 1).any(0).flatten().nonzero().squeeze(1)
    return BooleanMask(is_seen | is_blind, blind if len(blind) else None)


def _read(mask: Tensor, rows: int) -> Schedule | None:
    _, queries, keys = mask.shape
    strips, is_real, is_plain = [], mask.new_zeros(len(mask), keys, dtype=torch.bool), True
    for strip in mask.split(max(PAIRS_AT_ONCE // (len(mask) * keys), 1), 1):
        is_seen = strip
        if strip.dtype != torch.bool:
            is_seen = strip == 0
            is_plain = (is_seen | (strip <= _HIDDEN)).all() & is_plain
        is_real |= is_seen.any(1)
        strips.append(extents(is_seen))
    first, end, count = torch.cat(strips, -1).cpu().expand(3, rows, queries)
    is_real = is_real.cpu().expand(rows, keys).flatten()
    reals_before = torch.nn.functional.pad(is_real.cumsum(0), (1, 0))
    start, stop = (
        reals_before[bound + torch.arange(rows)[:, None] * keys].flatten() for bound in (first, end)
    )
    sees_any = count.flatten() > 0
    has_gaps = (stop - start != count.flatten())[sees_any].any()
    if not is_plain or has_gaps or any((bound[sees_any].diff() < 0).any() for bound in (start, stop)):
        return None
    # A query that sees nothing gets an empty span, between its neighbours'.
    stop = stop.where(sees_any, 0).cummax(0).values
    tiles = list(cover_with_bands(Spans(start.where(sees_any, stop), stop), mask.device))
    is_blind = ~sees_any.view(rows, queries).all(0)
    return Schedule(
        tiles,
        None if is_real.all() else is_real.nonzero().squeeze(1).to(mask.device),
        is_blind.nonzero().squeeze(1).to(mask.device) if is_blind.any() else None,
    )


def keep_additive_masks(model: nn.Module) -> None:
    """On an NPU, transformers' SDPA hides every key whose mask is not zero, which ruins a bias.

    But only a boolean mask gets the fused kernel. So one that only hides keys goes so, and others as a bias.
    """
    interceptor = functools.partial(_intercept, MaskReader.of(model))
    for module in model.modules():
        intercept_attention(module, interceptor)


def _intercept(reader: MaskReader, call: Call) -> Any:
    if call.implementation != "sdpa" or call.mask is None or not call.mask.is_floating_point():
        return call.run()
    has_a_row_for_each_query = call.mask.ndim == 4 and call.mask.shape[2] == call.query.shape[2]
    if not has_a_row_for_each_query or call.options.get("position_bias") is not None:
        return _with_bias(call)
    if (boolean := reader.as_boolean(call.mask)) is None:
        return _with_bias(call)
    output, weights = replace(call, mask=boolean.is_seen).run()
    return output if boolean.blind is None else call.redo(output, boolean.blind, _with_bias), weights


def _with_bias(call: Call) -> Any:
    bias = call.options.get("position_bias")
    bias = cast_mask(call.mask if bias is None else call.mask + bias, call.query.dtype)  # torch_npu insists
    return replace(call, mask=None).run(position_bias=bias, is_causal=False)
