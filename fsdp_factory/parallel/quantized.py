"""`quantize_frozen`: which weights are stored as bytes, and how those are placed, filled and gathered.

The stored parameter is the bytes. FSDP gathers them, and the unit computes with their values, which are freed
as its other weights are. So the model's code, and every other pass, sees an ordinary weight.
"""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fsdp_factory._base.boxes import Box, shape_of, with_span
from fsdp_factory._base.compat.fsdp_gather import ShardHandle
from fsdp_factory._base.compat.names import require_names
from fsdp_factory._base.errors import PlanError
from fsdp_factory.models.adapters.wrappers import adapted_names, bare, copied_from
from fsdp_factory.models.hf_files.keymap import Destination
from fsdp_factory.models.structure import contains, find_blocks, linear_weights, parameter_aliases
from fsdp_factory.ops.quantized import BLOCK, BlockFormat
from .placement import Placement, Split

_SLICE = 2**20
"""Values that are quantized at a time on the host. Each takes some 16 bytes meanwhile."""
_ON_A_DEVICE = 2**24


@dataclass(frozen=True)
class QuantizedWeight:
    format: BlockFormat
    placement: Placement
    """Of its values."""

    @functools.cached_property
    def stored(self) -> Placement:
        """Of its bytes. A block that TP cuts is held by both ranks."""
        own, last = self.placement, len(self.placement.shape) - 1
        shape, split, size = (
            (*own.shape[:-1], self.format.width(own.shape[-1])),
            own.split,
            self.format.block_bytes,
        )
        if split and split.dim == last:
            runs = [
                [range(block * size, (block + 1) * size) for block in _blocks(runs)] for runs in split.runs
            ]
            split = Split.of(last, [_joined(own) for own in runs])
        return replace(own, shape=shape, split=split, shard_dim=0 if own.shard_dim == last else own.shard_dim)

    def values(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Of the full tensor."""
        return self.dequantize_into(packed.new_empty(self.placement.shape, dtype=dtype), packed, None)

    def dequantize_into(self, values: Tensor, packed: Tensor, mp_rank: int | None) -> Tensor:
        """Of a TP or EP rank's unsharded tensor, or with None of the full one."""
        split, runs = self.placement.split, [range(self.placement.shape[-1])]
        if mp_rank is not None and split and split.dim == values.ndim - 1:
            runs = list(split.runs[mp_rank])
        place = {block: turn * BLOCK for turn, block in enumerate(_blocks(runs))}
        starts = [place[run.start // BLOCK] + run.start % BLOCK for run in runs if run]
        rows = max((_SLICE if values.is_cpu else _ON_A_DEVICE) // max(values.shape[-1], 1), 1)
        for target, source in zip(
            values.flatten(0, -2).split(rows), packed.flatten(0, -2).split(rows), strict=True
        ):
            found = self.format.dequantize(source)
            for start, own in zip(starts, target.split([len(run) for run in runs if run], 1), strict=True):
                own.copy_(found[:, start : start + own.shape[1]])
        return values


def _blocks(runs: Sequence[range]) -> list[int]:
    return sorted(
        {block for run in runs if run for block in range(run.start // BLOCK, -(-run.stop // BLOCK))}
    )


def _joined(runs: Sequence[range]) -> list[range]:
    starts, stops = {run.start for run in runs}, {run.stop for run in runs}
    return list(map(range, sorted(starts - stops), sorted(stops - starts)))


def resolve_quantized(
    name: str | None, model: nn.Module, placements: Mapping[str, Placement], whole: Collection[str]
) -> dict[str, QuantizedWeight]:
    """The frozen matrices of the blocks' linear layers and experts, but for routers."""
    if name is None:
        return {}
    require_names("gather")
    renamed, copied = adapted_names(model), set(copied_from(model).values())
    with bare(model):
        blocks, aliases = find_blocks(model), parameter_aliases(model)
        chosen = [
            renamed[own]
            for own, _ in linear_weights(model)
            if len(aliases.get(own, ())) == 1 and own not in copied and any(contains(b, own) for b in blocks)
            if not model.get_parameter(own).requires_grad
        ]
    if not (chosen := [own for own in chosen if own not in whole]):
        raise PlanError(
            f"quantize_frozen={name!r}, but no linear layer of a block is frozen. Give peft_config or "
            "freeze_modules too."
        )
    return {own: QuantizedWeight(BlockFormat(name), placements[own]) for own in chosen}


@dataclass(frozen=True)
class Quantizing:
    """A `Destination` of values. Each slice that it lends is quantized when the next is asked for."""

    weight: QuantizedWeight
    stored: Destination

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for _, packed in self.stored)

    def __iter__(self) -> Iterator[tuple[Box, Tensor]]:
        size, columns = self.weight.format.block_bytes, self.weight.placement.shape[-1]
        for box, packed in self.stored:
            start, stop = (end // size * BLOCK for end in (box[-1].start, box[-1].stop))
            box = with_span(box, len(box) - 1, start, min(stop, columns))
            rows = max(_SLICE // math.prod(shape_of(box)[1:]), 1)
            for first, target in zip(range(box[0].start, box[0].stop, rows), packed.split(rows), strict=True):
                own = with_span(box, 0, first, first + len(target))
                yield own, (values := target.new_empty(shape_of(own), dtype=torch.float32))
                target.copy_(self.weight.format.quantize(values))


class Dequantizing:
    """An `AllGatherExtension`."""

    def __init__(
        self,
        handle: ShardHandle,
        weight: QuantizedWeight,
        mp_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._handle, self._weight, self._mp_rank = handle, weight, mp_rank
        self._shape = weight.stored.unsharded_shape(mp_rank)
        values = torch.empty(weight.placement.unsharded_shape(mp_rank), dtype=dtype, device=device)
        self.gathered = nn.Parameter(values, requires_grad=False)
        self.release()

    def pack(self) -> Sequence[Tensor]:
        return [self._handle.padded().to(self.gathered.device, non_blocking=True)]

    def unpack(self, arrived: Sequence[Tensor]) -> None:
        """Into the same storage, which autograd may have kept for backward, and past its check for writes."""
        self.gathered.untyped_storage().resize_(self.gathered.nbytes)
        packed = arrived[0][: math.prod(self._shape)].view(self._shape)
        self._weight.dequantize_into(self.gathered.data, packed, self._mp_rank)
        arrived[0].untyped_storage().resize_(0)

    def release(self) -> None:
        self.gathered.untyped_storage().resize_(0)
