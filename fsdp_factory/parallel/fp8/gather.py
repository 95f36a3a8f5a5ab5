"""The FP8 all-gather of bytes and scales. Each one quantizes the stored shards, so none can be stale."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdp_factory._base.compat.fsdp_gather import ShardHandle
from fsdp_factory._base.compat.torch_internals import is_in_backward
from fsdp_factory.models.structure import ancestors, enclosing
from fsdp_factory.ops.fp8.arithmetic import Arithmetic
from fsdp_factory.ops.fp8.matmul import GatheredWeight, weight_scalings
from fsdp_factory.ops.fp8.scaling import Quantized, Scaling

from ..collectives import Peers, padded
from ..layout import Layout
from ..mesh import Mesh


@dataclass
class Parcel:
    """One copy of one shard."""

    shard: Tensor
    scaling: Scaling
    dim: int
    peers: Peers
    scales: Tensor | None = None
    """Of the whole weight, if the ranks had to agree on them. Otherwise they travel with the bytes."""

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
        magnitudes = self.scaling.magnitudes(self._in_whole_tiles)
        if self.step:
            length = self.shard.shape[self.dim]
            total = math.ceil(length * self.peers.size / self.step)
            magnitudes = padded(magnitudes, self.dim, total, self._start // self.step)
        return self.scaling.peaks(magnitudes)

    def contents(self, arithmetic: Arithmetic) -> list[Tensor]:
        if self.scales is None:
            own = arithmetic.quantize(self.shard, self.scaling)
            return [own.data, own.scales]
        if self.step is None:
            return [self.scaling.quantize(self.shard, self.scales).data]
        (first, offset), tiles = divmod(self._start, self.step), self._in_whole_tiles
        own = self.scaling.quantize(
            tiles, self.scales.narrow(self.dim, first, tiles.shape[self.dim] // self.step)
        )
        return [own.data.narrow(self.dim, offset, self.shard.shape[self.dim])]

    @property
    def _start(self) -> int:
        return self.shard.shape[self.dim] * self.peers.rank

    @functools.cached_property
    def _in_whole_tiles(self) -> Tensor:
        if self.step is None:
            return self.shard
        offset = self._start % self.step
        tiles = math.ceil((offset + self.shard.shape[self.dim]) / self.step)
        return padded(self.shard, self.dim, tiles * self.step, offset)


def agree_on_scales(parcels: Sequence[Parcel], peers: Peers) -> None:
    """In one all-reduce, for those whose tiles straddle shards."""
    parcels = [parcel for parcel in parcels if not parcel.is_self_contained]
    if tables := [parcel.peaks() for parcel in parcels]:
        peaks = peers.max_(torch.cat([table.flatten() for table in tables]))
        scales = parcels[0].scaling.scales(peaks).split([table.numel() for table in tables])
        for parcel, table, own in zip(parcels, tables, scales, strict=True):
            parcel.scales = own.view(table.shape)


def gather_in_low_precision(
    model: nn.Module, layout: Layout, mesh: Mesh, arithmetic: Arithmetic | None
) -> None:
    if arithmetic is None:
        return
    input_dims = layout.low_precision.gathered
    names = {model.get_parameter(name): name for name in input_dims}
    for unit_name, unit in layout.units.items():
        convoy = _Convoy(arithmetic, mesh.shard_peers(unit.grid))
        for handle in ShardHandle.all_of(model.get_submodule(unit_name)):
            if name := names.get(handle.stored):
                scalings = weight_scalings(arithmetic.scheme.weights, input_dims[name])
                handle.send_with(_Courier(convoy, handle, scalings, model, name, layout, mesh))


class _Convoy:
    """The converted weights of one unit, which FSDP asks for one after the other."""

    def __init__(self, arithmetic: Arithmetic, peers: Peers) -> None:
        self.arithmetic, self.peers = arithmetic, peers
        self.couriers: list[_Courier] = []
        self._waiting: dict[_Courier, list[Parcel]] = {}

    def take(self, courier: "_Courier") -> list[Parcel]:
        if courier is self.couriers[0]:
            self._waiting = {each: each.parcels() for each in self.couriers}
            agree_on_scales([parcel for own in self._waiting.values() for parcel in own], self.peers)
        return self._waiting.pop(courier)


class _Courier:
    def __init__(
        self,
        convoy: _Convoy,
        handle: ShardHandle,
        scalings: tuple[Scaling, Scaling],
        model: nn.Module,
        name: str,
        layout: Layout,
        mesh: Mesh,
    ) -> None:
        placement, plan = layout.placements[name], layout.low_precision.plan
        shape = placement.slice_shape(placement.grid.coordinates(mesh.rank)[2])
        self._convoy, self._handle, self._scalings, self._dim = convoy, handle, scalings, placement.shard_dim
        self._sends_both = plan.fsdp_low_precision_all_gather_mode == "all"
        self._is_recomputed = bool(enclosing(name, layout.recomputed))
        self._enclosing = [model.get_submodule(outer) for outer in ancestors(name)]
        self._sent: dict[Scaling, Tensor | None] = {}
        weight = GatheredWeight(shape, layout.compute_dtype, mesh.device)
        self._copies = weight.copies = {}
        self.gathered = nn.Parameter(weight)
        convoy.couriers.append(self)

    def parcels(self) -> list[Parcel]:
        # By way of the compute dtype, as it would be if it were gathered first.
        shard = self._handle.padded().to(self.gathered.device, non_blocking=True).to(self.gathered.dtype)
        return [
            Parcel(shard, scaling, self._dim, self._convoy.peers) for scaling in dict.fromkeys(self._needed())
        ]

    def pack(self) -> list[Tensor]:
        parcels = self._convoy.take(self)
        self._sent = {parcel.scaling: parcel.scales for parcel in parcels}
        return [part for parcel in parcels for part in parcel.contents(self._convoy.arithmetic)]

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
