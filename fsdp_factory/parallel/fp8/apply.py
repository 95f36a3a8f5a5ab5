"""Converting modules to FP8, and their all-gather, which quantizes the stored shards so none is stale."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from fsdp_factory._base import log
from fsdp_factory._base.chain import chain
from fsdp_factory._base.compat.fsdp_gather import ShardHandle
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory.models.structure import FP8_MATMULS, ancestors, enclosing
from fsdp_factory.ops.fp8.matmul import (
    GatheredWeight,
    choose_arithmetic,
    kernels_need,
    matmul,
    weight_scalings,
)
from fsdp_factory.ops.fp8.recipes import Arithmetic
from fsdp_factory.ops.fp8.scaling import Quantized, Scaling
from fsdp_factory.ops.grouped import GroupSizes
from ..collectives import Group, padded
from ..expert.compute import GROUPED_FORWARDS
from ..layout import Layout
from ..mesh import Mesh


def apply_fp8(model: nn.Module, layout: Layout, mesh: Mesh) -> Arithmetic | None:
    fp8, device = layout.fp8, mesh.device
    if fp8.scheme is None:
        return None
    arithmetic, recipe = choose_arithmetic(fp8.scheme, device), fp8.plan.recipe_name

    def in_fp8(
        module: Any, input_dims: Mapping[str, int], leaf: str, inputs: Tensor, counts: Any = None
    ) -> Tensor:
        groups = GroupSizes(counts) if isinstance(counts, Tensor) else counts
        return matmul(arithmetic, inputs, getattr(module, leaf), input_dims[leaf], groups)

    for name, conversion in fp8.converted.items():
        module = model.get_submodule(name)
        multiply = functools.partial(in_fp8, module, conversion.input_dims)
        # For layers under TP or EP, which get another forward than the converter's.
        vars(module)[FP8_MATMULS] = {
            leaf: functools.partial(multiply, leaf) for leaf in conversion.input_dims
        }
        own = chain(module)
        conversion.converter.convert(module, multiply)
        if (forward := vars(module).get("forward")) and forward is not own.installed:  # a user's sets it
            own.replace("fp8", forward, supersedes=GROUPED_FORWARDS)
    if need := kernels_need(fp8.scheme, device):
        log.warning_once(
            f"{recipe} is emulated, which rounds alike but is slower than high precision. "
            f"Its kernels need {need}."
        )
    elif not fp8.is_traced:
        can_fuse = device.type == "cuda" and not fp8.scheme.is_mx
        log.warning_once(
            f"{recipe} quantizes in steps of their own, which can cost more than its matmuls save. "
            + ("compile=True fuses them." if can_fuse else "Time a step with and without it.")
        )
    return arithmetic


@dataclass
class QuantizedShard:
    """One copy of one shard."""

    shard: Tensor
    scaling: Scaling
    dim: int
    group: Group
    scales: Tensor | None = None
    """Of the full weight, if the ranks had to agree on them. Otherwise they travel with the bytes."""

    @property
    def step(self) -> int | None:
        """A tile's extent on the dimension that is cut."""
        return (1, *self.scaling.tile)[self.dim - self.shard.ndim]

    @property
    def is_self_contained(self) -> bool:
        # On other dimensions, FSDP can join only tensors of the shard's shape.
        return self.dim == 0 and self.step is not None and len(self.shard) % self.step == 0

    def peaks(self) -> Tensor:
        """For all of the weight's tiles, from this shard's part of each."""
        magnitudes = self.scaling.magnitudes(self._in_full_tiles)
        if self.step:
            length = self.shard.shape[self.dim]
            total = math.ceil(length * self.group.size / self.step)
            magnitudes = padded(magnitudes, self.dim, total, self._start // self.step)
        return self.scaling.peaks(magnitudes)

    def payload(self, arithmetic: Arithmetic) -> list[Tensor]:
        if self.scales is None:
            own = arithmetic.quantize(self.shard, self.scaling)
            return [own.data, own.scales]
        if self.step is None:
            return [self.scaling.quantize(self.shard, self.scales).data]
        (first, offset), tiles = divmod(self._start, self.step), self._in_full_tiles
        own = self.scaling.quantize(
            tiles, self.scales.narrow(self.dim, first, tiles.shape[self.dim] // self.step)
        )
        return [own.data.narrow(self.dim, offset, self.shard.shape[self.dim])]

    @property
    def _start(self) -> int:
        return self.shard.shape[self.dim] * self.group.rank

    @functools.cached_property
    def _in_full_tiles(self) -> Tensor:
        if self.step is None:
            return self.shard
        offset = self._start % self.step
        tiles = math.ceil((offset + self.shard.shape[self.dim]) / self.step)
        return padded(self.shard, self.dim, tiles * self.step, offset)


def agree_on_scales(shards: Sequence[QuantizedShard], group: Group) -> None:
    """In one all-reduce, for those whose tiles straddle shards."""
    shards = [quantized for quantized in shards if not quantized.is_self_contained]
    if tables := [quantized.peaks() for quantized in shards]:
        peaks = group.all_reduce_(torch.cat([table.flatten() for table in tables]), ReduceOp.MAX)
        scales = shards[0].scaling.scales(peaks).split([table.numel() for table in tables])
        for quantized, table, own in zip(shards, tables, scales, strict=True):
            quantized.scales = own.view(table.shape)


def apply_fp8_all_gather(model: nn.Module, layout: Layout, mesh: Mesh) -> None:
    if layout.fp8.scheme is None:
        return
    arithmetic = choose_arithmetic(layout.fp8.scheme, mesh.device)
    names = {model.get_parameter(name): name for name in layout.fp8.gathered}
    for unit_name, unit in layout.units.items():
        bucket = _Bucket(arithmetic, mesh.shard_group(unit.grid))
        for handle in ShardHandle.all_of(model.get_submodule(unit_name)):
            if name := names.get(handle.stored):
                handle.send_with(_FP8Extension(bucket, handle, model, name, layout, mesh))


class _Bucket:
    """The converted weights of one unit, which FSDP asks for one after the other."""

    def __init__(self, arithmetic: Arithmetic, group: Group) -> None:
        self.arithmetic, self.group = arithmetic, group
        self.extensions: list[_FP8Extension] = []
        self._waiting: dict[_FP8Extension, list[QuantizedShard]] = {}

    def take(self, extension: "_FP8Extension") -> list[QuantizedShard]:
        if extension is self.extensions[0]:
            self._waiting = {each: each.shards() for each in self.extensions}
            agree_on_scales([quantized for own in self._waiting.values() for quantized in own], self.group)
        return self._waiting.pop(extension)


class _FP8Extension:
    def __init__(
        self, bucket: _Bucket, handle: ShardHandle, model: nn.Module, name: str, layout: Layout, mesh: Mesh
    ) -> None:
        scalings = weight_scalings(bucket.arithmetic.scheme.weights, layout.fp8.gathered[name])
        placement, plan = layout.placements[name], layout.fp8.plan
        shape = placement.unsharded_shape(placement.grid.coordinates(mesh.rank)[2])
        self._bucket, self._handle, self._scalings, self._dim = bucket, handle, scalings, placement.shard_dim
        self._sends_both = plan.fsdp_low_precision_all_gather_mode == "all"
        self._is_recomputed = bool(enclosing(name, layout.recomputed))
        self._enclosing = [model.get_submodule(outer) for outer in ancestors(name)]
        self._sent: dict[Scaling, Tensor | None] = {}
        weight = GatheredWeight(shape, layout.compute_dtype, mesh.device)
        self._copies = weight.copies = {}
        self.gathered = nn.Parameter(weight)
        bucket.extensions.append(self)

    def shards(self) -> list[QuantizedShard]:
        # By way of the compute dtype, as it would be if it were gathered first.
        shard = self._handle.padded().to(self.gathered.device, non_blocking=True).to(self.gathered.dtype)
        return [
            QuantizedShard(shard, scaling, self._dim, self._bucket.group)
            for scaling in dict.fromkeys(self._needed())
        ]

    def pack(self) -> list[Tensor]:
        shards = self._bucket.take(self)
        self._sent = {quantized.scaling: quantized.scales for quantized in shards}
        return [part for quantized in shards for part in quantized.payload(self._bucket.arithmetic)]

    def unpack(self, arrived: Sequence[Tensor]) -> None:
        parts, shape = iter(arrived), self.gathered.shape
        for scaling, scales in self._sent.items():
            data = next(parts)
            if scales is None:
                scales = next(parts)
            elif scales.device.type != "cpu":  # they were made on the stream that packs
                scales.record_stream(torch.accelerator.current_stream())
            counts = [size // (step or size) for size, step in zip(shape[-2:], scaling.tile, strict=True)]
            self._copies[scaling] = Quantized(
                _unpadded(data, shape), _unpadded(scales, [*shape[:-2], *counts]), scaling
            )
        self._sent = {}

    def release(self) -> None:
        self._copies.clear()

    def _needed(self) -> Sequence[Scaling]:
        """By nothing that could differ among ranks, such as which layers ran."""
        if self._sends_both or self._handle.stays_gathered():
            return self._scalings
        if not is_in_backward():
            return self._scalings[:1]
        is_checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in self._enclosing)
        return self._scalings if self._is_recomputed or is_checkpointed else self._scalings[1:]


def _unpadded(joined: Tensor, shape: Sequence[int]) -> Tensor:
    """Only the first dimension is ever padded."""
    return joined.view(-1)[: math.prod(shape)].view(*shape)
