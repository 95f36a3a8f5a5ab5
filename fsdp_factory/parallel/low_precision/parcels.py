"""Quantizing a shard to the bytes that it has in the whole quantized weight, wherever it is cut."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...quantization.arithmetic import Arithmetic
from ...quantization.scaling import Scaling
from ..collectives import Peers, padded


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
