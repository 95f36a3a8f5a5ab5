"""The bytes that rank 0 stores for a layout's parameters, and the buffers that FSDP needs for them.

No rank has more: uneven cuts leave the short pieces to the last ranks.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsdp_factory._base.boxes import shape_of
from fsdp_factory.config.sizes import Grid
from fsdp_factory.models.reduced_depth import ReducedDepth
from fsdp_factory.models.structure import enclosing
from fsdp_factory.parallel.fsdp.apply import sent_dtype, stored_dtype
from fsdp_factory.parallel.layout import Layout
from fsdp_factory.parallel.placement import Placement
from fsdp_factory.runtime.device import DTYPES

from .hardware import Hardware

REPLICATED = "<replicated>"
"""The parameters outside FSDP, as if they were a unit."""


class Buffer(IntEnum):
    """What FSDP allocates for a unit."""

    UNSHARDED = 0
    RECEIVED = auto()
    """What the all-gather fills. The parameters are copied out of it."""
    CAST = auto()
    REARRANGED = auto()
    """A second copy of parameters that are not sharded on their first dimension."""
    REDUCE_INPUT = auto()
    REDUCE_SCRATCH = auto()
    REDUCE_OUTPUT = auto()
    """What an all-reduce over replicas keeps until backward ends, beside the gradient."""
    GRADIENT = auto()


@dataclass(frozen=True)
class Storage:
    """Of some of a layout's units."""

    buffers: dict[str, np.ndarray]
    """By unit of the outline, and `Buffer`."""
    grids: dict[str, Grid]
    weights: int
    gradients: int
    optimizer_scratch: int


def storage_of(
    units: Iterable[str], reduced: ReducedDepth, layout: Layout, hardware: Hardware, accumulates: bool
) -> Storage:
    copies = Counter(reduced.prototypes.values())
    buffers, grids, weights, gradients, updated = {}, {}, 0, 0, [0]
    for unit in units:
        is_sharded = unit != REPLICATED
        grids[unit] = layout.units[unit].grid if is_sharded else Grid(layout.sizes.world, 1)
        buffers[unit] = np.zeros(len(Buffer))
        # A unit around the blocks, such as the root, holds the parameters of those left out too.
        is_repeated = unit in copies or enclosing(unit, copies)
        for name in layout.units[unit].parameters if is_sharded else layout.replicated:
            parameter, placement = reduced.model.get_parameter(name), layout.placements[name]
            count = 1 + copies[enclosing(name, copies)]
            elements = math.prod(shape_of(placement.shard_box(0, 0)))
            dtype = stored_dtype(parameter, layout.compute_dtype) if is_sharded else parameter.dtype
            own = (
                _buffers(parameter, placement, layout, elements, dtype, accumulates, hardware)
                if is_sharded
                else _replicated_buffers(parameter, layout, accumulates)
            )
            for buffer, size in own:
                buffers[unit][buffer] += size * (1 if is_repeated else count)
            if is_sharded and _is_offloaded(layout, hardware):
                continue
            weights += count * elements * dtype.itemsize
            if parameter.requires_grad:
                gradients += count * elements * dtype.itemsize
                updated.append(elements * dtype.itemsize)
    # AdamW takes the root of all second moments at once on an accelerator. On the CPU it goes parameter by
    # parameter, with two temporaries, and the last one's denominator still alive.
    scratch = max((last + 2 * size for last, size in pairwise(updated)), default=0)
    return Storage(buffers, grids, weights, gradients, gradients if hardware.is_accelerator else scratch)


def _is_offloaded(layout: Layout, hardware: Hardware) -> bool:
    return layout.config.fsdp_plan.cpu_offload and hardware.is_accelerator


def _buffers(
    parameter: Tensor,
    placement: Placement,
    layout: Layout,
    elements: int,
    stored: torch.dtype,
    accumulates: bool,
    hardware: Hardware,
) -> Iterator[tuple[Buffer, int]]:
    """A parameter's part in its unit's buffers. Its shard has `elements`."""
    shards, replicas = placement.grid.shards, placement.grid.replicas
    is_offloaded = _is_offloaded(layout, hardware)
    computed = layout.compute_dtype if parameter.is_floating_point() else stored
    full = elements * shards * computed.itemsize
    yield Buffer.UNSHARDED, full
    if shards > 1:
        yield Buffer.RECEIVED, full
        yield Buffer.REARRANGED, full * bool(placement.shard_dim)
        casts = (stored != computed) * computed.itemsize + is_offloaded * stored.itemsize
        yield Buffer.CAST, elements * casts
    if parameter.requires_grad:
        reduced = elements * DTYPES[layout.config.fsdp_plan.reduce_dtype].itemsize
        gradient = elements * stored.itemsize
        is_cast, is_new = reduced != gradient, not (accumulates or is_offloaded)
        is_apart = is_cast or not (is_new or layout.defers_replicas)
        sent = elements * shards * sent_dtype(layout, placement.grid, hardware.device_type).itemsize
        yield Buffer.REDUCE_INPUT, sent
        yield Buffer.REDUCE_SCRATCH, reduced * (is_cast + (shards == 1 < replicas)) + gradient * (not is_new)
        yield Buffer.REDUCE_SCRATCH, sent * (shards > 1 and not hardware.is_accelerator)  # as it arrives
        yield Buffer.REDUCE_OUTPUT, reduced * (replicas > 1 and is_apart)
        yield Buffer.GRADIENT, gradient * is_new


def _replicated_buffers(parameter: Tensor, layout: Layout, accumulates: bool) -> Iterator[tuple[Buffer, int]]:
    """As `ReplicatedParameters` allocates: the gradients are cast, joined, summed and cast back."""
    elements, computed = parameter.numel(), layout.compute_dtype
    if parameter.is_floating_point() and parameter.dtype != computed:
        yield Buffer.UNSHARDED, elements * computed.itemsize
    if parameter.requires_grad:
        reduced = DTYPES[layout.config.fsdp_plan.reduce_dtype]
        copies = (reduced != computed) + (reduced != parameter.dtype or accumulates)
        yield Buffer.REDUCE_INPUT, elements * reduced.itemsize
        yield Buffer.REDUCE_SCRATCH, elements * reduced.itemsize * copies
        yield Buffer.GRADIENT, parameter.nbytes * (not accumulates)
